"""Takes a held job's result from the announcement of its end, if that holds all of it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from farhand.aio.backend import Backend
from farhand.aio.operations.wait import Ended, fetch_output
from farhand.results.result import Collector
from farhand_protocol.keys import KEY
from farhand_protocol.store.records import EndReport, read_report

# Most commands have ended by then, and their report is cheaper than reading their events.
_READ_AFTER = 0.02


@contextmanager
def listen_for_end(backend: Backend, job_id: str) -> Iterator[asyncio.Future[EndReport]]:
    """It asks Redis nothing, so the report may be missed."""
    subscriptions, channel = backend.store.subscriptions, KEY["settled"] + job_id
    heard: asyncio.Future[EndReport] = asyncio.get_running_loop().create_future()

    def on_message(channel: str, message: bytes | None) -> None:
        # An earlier message may tell of an end that a retry has since undone.
        is_current = message and subscriptions.is_settled(channel) and not heard.done()
        if message and is_current and (report := read_report(job_id, message)):
            heard.set_result(report)

    subscriptions.add(channel, on_message)
    try:
        yield heard
    finally:
        subscriptions.discard(channel, on_message)


async def hear_or_read(
    backend: Backend,
    heard: asyncio.Future[EndReport],
    read: Callable[[], Coroutine[None, None, Ended]],
    *,
    output: bool,
) -> Ended:
    """Whichever gives the result first: the report, or reading the job's events."""

    def reported() -> Ended | None:
        if heard.done() and (report := heard.result()).output and report.status.attempt == 1:
            return report.status, Collector(report.output if output else None)
        return None

    if not heard.done():
        await asyncio.wait([heard], timeout=_READ_AFTER)
    if heard.done():  # Then there is nothing to follow, and at most the output to fetch.
        [ended] = await fetch_output(backend, [heard.result()], wanted=output)
        return ended
    reading = asyncio.create_task(read())
    try:
        either: list[asyncio.Future[Any]] = [heard, reading]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return reported() or await reading
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
