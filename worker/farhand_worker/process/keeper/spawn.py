"""Starts a command as a shell would."""

import errno
import os
import subprocess


class BadDirectory(OSError):
    pass


def spawn(
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    umask: int | None,
    shell: bytes,
    descriptors: list[int],
) -> int:
    """Return the pid, which is also the id of the command's own process group."""

    def start(arguments: list[bytes]) -> int:
        process = subprocess.Popen(
            arguments,
            env=env,
            umask=-1 if umask is None else umask,
            stdin=subprocess.DEVNULL,
            stdout=descriptors[0],
            stderr=descriptors[-1],
            process_group=0,
        )
        process.returncode = 0  # The keeper does the waiting; Popen must not reap it.
        return process.pid

    # Popen's error for a bad directory looks like the one for a missing program.
    try:
        os.chdir(cwd)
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
