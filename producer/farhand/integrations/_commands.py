"""How the integrations run a command, and read its end as a shell would report it."""

import json
import re
from typing import NamedTuple

from farhand import AsyncWorkspace, FarhandError, JobFailed, JobOptions, Result

# An agent waits out the grace after each timeout, and has the output before Redis is asked for it.
JOB_OPTIONS: JobOptions = {"grace": 2, "max_output": "1M"}
# Bytes of each stream's end that an agent gets, where its framework sets no limit.
TAIL = 10 * 1024 * 1024
LEFT_OUT = "[the start of the output is left out]\n"

_IMAGE_SETTINGS = "/dev/.farhand/image.json"
_DETACH = """case $1 in */*) [ -x "$1" ] ;; *) command -v "$1" ;; esac || exit 127
"$@" >/dev/.farhand-tmp/entrypoint.log 2>&1 &"""
_ONLY_WAITS = re.compile(r"(\S*sh -c )?(tail -f /dev/null|sleep infinity)")
_NOT_STARTED = {"not_found": 127, "cannot_execute": 126, "bad_cwd": 1}


class Ended(NamedTuple):
    code: int | None  # None after a timeout.
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        return (self.stdout + self.stderr).decode(errors="replace")


def read_end(result: Result[bytes]) -> Ended:
    """Raises JobFailed if the fleet ended the command, so that no agent takes that for output."""
    if result.reason == "timeout":
        return Ended(None, result.stdout, result.stderr)
    if result.reason in _NOT_STARTED:
        return Ended(_NOT_STARTED[result.reason], b"", f"{result.status.message}\n".encode())
    code = result.returncode
    if code is None or result.reason not in (None, "exit_code", "signal", "max_memory", "max_disk"):
        raise JobFailed(result)
    return Ended(code if code >= 0 else 128 - code, result.stdout, result.stderr)


async def start_entrypoint(
    space: AsyncWorkspace,
    entrypoint: list[str] | None,
    command: list[str] | None,
    options: JobOptions,
) -> None:
    """Run in the background what a container's first process would. None means the image's own."""
    image = json.loads(await space.read(_IMAGE_SETTINGS))
    if entrypoint is None:
        entrypoint = image.get("entrypoint", [])
        command = image.get("command") if command is None else command
    if (argv := [*entrypoint, *(command or ())]) and not _ONLY_WAITS.fullmatch(" ".join(argv)):
        started = await space.run(["/bin/sh", "-c", _DETACH, "sh", *argv], slot=False, **options)
        if started.reason == "exit_code":
            raise FarhandError(f"its first command cannot start: {argv[0]!r:.100} is no program")
        if started.returncode != 0:
            raise JobFailed(started)
