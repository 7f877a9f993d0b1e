"""A keeper's life: take a job, see it through until no process is left, take the next."""

import os
import signal
import socket
import time
from contextlib import suppress
from math import inf

from farhand_worker.keeper.channel import Ended, Launch, User
from farhand_worker.keeper.entering import Entrance, become_overseer, continue_in_child, enter
from farhand_worker.keeper.linux import become_subreaper
from farhand_worker.keeper.overlays import unmount_watched
from farhand_worker.keeper.quick_spawn import Environment
from farhand_worker.keeper.spawn import BadDirectory, spawn
from farhand_worker.keeper.steps import STEPS
from farhand_worker.keeper.supervision import Supervision
from farhand_worker.keeper.syscalls import rename_process
from farhand_worker.keeper.tree import SubreapedTree, Tree
from farhand_worker.keeper.views import View, enter_view
from farhand_worker.keeper.waiting import Worker

_REMOVALS = 100
_LEFT_AT_DEFAULT = {
    *(signal.SIGKILL, signal.SIGSTOP),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE),
}


def serve(connection: socket.socket, *, portable: bool) -> None:
    # The kernel discards SIGTSTP for a command that leads its own session, so the keeper leads it.
    os.setsid()
    connection.set_inheritable(False)
    signal.signal(signal.SIGCHLD, _do_nothing)
    make_tree = Tree if portable or not become_subreaper() else SubreapedTree
    worker, environment = Worker(connection), Environment({})
    worker.tell("hello", os.getpid())
    messages, scratch, is_reusable = worker.receiver.messages, list[str](), True
    while not worker.is_gone:
        while messages:
            match messages.popleft():
                case ("run", fields, fence):
                    launch = Launch._make(fields)
                    if launch.base_env is not None:
                        environment = Environment(launch.base_env)
                    scratch = [launch.scratch] if launch.scratch else []
                    if not is_reusable:
                        return
                    is_reusable = _run(worker, make_tree, environment, launch, fence)
                case ("signal" | "pause" | "resume", *_):
                    worker.tell("answer", "ended")
                case ("hold_input",):
                    worker.hold_input()
                case ("close_input",):
                    worker.close_input()
                case ("guard", folders):
                    scratch = folders
                case ("enter", fields):
                    _move_into_sandbox(worker, Entrance(**fields))
                case ("oversee", cgroups):
                    try:
                        become_overseer(worker.receiver.descriptors.pop(0), cgroups)
                    except OSError as error:
                        worker.tell("unstartable", "sandbox", error.errno)
                        return
                case ("step", name, arguments):
                    _perform(worker, name, arguments)
                case ("dismiss",):
                    return
        if not worker.is_gone:
            worker.wait(inf)
    # Also if its job has just ended: the worker's death may be what ended it.
    for folder in scratch:
        _remove(folder)
    unmount_watched()


def _perform(worker: Worker, name: str, arguments: tuple[object, ...]) -> None:
    descriptors, worker.receiver.descriptors = worker.receiver.descriptors, []
    try:
        result, returned = STEPS[name](descriptors, *arguments)
        descriptors += returned
        worker.hand_over(("done", result), returned)
    except OSError as error:
        worker.tell("failed", error.errno, error.strerror)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _move_into_sandbox(worker: Worker, entrance: Entrance) -> None:
    try:
        rename_process(b"farhand-keeper")  # Or a job that kills every `python` would end itself.
        enter(entrance)
        pid = continue_in_child()
    except OSError as error:
        worker.tell("unstartable", "sandbox", error.errno)
        os._exit(0)
    os.setsid()
    become_subreaper()
    worker.tell("entered", pid)


def _run(
    worker: Worker, make_tree: type[Tree], environment: Environment, launch: Launch, fence: float
) -> bool:
    """Return whether the keeper may take another job."""
    descriptors, worker.receiver.descriptors = worker.receiver.descriptors, []
    try:
        if time.monotonic() >= fence:
            worker.tell("ended", tuple(Ended(fenced=True)))
            return True
        if launch.view:
            _enter_view(launch.view, launch.user)
        leader = spawn(launch, environment, descriptors)
    except OSError as error:
        culprit = "cwd" if isinstance(error, BadDirectory) else "program"
        is_there = b"/" in (name := launch.argv[0]) and os.path.isfile(
            os.path.join(launch.cwd, name)
        )
        if is_there and isinstance(error, FileNotFoundError):
            culprit = "interpreter"
        worker.tell("unstartable", culprit, error.errno)
        return True
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    if launch.stdin != "null":
        worker.tell("started", leader)
    tree = make_tree(leader, launch.user[0] if launch.user else os.getuid())
    return Supervision(worker, tree, launch, fence).supervise()


def _enter_view(view: View, user: User | None) -> None:
    try:
        enter_view(view, user)
    except OSError as error:
        raise BadDirectory(error.errno, error.strerror) from None


def _remove(folder: str) -> None:
    from farhand_worker.keeper.folders import remove_folder

    for _ in range(_REMOVALS):  # Other keepers may still be ending the jobs that write there.
        remove_folder(folder)
        if not os.path.exists(folder):
            return
        time.sleep(0.1)


def survive_signals() -> None:
    """The fork server calls this once, since in each keeper it would unshare memory pages."""
    # A child inherits ignored and blocked signals, but exec resets a handled one.
    for number in signal.valid_signals():
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL if number in _LEFT_AT_DEFAULT else _do_nothing)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _do_nothing(number: int, frame: object) -> None:
    pass
