"""The worker's log. It never holds a job's variables."""

import logging
import time

from farhand_protocol.entries import Outcome
from farhand_protocol.spec import Spec
from farhand_protocol.store.worker import AttemptId

log = logging.getLogger("farhand")


def configure_logging() -> None:
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def log_start(attempt: AttemptId, spec: Spec | None) -> None:
    log.info("job %s attempt %d started: %.200r", *attempt, spec.command if spec else [])


def log_end(attempt: AttemptId, outcome: Outcome, seconds: float) -> None:
    code = f"exit code {outcome.exit_code}" if outcome.exit_code is not None else None
    details = ", ".join(filter(None, (outcome.signal, code, outcome.message)))
    log.info("job %s attempt %d %s after %.3fs: %s", *attempt, outcome.state, seconds, details)
