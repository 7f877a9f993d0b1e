"""Work on an image's files. All of it blocks, and none of it follows a link.

An image can nest folders deeper than `os.walk` and `shutil.rmtree` can recurse.
"""

import asyncio
import ctypes
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_LEAST_COST = 512  # Of a file, or a million empty ones would be free.


class Usage(NamedTuple):
    size: int
    is_whole: bool  # No folder was closed to us.


def measure(root: Path) -> Usage:
    """The size on disk of a tree that may be changing."""
    size, is_whole, linked = 0, True, set()

    def on_error(error: OSError) -> None:
        nonlocal is_whole
        is_whole = is_whole and not isinstance(error, PermissionError)

    for _, found in _walk(root, on_error):
        size += _LEAST_COST if found.st_ino in linked else max(found.st_blocks * 512, _LEAST_COST)
        if found.st_nlink > 1:
            linked.add(found.st_ino)
    return Usage(size, is_whole)


def hand_over(root: Path, owner: tuple[int, int] | None) -> None:
    """Open each folder to its owner, who has no capabilities to get past a mode such as 0555."""

    def fail(error: OSError) -> None:
        raise error

    for path, found in _walk(root, fail):
        _open_folder(path, found)
        if owner:
            os.lchown(path, *owner)


def remove(root: Path) -> None:
    folders = []
    for path, found in _walk(root, lambda _: None):
        with suppress(OSError):
            if stat.S_ISDIR(found.st_mode):
                folders.append(path)
                _open_folder(path, found)
            else:
                os.unlink(path)
    for path in reversed(folders):
        with suppress(OSError):
            os.rmdir(path)


def flush(folder: Path) -> None:
    """Or a power cut could leave an image that looks whole, with empty files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
    finally:
        os.close(descriptor)


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """A thread cannot be cancelled, so a cancelled caller waits for it before it cleans up."""
    future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(future)
    finally:
        await outlast(future)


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


def _open_folder(path: str, found: os.stat_result) -> None:
    if stat.S_ISDIR(found.st_mode) and ~found.st_mode & stat.S_IRWXU:
        os.chmod(path, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)


def _walk(root: Path, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, os.stat_result]]:
    """A folder is given before it is read."""
    paths = [str(root)]
    while paths:
        try:
            found = os.lstat(path := paths.pop())
            yield path, found
            if stat.S_ISDIR(found.st_mode):
                paths += [f"{path}/{name}" for name in os.listdir(path)]
        except OSError as error:
            on_error(error)
