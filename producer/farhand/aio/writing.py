"""Writes to a job's stdin, in order, once, and no faster than the job reads."""

import asyncio

from farhand.aio.backend import Backend
from farhand_protocol.errors import RedisFull
from farhand_protocol.names import new_id

# With its header an entry then just fits a 256 KiB allocation in Redis.
CHUNK = 256 * 1024 - 256


class Writer:
    def __init__(self, backend: Backend, job_id: str) -> None:
        self._backend = backend
        self._job_id = job_id
        self._id = new_id()
        self._number = 0
        self.turn = asyncio.Lock()

    async def write(self, data: bytes) -> str:
        """Return 'applied' once all of it is stored, or why it was refused."""
        for start in range(0, len(data), CHUNK):
            if (answer := await self._store(data[start : start + CHUNK])) != "applied":
                return answer
        return "applied"

    async def close(self) -> str:
        return await self._store(b"")

    async def _store(self, chunk: bytes) -> str:
        self._number += 1
        if (answer := await self._offer(chunk)) == "full":
            with self._backend.watcher.watch("settled", [self._job_id]) as watch:
                while answer == "full":
                    await watch.stirred()
                    answer = await self._offer(chunk)
        return answer

    async def _offer(self, chunk: bytes) -> str:
        window = self._backend.limits.unread
        try:
            return await self._backend.store.write(
                self._job_id, self._id, self._number, window, chunk
            )
        except RedisFull:
            return "full"
