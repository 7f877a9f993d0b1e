"""Starts a command as a shell would."""

import errno
import fcntl
import os
import signal
import subprocess
import termios

User = tuple[int, int, list[int]]


class BadDirectory(OSError):
    pass


def spawn(
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    umask: int | None,
    user: User | None,
    shell: bytes,
    stdin: str,
    descriptors: list[int],
) -> int:
    """Return the pid, which is also the id of the command's own process group.

    `descriptors` is stdout and perhaps stderr, then stdin if `stdin` is "pipe". If that is "tty",
    it is the terminal alone; if "null", there is no stdin.
    """
    outputs = descriptors[:-1] if stdin == "pipe" else descriptors
    if stdin == "tty":
        fcntl.ioctl(descriptors[0], termios.TIOCSCTTY, 0)
    uid, gid, groups = user or (None, None, None)
    if user:
        for descriptor in descriptors:
            os.fchown(descriptor, user[0], user[1])  # Or the job could not open /dev/stdout.

    def start(arguments: list[bytes]) -> int:
        process = subprocess.Popen(
            arguments,
            env=env,
            umask=-1 if umask is None else umask,
            stdin=subprocess.DEVNULL if stdin == "null" else descriptors[-1],
            stdout=outputs[0],
            stderr=outputs[-1],
            preexec_fn=_take_foreground if stdin == "tty" else None,
            process_group=0,
            user=uid,
            group=gid,
            extra_groups=groups,
        )
        process.returncode = 0  # The keeper does the waiting; Popen must not reap it.
        return process.pid

    # Popen's error for a bad directory looks like the one for a missing program.
    try:
        _enter(cwd, user)
    except OSError as error:
        raise BadDirectory(error.errno, error.strerror) from None
    try:
        return start(argv)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # A shell runs a script that has no #! line, and refuses a binary for another machine.
        return start([shell, b"-c", b'exec "$@"', os.path.basename(shell), *argv])
    finally:
        os.chdir("/")  # An idle keeper must not keep a mount busy.


def _take_foreground() -> None:
    # In the child: done by the keeper after the spawn, it could come after the first read.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.tcsetpgrp(0, os.getpid())
    # The keeper's handlers would swallow a key that is pressed between here and the exec.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _enter(cwd: bytes, user: User | None) -> None:
    if user is None:
        return os.chdir(cwd)
    # With the job's rights: the keeper's own would let it into folders that are closed to it.
    uid, gid, groups = user
    own_uid, own_gid = os.geteuid(), os.getegid()
    try:
        os.setgroups(groups)
        os.setegid(gid)
        os.seteuid(uid)
        return os.chdir(cwd)
    finally:
        os.seteuid(own_uid)
        os.setegid(own_gid)
