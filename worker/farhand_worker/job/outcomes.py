"""Names the way in which an attempt ended."""

import errno
import os
import traceback

from msgspec.structs import replace

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.signals import signal_name
from farhand_protocol.model.states import State
from farhand_protocol.model.units import format_size
from farhand_worker.keeper.channel import Ended, Launch
from farhand_worker.process.handle import Ending, KeeperDied, Unstartable

KILLED = Outcome(State.KILLED, "killed")
WORKSPACE_STOPPED = Outcome(State.KILLED, "killed", "its workspace was stopped")
SHUT_DOWN = Outcome(State.FAILED, "worker_shutdown", "its worker was shut down")
DISOWNED = Outcome(State.LOST, "worker_lost", "it was reaped or deleted while its worker ran it")
SESSION_GONE = Outcome(State.FAILED, "session_gone", "its session's process had just ended")
OVERBOOKED = Outcome(State.FAILED, "worker_error", "it was sent to a worker without room for it")
HANDED_BACK = "handed_back"
# The worker has run out of processes, descriptors or memory.
SHORTAGES = {errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
_SUCCEEDED, _FAILED = Outcome(State.SUCCEEDED), Outcome(State.FAILED)
_FENCED = Outcome(State.LOST, "worker_lost", "its worker lost Redis, and killed it for a retry")
KEEPER_DIED = Outcome(State.LOST, "keeper_died", "the process that supervised it was killed")


class NotRun(Exception):
    """Ends an attempt before its command starts."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class CannotStart(NotRun):
    """The command never ran, and the fault may be the worker's. If it is not, `outcome` stands."""

    def __init__(self, outcome: Outcome, cause: Exception) -> None:
        super().__init__(outcome)
        # The second is for a sandbox that closed just as the job entered it.
        self.may_pass = is_shortage(cause) or isinstance(cause, ProcessLookupError)


def is_shortage(error: Exception) -> bool:
    if isinstance(error, RuntimeError):
        return str(error) == "can't start new thread"
    return isinstance(error, OSError) and error.errno in SHORTAGES


def worker_broken(problem: str, *, hand_back: bool) -> Outcome:
    reason = HANDED_BACK if hand_back else "worker_error"
    return Outcome(State.FAILED, reason, f"its worker is unhealthy: {problem}")


def timed_out(seconds: float) -> Outcome:
    return Outcome(State.TIMED_OUT, "timeout", f"it ran for longer than {seconds:g}s")


def fell_silent(seconds: float) -> Outcome:
    return Outcome(State.TIMED_OUT, "idle_timeout", f"it printed nothing for {seconds:g}s")


def outgrew(limit: int) -> Outcome:
    return Outcome(State.FAILED, "max_memory", f"it used more than {format_size(limit)} of memory")


def bad_spec(message: str) -> Outcome:
    return Outcome(State.FAILED, "bad_spec", message)


def worker_error(error: Exception) -> Outcome:
    """It never quotes the exception's own text, which may hold the value of a variable."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    cause = type(error).__name__
    if isinstance(error, OSError) and isinstance(error.errno, int):
        cause += f": {os.strerror(error.errno)}"
    elif frames := list(traceback.walk_tb(error.__traceback__)):
        frame, line = frames[-1]
        file = os.path.basename(frame.f_code.co_filename)
        cause += f" in {frame.f_code.co_qualname} ({file}:{line})"
    return Outcome(State.FAILED, "worker_error", f"its worker could not run it: {cause}")


def overrule(outcome: Outcome, cause: Outcome) -> Outcome:
    """Take the state and reason of `cause`, but keep the exit code and the signal."""
    if outcome.message and outcome.reason == cause.reason:
        return outcome
    overruled = replace(outcome, state=cause.state, reason=cause.reason)
    return _with_note(overruled, cause.message) if cause.message else overruled


def collect_cut_short(outcome: Outcome) -> Outcome:
    if outcome.state != State.TIMED_OUT:
        outcome = overrule(outcome, KILLED)
    note = "a kill cut short the collection of its files, so none came back"
    return _with_note(replace(outcome, uncollected=1), note)


def no_sandbox(error: Exception) -> Outcome:
    return Outcome(State.FAILED, "no_sandbox", f"it cannot have its sandbox: {_cause(error)}")


def sync_failed(error: Exception) -> Outcome:
    return Outcome(State.FAILED, "sync_failed", f"its tree could not be unpacked: {_cause(error)}")


def needs_failed(parent: str, error: Exception) -> Outcome:
    message = f"it cannot have the files of job {parent}: {_cause(error)}"
    return Outcome(State.FAILED, "needs_failed", message)


def collect_failed(outcome: Outcome, error: Exception) -> Outcome:
    if outcome.state == State.SUCCEEDED:
        outcome = replace(outcome, state=State.FAILED, reason="collect_failed")
    return _with_note(
        replace(outcome, uncollected=1), f"its files could not be collected: {_cause(error)}"
    )


def collected_in_part(outcome: Outcome, why: str) -> Outcome:
    if outcome.state == State.SUCCEEDED:
        outcome = replace(outcome, state=State.FAILED, reason="collect_failed")
    return _with_note(
        replace(outcome, uncollected=1), f"not all of its files were collected: {why}"
    )


def kept_instead(outcome: Outcome, job_id: str) -> Outcome:
    note = f"they stay on its worker for a day, and `farhand get {job_id}` fetches them all"
    return _with_note(replace(outcome, uncollected=0), note)


def not_kept(outcome: Outcome, why: Exception | str) -> Outcome:
    cause = why if isinstance(why, str) else _cause(why)
    note = f"its worker could not keep all of its files: {cause}"
    return _with_note(replace(outcome, uncollected=1), note)


def _cause(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or str(error)


def _with_note(outcome: Outcome, note: str) -> Outcome:
    return replace(outcome, message="; ".join(filter(None, (outcome.message, note))))


def conclude(ending: Ending, launch: Launch, stop_reason: Outcome | None) -> Outcome:
    """`stop_reason` is why the worker told the keeper to stop, if it did. Raises CannotStart."""
    match ending:
        case Ended():
            return _ended(ending, stop_reason)
        case KeeperDied():
            return KEEPER_DIED
        case Unstartable():
            return _unstartable(ending, launch)


def _ended(ending: Ended, stop_reason: Outcome | None) -> Outcome:
    if ending.stopped and stop_reason:
        outcome = stop_reason
    elif ending.fenced:
        outcome = _FENCED
    else:
        outcome = _SUCCEEDED if ending.status == 0 else _FAILED
    if ending.status is not None:
        code = os.waitstatus_to_exitcode(ending.status)
        if code < 0:
            outcome = replace(outcome, signal=signal_name(-code), reason=outcome.reason or "signal")
        else:
            reason = outcome.reason or ("exit_code" if code else None)
            outcome = replace(outcome, exit_code=code, reason=reason)
    if ending.survivors:
        note = f"{ending.survivors} of its processes could not be killed"
        outcome = replace(_with_note(outcome, note), unconfirmed=1)
    return replace(outcome, leftovers=ending.leftovers) if ending.leftovers else outcome


def _unstartable(failure: Unstartable, launch: Launch) -> Outcome:
    cause = os.strerror(failure.errno)
    if failure.culprit == "cwd":
        message = f"cannot enter the directory {_quote(launch.cwd)}: {cause}"
        raise CannotStart(Outcome(State.FAILED, "bad_cwd", message), failure.error)
    if failure.culprit == "sandbox" and failure.errno not in SHORTAGES:
        raise CannotStart(no_sandbox(failure.error), failure.error)
    if failure.errno in SHORTAGES:
        raise CannotStart(worker_error(failure.error), failure.error)
    program = _quote(launch.argv[0])
    if failure.errno == errno.ENOENT:
        missing = "its interpreter was" if failure.culprit == "interpreter" else "command"
        return Outcome(State.FAILED, "not_found", f"{program}: {missing} not found", 127)
    return Outcome(State.FAILED, "cannot_execute", f"cannot execute {program}: {cause}", 126)


def _quote(path: bytes) -> str:
    return repr(path[:500].decode(errors="replace"))
