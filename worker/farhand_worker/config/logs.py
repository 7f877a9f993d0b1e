"""The worker's log. It never holds a job's variables."""

import json
import logging
import sys
import time
import traceback
from datetime import UTC, datetime
from functools import lru_cache

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.status import format_time
from farhand_protocol.store.worker import AttemptId

log = logging.getLogger("farhand")


class _Lines(logging.Handler):
    """A job's two lines come straight to `write`: `logging` would show in its cost."""

    is_json = False
    worker_name: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        trace = "".join(traceback.format_exception(record.exc_info[1])) if record.exc_info else ""
        self.write(record.levelname, record.getMessage(), {"exception": trace} if trace else {})

    def write(self, level: str, message: str, fields: dict[str, object]) -> None:
        if self.is_json:
            now, name = format_time(datetime.fromtimestamp(time.time(), UTC)), self.worker_name
            head = {"time": now, "level": level.lower(), "worker": name, "message": message}
            line = json.dumps(head | fields) + "\n"
        else:
            line = f"{_show_second(int(time.time()))} {level} {_as_text(message)}\n"
            if "exception" in fields:
                line += "".join(f"{_as_text(x)}\n" for x in str(fields["exception"]).splitlines())
        try:
            sys.stderr.write(line)
        except (OSError, ValueError, AttributeError):  # It may be full, closed or None.
            return


_lines = _Lines()


def configure_logging(log_format: str, worker_name: str | None) -> None:
    _lines.is_json, _lines.worker_name = log_format == "json", worker_name
    logging.getLogger().handlers = [_lines]
    log.handlers = []
    log.setLevel(logging.INFO)


def log_start(attempt: AttemptId, spec: Spec | None) -> None:
    (job, number), command = attempt, spec.command if spec else []
    fields = {"event": "started", "job": job, "attempt": number}
    _lines.write("INFO", f"job {job} attempt {number} started: {command!r:.200}", fields)


def log_end(attempt: AttemptId, outcome: Outcome, seconds: float) -> None:
    job, number = attempt
    code = f"exit code {outcome.exit_code}" if outcome.exit_code is not None else None
    details = ", ".join(filter(None, (outcome.signal, code, outcome.message)))
    fields = {
        "event": "finished",
        "job": job,
        "attempt": number,
        "seconds": round(seconds, 3),
        "state": outcome.state,
        "reason": outcome.reason,
        "exit_code": outcome.exit_code,
        "signal": outcome.signal,
    }
    ending = "was handed back" if outcome.reason == "handed_back" else outcome.state
    message = f"job {job} attempt {number} {ending} after {seconds:.3f}s: {details}"
    _lines.write("INFO", message, fields)


def _as_text(line: str) -> str:
    """A job's id or message must neither drive a terminal nor forge a line."""
    return line if line.isprintable() else repr(line)[1:-1]


@lru_cache(maxsize=1)
def _show_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
