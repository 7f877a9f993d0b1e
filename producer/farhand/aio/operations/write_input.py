"""Writes to a job's stdin, in order, once, and no faster than the job reads."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice

from farhand.aio.backend import Backend
from farhand_protocol.model.errors import FarhandError, JobNotFound
from farhand_protocol.model.names import new_id
from farhand_protocol.model.units import MIB
from farhand_protocol.store.streams import Write

# With its header an entry then just fits a 256 KiB allocation in Redis.
CHUNK = 256 * 1024 - 256
# So many chunks share a round trip. It is as much as a page of output.
_MOST_AT_ONCE = 8
# A failover forgets the latest writes. So much is kept, to send it again.
_KEPT_BYTES, _KEPT_WRITES = 8 * MIB, 10_000
# Well within the day for which Redis remembers a writer.
_REMEMBERED_FOR = 3600

log = logging.getLogger("farhand")


class Writer:
    def __init__(self, backend: Backend, job_id: str, attempt: int = 0) -> None:
        """With an `attempt`, no write reaches any other."""
        self._backend = backend
        self._attempt = attempt
        self._job_id = job_id
        self._id = new_id()
        self._number = self._last_applied = self._position = 0
        self._applied_at = 0.0
        self._kept: deque[Write] = deque()
        self._at_once = _MOST_AT_ONCE
        self.turn = asyncio.Lock()
        backend.after_reconnect[self] = Writer._check

    async def write(self, data: bytes, *, then_close: bool = False) -> str:
        """Return 'applied' once all of it is stored, or why it was refused."""
        starts = [*range(0, len(data), CHUNK), *[len(data)] * then_close]
        chunks = (data[start : start + CHUNK] for start in starts)
        while writes := self._number_all(islice(chunks, _MOST_AT_ONCE)):
            if (answer := await self._send(writes)) != "applied":
                return answer
        return "applied"

    def _number_all(self, chunks: Iterable[bytes]) -> list[Write]:
        is_remembered = time.monotonic() <= self._applied_at + _REMEMBERED_FOR
        after, position = self._last_applied if is_remembered else 0, self._position
        writes = []
        for chunk in chunks:
            self._number += 1
            writes.append(Write(self._number, after, position, chunk))
            after, position = self._number, position + len(chunk)
        return writes

    def _keep(self, write: Write) -> None:
        kept, self._applied_at = self._kept, time.monotonic()
        self._last_applied, self._position = write.number, write.position + len(write.data)
        kept.append(write)
        while len(kept) > _KEPT_WRITES or self._position - kept[0].position > _KEPT_BYTES:
            kept.popleft()

    async def _check(self) -> None:
        """No later write may come to find that the last ones were forgotten."""
        async with self.turn:
            if not self._kept or time.monotonic() > self._applied_at + _REMEMBERED_FOR:
                return
            try:
                await self._send([self._kept[-1]])
            except JobNotFound:
                pass
            except FarhandError as error:
                log.warning("%s", error)

    async def _send(self, writes: list[Write]) -> str:
        """First sends again whatever Redis has forgotten."""
        unsent, watch = deque(writes), None
        with ExitStack() as watching:
            while unsent:
                match (answer := await self._offer(unsent)).split():
                    case ["applied"]:
                        pass
                    case ["full"]:
                        watch = watch or watching.enter_context(
                            self._backend.watcher.watch("settled", [self._job_id])
                        )
                        await watch.changed_jobs()
                    case ["forgotten", last, size]:
                        unsent.extendleft(self._forgotten(int(last), int(size), unsent[0])[::-1])
                    case _:
                        return answer
        return "applied"

    async def _offer(self, unsent: deque[Write]) -> str:
        """Takes out those that are applied. Redis refuses all that follow a refused one."""
        writes, window = list(islice(unsent, self._at_once)), self._backend.limits.unread
        applied, answer = await self._backend.store.streams.write(
            self._job_id, self._id, writes, window, self._last_applied, self._attempt
        )
        for _ in range(applied):
            if (write := unsent.popleft()).number > self._last_applied:
                self._keep(write)
        # What finds no room has travelled in vain, so a slow job is offered less.
        if answer == "full":
            self._at_once = max(applied, 1)
        elif applied == self._at_once:
            self._at_once = min(2 * applied, _MOST_AT_ONCE)
        return answer

    def _forgotten(self, last: int, size: int, current: Write) -> list[Write]:
        # The job may have read them already. It skips them only if they land where they were,
        # which is certain only if nobody else has written.
        writes = [each for each in self._kept if last < each.number < current.number]
        if writes and (writes[0].after, writes[0].position) == (last, size):
            return writes
        raise FarhandError(
            f"job {self._job_id} may have missed input: Redis lost it in a failover or a crash, "
            "and it cannot be sent again"
        )
