"""Runs one of the programs that the worker itself needs, under a keeper."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from math import inf

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.requests import Stream
from farhand_protocol.model.units import KIB, MIB
from farhand_worker.keeper.channel import Ended, Launch
from farhand_worker.process.cancelling import outlast
from farhand_worker.process.handle import Ending, Keeper, Unstartable
from farhand_worker.process.pipes import Pipes
from farhand_worker.process.pool import Keepers

STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Look = Callable[[], Awaitable[None]]

_LOOK_EVERY = 0.1
_KEPT: dict[Stream, int] = {"stdout": 8 * MIB, "stderr": 64 * KIB}  # Of each stream's end.


class CommandFailed(FarhandError):
    """It has exited with another status than 0."""

    output = b""
    cause = ""  # The last line of its stderr.


async def run_command(
    keepers: Keepers,
    argv: Sequence[str | os.PathLike[str]],
    env: dict[bytes, bytes],
    *,
    cwd: str | os.PathLike[str] = "/",
    is_scratch: bool = False,
    look: Look | None = None,
    on_output: Callable[[bytes], None] | None = None,
) -> bytes:
    """Return its stdout, or raise FarhandError. `look` is called again and again, and may raise.

    A `cwd` that `is_scratch` is removed if the worker dies. `on_output` gets both streams as one.
    """
    words, program = [*map(os.fsencode, argv)], os.path.basename(argv[0])
    launch = Launch(
        words, env, {}, os.fsencode(cwd), 0o022, scratch=str(cwd) if is_scratch else None
    )
    streams = {name: bytearray() for name in _KEPT}

    def keep(stream: Stream, data: bytes) -> None:
        streams[stream] += data
        del streams[stream][: -_KEPT[stream]]
        if on_output:
            on_output(data)

    with ExitStack() as parts:
        parts.callback(keepers.give_back, keeper := keepers.take())
        parts.callback((pipes := Pipes(keep)).drain_and_close)
        ends: list[int] = []
        try:
            for stream in ["stderr"] if on_output else _KEPT:
                pipes.open(stream, ends)  # type: ignore[arg-type]
            running = keeper.run(launch, ends, inf, None)
        finally:
            for descriptor in ends:
                os.close(descriptor)
        ending = await _follow(keeper, running, look)
    match ending:
        case Ended(status=0):
            return bytes(streams["stdout"])
        case Unstartable() as failure:
            raise FarhandError(f"{program} cannot be started: {failure.error.strerror}")
        case Ended(status=int(status)) if os.WIFEXITED(status):
            last_line = streams["stderr"].decode(errors="replace").strip().rpartition("\n")[2]
            cause = printable(last_line).removeprefix(f"{program}: ") or "failed without a word"
            failed = CommandFailed(f"{program}: {cause}")
            failed.output, failed.cause = bytes(streams["stdout"]), cause
            raise failed
    raise FarhandError(f"{program} was killed")


def printable(text: str) -> str:
    """A program's words end up on a terminal."""
    return "".join(each if each.isprintable() else " " for each in text).strip()


async def _follow(keeper: Keeper, running: asyncio.Future[Ending], look: Look | None) -> Ending:
    try:
        pause = _LOOK_EVERY
        while not (await asyncio.wait([running], timeout=pause if look else None))[0] and look:
            started = time.monotonic()
            await look()
            pause = max(_LOOK_EVERY, 2 * (time.monotonic() - started))
    finally:
        if not running.done():
            keeper.stop(0)
            await outlast(running)  # Or it would write into a folder that is going.
    return running.result()
