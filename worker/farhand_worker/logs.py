"""The worker's log. It never holds a job's variables."""

import json
import logging
import time
from datetime import UTC, datetime

from farhand_protocol.entries import Outcome
from farhand_protocol.spec import Spec
from farhand_protocol.status import format_time
from farhand_protocol.store.worker import AttemptId

log = logging.getLogger("farhand")


class _JsonFormatter(logging.Formatter):
    def __init__(self, worker_name: str) -> None:
        super().__init__()
        self._worker_name = worker_name

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(datetime.fromtimestamp(record.created, UTC)),
            "level": record.levelname.lower(),
            "worker": self._worker_name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(log_format: str, worker_name: str) -> None:
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    text.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(worker_name) if log_format == "json" else text)
    logging.getLogger().handlers = [handler]
    log.handlers = []
    log.setLevel(logging.INFO)


def log_start(attempt: AttemptId, spec: Spec | None) -> None:
    fields = {"event": "started", "job": attempt.job, "attempt": attempt.number}
    command = spec.command if spec else []
    log.info("job %s attempt %d started: %.200r", *attempt, command, extra={"fields": fields})


def log_end(attempt: AttemptId, outcome: Outcome, seconds: float) -> None:
    code = f"exit code {outcome.exit_code}" if outcome.exit_code is not None else None
    details = ", ".join(filter(None, (outcome.signal, code, outcome.message)))
    fields = {
        "event": "finished",
        "job": attempt.job,
        "attempt": attempt.number,
        "seconds": round(seconds, 3),
        **{name: getattr(outcome, name) for name in ("state", "reason", "exit_code", "signal")},
    }
    message = "job %s attempt %d %s after %.3fs: %s"
    log.info(message, *attempt, outcome.state, seconds, details, extra={"fields": fields})
