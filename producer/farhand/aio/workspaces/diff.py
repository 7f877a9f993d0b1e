"""Fetches a patch of what a workspace has changed."""

import os
import posixpath
from collections.abc import Iterable
from io import BytesIO

from farhand.aio.backend import Backend
from farhand.aio.workspaces.changes.receiving import receive_file
from farhand.aio.workspaces.channel import operation
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.spec import Word


async def diff(
    backend: Backend,
    workspace: str,
    paths: Word | Iterable[Word] = (),
    *,
    stat: bool = False,
) -> bytes:
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    wanted = [_checked(os.fsdecode(path)) for path in given]
    patch, limit = BytesIO(), (await backend.file_limits()).collect
    async with operation(backend, workspace, "diff", stat=bool(stat), limit=limit) as channel:
        await channel.send(wanted)
        await receive_file(channel, patch, limit)
    return patch.getvalue()


def _checked(path: str) -> bytes:
    if not path or "\0" in path:
        raise InvalidInput(f"{path!r} is not a path")
    if posixpath.normpath(path).partition("/")[0] in ("", ".."):
        raise InvalidInput(f"{path!r} leaves the workspace: give a path from its top")
    return os.fsencode(path)
