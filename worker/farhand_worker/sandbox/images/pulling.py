"""Pulls an image: skopeo fetches the layers that the cache lacks, and umoci unpacks them."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import format_duration, format_size
from farhand_worker.process.cancelling import in_thread
from farhand_worker.process.commands import CommandFailed, printable
from farhand_worker.sandbox.images.cache import ROOT, Draft
from farhand_worker.sandbox.images.manifests import (
    ARCHITECTURE,
    Defaults,
    Descriptor,
    Platform,
    blob_path,
    read_config,
)
from farhand_worker.sandbox.images.refs import Layout, Remote
from farhand_worker.sandbox.images.sources import LAYOUT, TAG, NoSuchImage, Sources, check_silence
from farhand_worker.sandbox.namespaces.outer import OuterNamespace

_LONGEST_UNPACK_STALL = 600
_LINES_FOR_DOWNLOAD = 10


class IdsTooHigh(FarhandError):
    """A file's owner is beyond a sandbox's range."""


class Puller:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._fetching: dict[str, asyncio.Event] = {}  # By a layer's digest.

    async def pull(
        self, source: Layout | Remote, digest: str, outer: OuterNamespace, draft: Draft
    ) -> Defaults:
        await self._check_unchanged(source, digest)
        manifest, chosen = await self._sources.manifest(source, digest), digest
        # Among several variants for this processor, skopeo must choose.
        ours = [
            it for it in manifest.manifests or () if it.platform == Platform("linux", ARCHITECTURE)
        ]
        if ours:
            manifest = await self._sources.manifest(source, ours[0].digest)
            chosen = ours[0].digest if len(ours) == 1 else digest
        layers = manifest.layers or []
        draft.check_size(total := sum(max(layer.size, 0) for layer in layers))
        draft.say(f"fetching {len(layers)} layer{'s' * (len(layers) != 1)}, {format_size(total)}")
        async with self._alone_with(layers):
            await in_thread(_link_known_layers, layers, draft.folder)
            await self._fetch(
                source.at(chosen) if isinstance(source, Remote) else source, layers, total, draft
            )
        await self._check_unchanged(source, digest)
        config = await read_config(partial(in_thread, Layout(str(draft.folder / LAYOUT), "").read))
        if config.architecture not in ("", ARCHITECTURE):
            draft.say(f"it is for {printable(config.architecture[:20])}, not {ARCHITECTURE}")
        draft.say("unpacking")
        await _unpack(outer, draft)
        return config.config or Defaults()

    async def _check_unchanged(self, source: Layout | Remote, digest: str) -> None:
        if isinstance(source, Layout) and await self._sources.resolve(source) != digest:
            raise NoSuchImage(f"on this worker that name no longer means {digest}")

    @asynccontextmanager
    async def _alone_with(self, layers: list[Descriptor]) -> AsyncIterator[None]:
        """Wait for the pulls that are fetching one of these layers, so that it is fetched once."""
        digests = {each.digest for each in layers}
        while shared := digests & self._fetching.keys():
            await self._fetching[shared.pop()].wait()
        self._fetching |= dict.fromkeys(digests, done := asyncio.Event())
        try:
            yield
        finally:
            for digest in digests:
                del self._fetching[digest]
            done.set()

    async def _fetch(
        self, source: Layout | Remote, layers: list[Descriptor], total: int, draft: Draft
    ) -> None:
        size, changed, lines = 0, time.monotonic(), 0

        async def look() -> None:
            nonlocal size, changed, lines
            if (now := await draft.measure()) != size:
                size, changed = now, time.monotonic()
            check_silence(changed)
            draft.check_size(size)  # A manifest may lie, or give no sizes.
            if size < total and (due := size * _LINES_FOR_DOWNLOAD // total) > lines:
                lines = due
                draft.say(f"fetched {format_size(size)} of {format_size(total)}")

        # umoci 0.4 cannot read zstd.
        is_readable = layers and not any("zstd" in each.media_type for each in layers)
        flag = (
            "--dest-oci-accept-uncompressed-layers"
            if is_readable
            else "--dest-compress-format=gzip"
        )
        await self._sources.copy(source, draft.folder, [flag], look)


def _link_known_layers(layers: list[Descriptor], folder: Path) -> None:
    """Each image in the cache keeps its layout. skopeo names a blob only once it has checked it."""
    others = [each / LAYOUT for each in folder.parent.iterdir()]
    for path in (blob_path(each.digest) for each in layers):
        (target := folder / LAYOUT / path).parent.mkdir(parents=True, exist_ok=True)
        for other in others:
            with suppress(OSError):
                os.link(other / path, target)
                break


async def _unpack(outer: OuterNamespace, draft: Draft) -> None:
    size, changed, root = 0, time.monotonic(), draft.folder / ROOT

    async def look() -> None:
        nonlocal size, changed
        if (now := await draft.measure()) != size:
            size, changed = now, time.monotonic()
        if time.monotonic() - changed > _LONGEST_UNPACK_STALL:
            raise FarhandError(f"umoci was stuck for {format_duration(_LONGEST_UNPACK_STALL)}")
        draft.check_size(size)

    # Without `raw`, it would also read every file again, for a list that we do not need.
    argv = ["umoci", "raw", "unpack", *["--rootless"] * (not outer.users.is_range)]
    try:
        await outer.run(*argv, "--image", f"{LAYOUT}:{TAG}", root, scratch=draft.folder, look=look)
    except CommandFailed as failure:
        if re.search("chown.*invalid argument", failure.cause):
            raise IdsTooHigh("a file of its image has an owner or a group over 65535") from None
        raise
    if not outer.users.is_range:  # Its one user has no capability to get past a mode such as 0555.
        closed = "-type", "d", "!", "-perm", "-700"
        await outer.run("find", root, *closed, "-exec", "chmod", "u+rwx", "{}", "+")
