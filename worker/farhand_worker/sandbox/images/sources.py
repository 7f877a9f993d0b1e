"""Reads an image where it comes from: a registry through skopeo, or a layout on the worker."""

import asyncio
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import format_duration
from farhand_worker.process.cancelling import in_thread
from farhand_worker.process.commands import CommandFailed, Look, printable, run_command
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.images.manifests import Manifest, blob_path, decode
from farhand_worker.sandbox.images.refs import Layout, Remote

LAYOUT, TAG = "layout", "it"  # Where `copy` puts an image.
LONGEST_SILENCE = 60.0  # Seconds without a manifest, or without more of a layer.
PAUSES = 0.5, 1, 2, 4  # Seconds before each further try.

_TAG_NOTE = "org.opencontainers.image.ref.name"
_MANIFESTS_KEPT = 64
_LONGEST_CAUSE = 600
_PASSES = re.compile(
    r"\b(429|50[0-4])\b|(?i:too ?many ?requests)|reset by peer|EOF|handshake timeout"
)


class NoSuchImage(FarhandError):
    pass


class Unreachable(FarhandError):
    pass


_HINTS = {
    "unauthorized|authentication required|access .*denied|invalid username": (
        FarhandError,
        "the registry refused access: check the name, and the worker's `skopeo login`",
    ),
    "manifest unknown|name unknown": (NoSuchImage, "there is no such image or tag"),
    "connection refused|no such host|unreachable|i/o timeout|name resolution|server misbehaving": (
        Unreachable,
        "the registry cannot be reached",
    ),
    _PASSES.pattern: (Unreachable, "the registry keeps failing"),
}


class Sources:
    def __init__(self, pool: KeeperPool, env: dict[bytes, bytes]) -> None:
        self._pool = pool
        self._env = env
        self._manifests: dict[tuple[str, str], bytes] = {}  # By the repository and the digest.

    async def resolve(self, source: Layout | Remote) -> str:
        """The digest that its name has now. For several platforms, that of their index."""
        if isinstance(source, Layout):
            return await in_thread(_resolve_layout, source)
        if source.version.startswith("@"):
            return source.version[1:]
        text = await self._inspect(source)
        self._remember(source, digest := f"sha256:{hashlib.sha256(text).hexdigest()}", text)
        return digest

    async def manifest(self, source: Layout | Remote, digest: str) -> Manifest:
        if isinstance(source, Layout):
            return decode(await in_thread(source.read, blob_path(digest)), Manifest)
        if not (text := self._manifests.get((source.name, digest))):
            self._remember(source, digest, text := await self._inspect(source.at(digest)))
        return decode(text, Manifest)

    async def copy(
        self, source: Layout | Remote, folder: Path, flags: list[str], look: Look
    ) -> None:
        """Into a layout in the folder. The blobs that are there already are not fetched."""
        if isinstance(source, Layout):
            await in_thread(_check_blobs, source)
        argv = [*await in_thread(self._policy_flag), "copy", "--quiet", *flags]
        argv += ["--remove-signatures", *_tls_flag(source, "--src-tls-verify")]
        # The target is relative, since a colon in its path would start the tag.
        await self._skopeo(
            [*argv, "--", source.address, f"oci:{LAYOUT}:{TAG}"], lambda: look, folder
        )

    def _remember(self, source: Remote, digest: str, text: bytes) -> None:
        self._manifests[source.name, digest] = text
        if len(self._manifests) > _MANIFESTS_KEPT:
            del self._manifests[next(iter(self._manifests))]

    async def _inspect(self, source: Remote) -> bytes:
        def watch_silence() -> Look:
            started = time.monotonic()

            async def look() -> None:
                check_silence(started)

            return look

        argv = ["inspect", "--raw", *_tls_flag(source, "--tls-verify"), "--", source.address]
        return await self._skopeo(argv, watch_silence, None)

    async def _skopeo(
        self, argv: list[str], make_look: Callable[[], Look], folder: Path | None
    ) -> bytes:
        pauses = iter(PAUSES)
        while True:
            try:
                return await run_command(
                    self._pool,
                    ["skopeo", *argv],
                    self._env,
                    cwd=folder or "/",
                    is_scratch=bool(folder),
                    look=make_look(),
                )
            except CommandFailed as failure:
                if (
                    not _PASSES.search(cause := _cause(failure))
                    or (pause := next(pauses, None)) is None
                ):
                    raise _explain(cause) from None
            await asyncio.sleep(pause)

    def _policy_flag(self) -> list[str]:
        """skopeo fails where no signature policy is installed. Docker then accepts any image."""
        home = os.fsdecode(self._env.get(b"HOME", b"")) or os.path.expanduser("~")
        places = (f"{home}/.config", "/etc", "/usr/share")
        has_policy = any(os.path.lexists(f"{each}/containers/policy.json") for each in places)
        return [] if has_policy else ["--insecure-policy"]


def check_silence(since: float) -> None:
    if time.monotonic() - since > LONGEST_SILENCE:
        raise Unreachable(f"nothing came from the registry for {format_duration(LONGEST_SILENCE)}")


def _resolve_layout(layout: Layout) -> str:
    try:
        images = decode(layout.read("index.json"), Manifest).manifests or []
    except OSError as error:
        cause = f"{layout.folder} on the worker is no OCI layout (index.json: {error.strerror})"
        raise FarhandError(cause) from None
    if layout.tag:
        images = [it for it in images if (it.annotations or {}).get(_TAG_NOTE) == layout.tag][:1]
    if len(images) > 1:
        raise FarhandError("the layout has several images, so add :TAG")
    if not images:
        raise NoSuchImage("there is no such image or tag")
    blob_path(images[0].digest)
    return images[0].digest


def _check_blobs(layout: Layout) -> None:
    for blob in Path(layout.folder).glob("blobs/*/*"):
        if blob.exists() and not blob.is_file():  # skopeo would read a device without end.
            raise FarhandError(f"{printable(str(blob))} is not a regular file")


def _tls_flag(source: Layout | Remote, flag: str) -> list[str]:
    """Otherwise none, since `=true` would overrule registries.conf."""
    return [f"{flag}=false"] if isinstance(source, Remote) and source.is_on_loopback else []


def _cause(failure: CommandFailed) -> str:
    if logged := re.search(r'level=\w+ msg=(".*")', failure.cause):
        with suppress(ValueError):
            return printable(json.loads(logged[1]))
    return failure.cause


def _explain(cause: str) -> FarhandError:
    said = f"skopeo: {cause}"
    if len(said) > _LONGEST_CAUSE:
        said = f"{said[: _LONGEST_CAUSE // 2]}...{said[-_LONGEST_CAUSE // 2 :]}"
    for signs, (kind, hint) in _HINTS.items():
        if re.search(signs, cause):
            return kind(f"{hint} ({said})")
    return FarhandError(said)
