"""Waits for work that cannot be cancelled half-way."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """A thread cannot be cancelled, so a cancelled caller waits for it before it cleans up."""
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, function, *arguments))


async def to_the_end(work: Awaitable[T]) -> T:
    """A cancellation is raised only when the work has ended."""
    await outlast(future := asyncio.ensure_future(work))
    return future.result()


async def outlast(future: asyncio.Future[T]) -> None:
    """Wait for its end. A cancellation meanwhile is raised only then."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if not future.cancelled():
        future.exception()  # Or asyncio logs an error that nobody is left to want.
    if cancelled:
        raise cancelled
