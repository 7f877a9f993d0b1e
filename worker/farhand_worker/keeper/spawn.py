"""Starts a command as a shell would."""

import errno
import fcntl
import os
import signal
import subprocess
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farhand_worker.keeper.channel import Launch, User
from farhand_worker.keeper.quick_spawn import Environment, Streams, quick_spawn


class BadDirectory(OSError):
    pass


def spawn(launch: Launch, environment: Environment, descriptors: list[int]) -> int:
    """Return the pid, which is also the id of the command's own process group.

    `descriptors` is stdout and perhaps stderr, then stdin if `stdin` is "pipe". If that is "tty",
    it is the terminal alone; if "null", there is no stdin.
    """
    user, stdin = launch.user, launch.stdin
    outputs = descriptors[:-1] if stdin == "pipe" else descriptors
    # The keeper's own stdin is /dev/null.
    streams = 0 if stdin == "null" else descriptors[-1], outputs[0], outputs[-1]
    if stdin == "tty":
        fcntl.ioctl(descriptors[0], termios.TIOCSCTTY, 0)
    if user:
        for descriptor in descriptors:
            with suppress(PermissionError):  # In a sandbox, the worker has seen to it.
                os.fchown(descriptor, user[0], user[1])  # Or the job could not open /dev/stdout.
    # Popen's error for a bad directory looks like the one for a missing program.
    try:
        if user:
            with rights_of(user):
                os.chdir(launch.cwd)
        else:
            os.chdir(launch.cwd)
    except OSError as error:
        raise BadDirectory(error.errno, error.strerror) from None
    own_umask = None if launch.umask is None else os.umask(launch.umask)
    try:
        is_plain = stdin != "tty" and not user
        if is_plain and (pid := quick_spawn(launch.argv, environment, launch.env, streams)):
            return pid
        return _spawn_any(launch, environment.base | launch.env, streams)
    finally:
        if own_umask is not None:
            os.umask(own_umask)
        os.chdir(b"/")  # An idle keeper must not keep a mount busy.


def _spawn_any(launch: Launch, env: dict[bytes, bytes], streams: Streams) -> int:
    argv, user = launch.argv, launch.user
    uid, gid, _ = user or (None, None, None)

    def start(arguments: list[bytes]) -> int:
        # The child then needs no privilege to become the user for good. Using one would mark it
        # as if it had run sudo, and the keeper could then not be reused.
        with rights_of(user):
            process = subprocess.Popen(
                arguments,
                env=env,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                preexec_fn=_take_foreground if launch.stdin == "tty" else None,
                process_group=0,
                user=uid,
                group=gid,
            )
        process.returncode = 0  # The keeper does the waiting; Popen must not reap it.
        return process.pid

    try:
        return start(argv)
    except OSError as error:
        # A closed folder on PATH makes a missing program look like a forbidden one.
        searched = error.errno == errno.EACCES and b"/" not in argv[0]
        if searched and not _is_on_path(argv[0], env, user):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
        if error.errno != errno.ENOEXEC:
            raise
        # A shell runs a script that has no #! line, and refuses a binary for another machine.
        return start([launch.shell, b"-c", b'exec "$@"', os.path.basename(launch.shell), *argv])


def _take_foreground() -> None:
    # In the child: done by the keeper after the spawn, it could come after the first read.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.tcsetpgrp(0, os.getpid())
    # The keeper's handlers would swallow a key that is pressed between here and the exec.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


@contextmanager
def rights_of(user: User | None) -> Iterator[None]:
    """Act as the job's user, since root could enter folders that are closed to the job."""
    own_uid, own_gid, own_groups = os.geteuid(), os.getegid(), os.getgroups()
    try:
        if user:
            os.setgroups(user[2])
            os.setegid(user[1])
            os.seteuid(user[0])
        yield
    finally:
        if user:
            os.seteuid(own_uid)
            os.setegid(own_gid)
            os.setgroups(own_groups)


def _is_on_path(program: bytes, env: dict[bytes, bytes], user: User | None) -> bool:
    with rights_of(user):
        folders = os.get_exec_path(env)  # type: ignore[arg-type]
        return any(os.path.exists(os.path.join(os.fsencode(each), program)) for each in folders)
