"""Starts a command as a shell would."""

import errno
import os
import subprocess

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
    descriptors: list[int],
) -> int:
    """Return the pid, which is also the id of the command's own process group."""
    uid, gid, groups = user or (None, None, None)
    if user:
        for descriptor in descriptors:
            os.fchown(descriptor, user[0], user[1])  # Or the job could not open /dev/stdout.

    def start(arguments: list[bytes]) -> int:
        process = subprocess.Popen(
            arguments,
            env=env,
            umask=-1 if umask is None else umask,
            stdin=subprocess.DEVNULL,
            stdout=descriptors[0],
            stderr=descriptors[-1],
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
