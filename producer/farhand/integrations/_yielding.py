"""A command that goes on between an agent's looks at it."""

import asyncio
import codecs
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import Any

from farhand import AsyncJob, Output, RequestRefused
from farhand.integrations._commands import LEFT_OUT, TAIL, read_end

_TIMED_OUT = 124


class YieldingCommand:
    """`starting` is a `stream` or an `exec`, so ending this ends the job."""

    def __init__(self, starting: AbstractAsyncContextManager[AsyncJob], *, tty: bool) -> None:
        self.tty = tty
        self._job: asyncio.Future[AsyncJob] = asyncio.get_running_loop().create_future()
        self._unread = bytearray()
        self._is_cut = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._task = asyncio.create_task(self._run(starting))

    @property
    def is_running(self) -> bool:
        return not self._task.done()

    async def read(self, seconds: float) -> tuple[str, int | None]:
        """Wait for its end, but no longer than this. Return its new output and its exit code."""
        await asyncio.wait([self._task], timeout=seconds)
        if self._task.cancelled():
            raise RequestRefused("the command was ended, since its session is closing")
        code = None if self.is_running else self._task.result()
        text = LEFT_OUT * self._is_cut + self._decoder.decode(self._unread, code is not None)
        self._unread, self._is_cut = bytearray(), False
        return text, code

    async def type(self, keys: str) -> None:
        """Without a terminal, the only key is Ctrl-C."""
        started_or_ended: list[asyncio.Future[Any]] = [self._job, self._task]
        await asyncio.wait(started_or_ended, return_when="FIRST_COMPLETED")
        if self.is_running:
            job = self._job.result()
            with suppress(RequestRefused):  # It has just ended.
                await (job.write(keys) if self.tty else job.send_signal("INT"))

    async def end(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self, starting: AbstractAsyncContextManager[AsyncJob]) -> int:
        async with starting as job:
            self._job.set_result(job)
            async with aclosing(job.events(follow=True)) as events:
                async for event in events:
                    if isinstance(event, Output):
                        self._unread += event.data
                        self._is_cut |= len(self._unread) > TAIL
                        del self._unread[:-TAIL]
            await job.detach()
            ended = read_end(await job.wait(output=False))
        self._unread += ended.stderr  # Why it could not start.
        return _TIMED_OUT if ended.code is None else ended.code
