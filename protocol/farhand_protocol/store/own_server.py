"""Administers a Redis that Farhand has started itself, whichever storage format it holds."""

import asyncio
from pathlib import Path
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import RedisUnavailable

_LOOK_EVERY = 0.01
_TIMEOUT = 60
# One call, so that no submit comes between the two reads.
_COUNT_REMOVED = "return (redis.call('GET', KEYS[1]) or 0) - redis.call('ZCARD', KEYS[2])"


class OwnServer:
    def __init__(self, socket: Path) -> None:
        self._redis = Redis(
            unix_socket_path=str(socket),
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=_TIMEOUT,
        )

    async def answers(self) -> bool:
        return bool(await self._call("PING"))

    async def count_removed(self) -> int:
        """How many jobs have been removed, by `rm` or by retention."""
        return int(await self._call("EVAL", _COUNT_REMOVED, "2", KEY["sequence"], KEY["ids"]))

    async def disconnect_others(self) -> None:
        await self._call("CLIENT", "KILL", "TYPE", "normal", "SKIPME", "yes")

    async def rewrite(self) -> bool:
        """Replace the append-only file with one that has only the present data.

        Return whether that worked. Redis keeps the old file until the new one is safely on disk.
        """
        await self._wait_for_rewrite()  # One that is under way has an earlier state of the data.
        await self._call("BGREWRITEAOF")
        return await self._wait_for_rewrite()

    async def _wait_for_rewrite(self) -> bool:
        """Return whether the last one succeeded."""
        while True:
            info = await self._call("INFO", "persistence")
            if not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]):
                return bool(info["aof_last_bgrewrite_status"] == "ok")
            await asyncio.sleep(_LOOK_EVERY)

    async def _call(self, *command: str) -> Any:
        try:
            return await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except (exceptions.RedisError, OSError) as error:
            raise RedisUnavailable(str(error)) from None
