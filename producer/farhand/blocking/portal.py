"""Runs an `AsyncClient` in a thread of its own, for callers that block."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from farhand.aio.client import AsyncClient
from farhand_protocol.model.errors import FarhandError

T = TypeVar("T")

_portals: "weakref.WeakSet[Portal]" = weakref.WeakSet()
# A fork's child shares these sockets and their epoll with its parent. It may neither use them nor
# let them be finalized, which would unregister the parent's.
_inherited: list[object] = []


class _LoopThread:
    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self.pid = os.getpid()
        # Not uvloop, which crashes its host after a fork, or if a standard descriptor is closed.
        self.loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="farhand", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self.pid == os.getpid():
            self.loop.call_soon_threadsafe(self._stopping.set)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._stopping.wait()
        await self.client.close()


class Portal:
    def __init__(self, url: str | None) -> None:
        self._url = url if url is not None else os.environ.get("FARHAND_URL") or None
        self._client: AsyncClient | None = AsyncClient(self._url)  # A wrong URL shows at once.
        self._thread: _LoopThread | None = None
        self._lock = threading.RLock()
        self._closed = False
        _portals.add(self)

    @property
    def client(self) -> AsyncClient:
        """A forked process gets a new one."""
        if self._client is None:
            with self._lock:
                self._client = self._client or AsyncClient(self._url)
        return self._client

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Ctrl-C cancels the work and waits for its clean-up. A second Ctrl-C does not wait."""
        done: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        tasks: list[asyncio.Task[T]] = []

        async def perform() -> T:
            return await work()

        def begin() -> None:
            tasks.append(thread.loop.create_task(perform()))
            tasks[0].add_done_callback(done.put)

        with self._lock:
            thread = self._running_thread()
            thread.loop.call_soon_threadsafe(begin)
        try:
            task = done.get()
        except BaseException:
            if not (tasks and tasks[0].done()):
                thread.loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                done.get()
            raise
        if task.cancelled():
            raise FarhandError("the client is closed")
        return task.result()

    @contextmanager
    def enter(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        block = AsyncExitStack()
        try:
            yield self.call(lambda: block.enter_async_context(manager))
        finally:
            self.call(block.aclose)

    def iterate(self, source: Callable[[], AsyncGenerator[T]]) -> Generator[T]:
        opened: list[AsyncGenerator[T]] = []

        def advance() -> Awaitable[T | None]:
            if not opened:
                opened.append(source())
            return anext(opened[0], None)

        try:
            while (item := self.call(advance)) is not None:
                yield item
        finally:
            # Without waiting: garbage collection may run this in any thread, and at any moment.
            if opened and (thread := self._thread):
                with suppress(RuntimeError):
                    thread.loop.call_soon_threadsafe(_close_soon, opened[0])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            thread, self._thread = self._thread, None
        if thread:
            self._finalizer()

    def _running_thread(self) -> _LoopThread:
        if self._closed:
            raise FarhandError("the client is closed")
        if self._thread is None:
            self._thread = _LoopThread(self.client)
            self._finalizer = weakref.finalize(self, self._thread.stop)
        return self._thread

    def _reset_after_fork(self) -> None:
        _inherited.append((self._client, self._thread))
        self._client, self._thread, self._lock = None, None, threading.RLock()


def _close_soon(generator: AsyncGenerator[Any]) -> None:
    async def close() -> None:
        with suppress(RuntimeError):  # It is still running, for a call that was abandoned.
            await generator.aclose()

    _closing.add(task := asyncio.create_task(close()))
    task.add_done_callback(_closing.discard)


def _after_fork() -> None:
    for portal in _portals:
        portal._reset_after_fork()


_closing: set[asyncio.Task[None]] = set()
os.register_at_fork(after_in_child=_after_fork)
