"""Sends a Dockerfile and its folder to the fleet, for a worker to build."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from farhand.aio.backend import Backend
from farhand.submission.options import dockerfile_paths
from farhand_protocol.model.sandbox import PackedDockerfile
from farhand_protocol.model.spec import to_local


@asynccontextmanager
async def sending_dockerfile(
    backend: Backend, options: Mapping[str, object]
) -> AsyncIterator[PackedDockerfile | None]:
    """It is sent as the block ends, and stays for a minute unless a job or a workspace takes it."""
    if (given := options.get("dockerfile")) is None:
        yield None
        return
    from farhand.submission.build_context import pack_context  # Slow to import.

    dockerfile, folder = map(to_local, dockerfile_paths(given))
    with tempfile.TemporaryFile() as file:
        limit = (await backend.file_limits()).sync
        spool = await asyncio.to_thread(pack_context, dockerfile, folder, file, limit)
        yield PackedDockerfile(spool.id)
        await backend.store.archives.upload(spool)
