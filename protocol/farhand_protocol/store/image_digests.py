"""Keeps what an image's tag meant, so that a job, a batch or a workspace has one image."""

from collections.abc import Awaitable, Callable
from functools import partial

from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.store.transactions import Fence, expect, transact

Resolve = Callable[[], Awaitable[str]]

_FIELD = "image_digest"
_BATCH_REMEMBERED = 7 * 86400  # In seconds, from the start of its latest job.


class ImageDigests:
    """Each method calls `resolve` only if no digest is stored. The first to be stored counts."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._call = partial(pipeline.call, retry_for=FOREVER)
        self._transact = partial(transact, pipeline, retry_for=FOREVER)

    async def of_job(self, fence: Fence, image: str, resolve: Resolve) -> str:
        """`image` is its name. A batch that is resumed with changes can have several."""
        key = to_bytes(KEY["job"] + fence.job)
        own, batch = await self._call("HMGET", key, _FIELD, "batch")
        if own is not None:
            return from_bytes(own)
        digest = await (
            self._of_batch(f"{from_bytes(batch)}:{image}", resolve) if batch else resolve()
        )
        await self._transact(*fence.guards, ("HSET", key, _FIELD, digest))
        return digest

    async def of_workspace(self, name: str, workspace_id: str, resolve: Resolve) -> str:
        key = KEY["workspace"] + name
        if (own := await self._call("HGET", key, _FIELD)) is not None:
            return from_bytes(own)
        digest = await resolve()
        is_same = expect(workspace_id, "HGET", key, "id")
        stored = await self._transact(
            is_same, ("HSETNX", key, _FIELD, digest), ("HGET", key, _FIELD)
        )
        return from_bytes(stored[1]) if stored else digest

    async def _of_batch(self, name: str, resolve: Resolve) -> str:
        key = to_bytes(KEY["batch_image"] + name)
        renewal = "EXPIRE", key, _BATCH_REMEMBERED
        is_known, digest = await self._transact(renewal, ("GET", key))
        if not is_known:
            *_, digest = await self._transact(
                ("SET", key, await resolve(), "NX"), renewal, ("GET", key)
            )
        return from_bytes(digest)
