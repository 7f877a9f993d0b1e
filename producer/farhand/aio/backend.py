"""What a client and its jobs share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from farhand.aio.news import Watcher
from farhand.local.cluster import ensure_running
from farhand.local.home import Home
from farhand.submission.limits import Limits
from farhand.submission.options import Caller
from farhand.submission.synced import Synced
from farhand_protocol.connection.address import Address
from farhand_protocol.store.client import ClientStore


class Backend:
    """Without a URL it is the local cluster. Nothing connects until it is used."""

    # The client sets it. Syncing takes jobs, so a job cannot import it.
    sync_workspace: Callable[[str, str, Synced], Awaitable[object]]

    def __init__(self, url: str | None) -> None:
        self.limits = Limits.from_environment()
        self._limits_with_store = Limits.from_environment(has_store=True)
        self.is_local = url is None
        self._home: Home | None = None
        if url is None:
            self._home = Home.find()
            address = Address(self._home.url, revive=partial(ensure_running, self._home))
        else:
            address = Address(url)
        self.store = ClientStore(address)
        self.held_jobs: set[str] = set()
        self.watcher = Watcher(self.store.subscriptions)
        self._tasks: set[asyncio.Task[None]] = set()
        # For as long as each key lives, its function is called with it after a reconnect.
        self.after_reconnect = WeakKeyDictionary[
            Any, Callable[[Any], Coroutine[None, None, None]]
        ]()
        self.store.on_reconnect(self._on_reconnect)

    def _on_reconnect(self) -> None:
        for subject, function in list(self.after_reconnect.items()):
            self.start_task(function(subject))

    def start_task(self, work: Coroutine[None, None, None]) -> None:
        """In the background, until it is done or the client closes."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.store.close()

    async def file_limits(self) -> Limits:
        """`limits`, with `sync` and `collect` as the fleet's store allows."""
        return self._limits_with_store if await self.store.archives.has_store() else self.limits

    def caller(self) -> Caller | None:
        return Caller.capture(str(self._home.root)) if self._home else None
