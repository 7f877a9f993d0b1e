"""The exit status that stands for a job's outcome."""

import os
import re
import signal

import farhand
from farhand import State

TIMED_OUT = 124
OWN_FAILURE = 125
_NOT_FOUND = 127
_OWN_FAULTS = {
    *("bad_cwd", "bad_spec", "bad_record", "worker_error", "sync_failed", "collect_failed"),
    *("bad_workspace", "no_sandbox", "no_user", "no_secret"),
}


def exit_status(status: "farhand.JobStatus") -> int:
    if status.state == State.SUCCEEDED:
        return 0
    if status.state == State.TIMED_OUT:
        return TIMED_OUT
    if status.state in (State.LOST, State.SKIPPED) or status.reason in _OWN_FAULTS:
        return OWN_FAILURE
    if status.reason == "shell_ended" and not status.returncode:
        return OWN_FAILURE
    code = status.returncode or -signal.SIGTERM
    return code if code > 0 else 128 - code


def explain(status: "farhand.JobStatus") -> str | None:
    """What the command's own output and status would not tell."""
    explanation = _explain(status)
    if hint := _hint_at_the_shell(status):
        return f"{explanation}; {hint}" if explanation else hint
    return explanation


def _hint_at_the_shell(status: "farhand.JobStatus") -> str | None:
    """For a command that only the caller's shell would have understood."""
    if status.exit_code != _NOT_FOUND or not status.command:
        return None
    is_program = status.reason == "not_found"
    for word in status.command[:1] if is_program else re.findall(r"[\w.:-]+", status.command[-1]):
        if (variable := f"BASH_FUNC_{word}%%") in os.environ:
            return f"{word} is a function of your shell: pass it with -e {variable}, and use -c"
    if is_program and re.search(r"[\s|&;<>$*]", status.command[0]):
        return "for shell text, use -c TEXT"
    return None


def _explain(status: "farhand.JobStatus") -> str | None:
    if status.reason in (None, "exit_code", "signal"):
        return f"job {status.id}: {status.message}" if status.message else None
    ending = {State.FAILED: "failed", State.TIMED_OUT: "timed out"}.get(
        status.state, f"was {status.state}"
    )
    return f"job {status.id} {ending}" + (f": {status.message}" if status.message else "")
