"""One pull: skopeo fetches an image and umoci unpacks it, each under a keeper."""

import asyncio
import json
import os
import platform
import re
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil
from msgspec import Struct, field

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.units import format_duration, format_size
from farhand_worker.keeper.channel import Ended, Launch
from farhand_worker.process.handle import Keeper, Unstartable
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox.images.files import in_thread, measure, outlast, remove
from farhand_worker.sandbox.images.refs import Layout, Remote, read_ref

T = TypeVar("T")

ROOT = "root"
LONGEST_SILENCE = 60.0  # Seconds without a manifest, or without more of a layer.

_LONGEST_UNPACK_STALL = 600
_LOOK_EVERY = 0.1
_LINES_FOR_DOWNLOAD = 10
_LONGEST_CAUSE = 600
_DIGEST = re.compile(r"(sha256|sha512):[0-9a-f]{64,128}")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}
_ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())
_HINTS = {
    "unauthorized|authentication required|access .*denied|invalid username": (
        "the registry refused access: check the name, and the worker's `skopeo login`"
    ),
    "manifest unknown|name unknown|no descriptor found": "there is no such image or tag",
    "connection refused|no such host|unreachable|i/o timeout": "the registry cannot be reached",
    "more than one image": "the layout has several images, so add :TAG",
}


class _Platform(Struct):
    os: str = ""
    architecture: str = ""


class _Descriptor(Struct):
    digest: str
    size: int = 0
    platform: _Platform | None = None


class _Manifest(Struct):
    """Of one image, or an index of several."""

    manifests: list[_Descriptor] | None = None
    layers: list[_Descriptor] | None = None
    config: _Descriptor | None = None


class _Defaults(Struct):
    env: list[str] | None = field(name="Env", default=None)


class _Config(_Platform):
    config: _Defaults | None = None


class Pull:
    def __init__(
        self,
        ref: str,
        folder: Path,
        pool: KeeperPool,
        env: dict[bytes, bytes],
        say: Callable[[str], None],
        check_size: Callable[[int], None],
    ) -> None:
        """`folder` is empty. `check_size` raises if an image of that size cannot be kept."""
        self._source = read_ref(ref)
        self._folder = folder
        self._pool = pool
        self._env = env
        self._say = say
        self._check_size = check_size

    async def run(self) -> dict[str, str]:
        """Leave the image's files in `ROOT`, and return its variables."""
        total = 0
        if layers := await self._list_layers():
            self._check_size(total := sum(max(layer.size, 0) for layer in layers))
            count = f"{len(layers)} layer{'s' * (len(layers) != 1)}"
            self._say(f"fetching {count}, {format_size(total)}")
        await self._fetch(total)
        config = await in_thread(self._read_config)
        if config.architecture not in ("", _ARCHITECTURE):
            self._say(f"it is for {_printable(config.architecture[:20])}, not {_ARCHITECTURE}")
        self._say("unpacking")
        await self._unpack()
        await in_thread(remove, self._folder / "fetched")
        pairs = (each.partition("=") for each in (config.config or _Defaults()).env or ())
        return {
            name: value for name, sign, value in pairs if name and sign and "\0" not in name + value
        }

    async def _list_layers(self) -> list[_Descriptor] | None:
        source = self._source
        if isinstance(source, Layout):
            await in_thread(_check_layout, source)
        manifest = await self._inspect(source)
        for each in manifest.manifests or ():
            if each.platform == _Platform("linux", _ARCHITECTURE):
                blob = _blob(each)
                if isinstance(source, Layout):
                    return _decode(await in_thread(source.read, blob), _Manifest).layers
                return (await self._inspect(Remote(source.name, f"@{each.digest}"))).layers
        return manifest.layers

    async def _inspect(self, source: Layout | Remote) -> _Manifest:
        started = time.monotonic()

        async def look(_: Keeper) -> None:
            self._check_silence(started)

        argv = ["skopeo", "inspect", "--raw", *self._tls_flag("--tls-verify"), "--", source.address]
        return _decode(await self._run(argv, look), _Manifest)

    async def _fetch(self, total: int) -> None:
        size, changed, lines = 0, time.monotonic(), 0

        async def look(_: Keeper) -> None:
            nonlocal size, changed, lines
            if (now := (await in_thread(measure, self._folder / "fetched")).size) != size:
                size, changed = now, time.monotonic()
            self._check_silence(changed)
            self._check_size(size)  # A manifest may lie, or give no sizes.
            if size < total and (due := size * _LINES_FOR_DOWNLOAD // total) > lines:
                lines = due
                self._say(f"fetched {format_size(size)} of {format_size(total)}")

        argv = ["skopeo", *await in_thread(self._policy_flag), "copy", "--quiet"]
        # A layout cannot hold signatures, and umoci 0.4 cannot read zstd.
        argv += ["--remove-signatures", "--dest-compress-format=gzip"]
        # The target is relative, since a colon in its path would start the tag.
        argv += [*self._tls_flag("--src-tls-verify"), "--", self._source.address, "oci:fetched:it"]
        await self._run(argv, look)

    async def _unpack(self) -> None:
        size, changed = 0, time.monotonic()

        async def look(keeper: Keeper) -> None:
            nonlocal size, changed
            now, is_whole = await in_thread(measure, self._folder / ROOT)
            if not is_whole:
                now = max(now, await in_thread(_bytes_written_under, keeper))
            if now != size:
                size, changed = now, time.monotonic()
            if time.monotonic() - changed > _LONGEST_UNPACK_STALL:
                raise FarhandError(f"umoci was stuck for {format_duration(_LONGEST_UNPACK_STALL)}")
            self._check_size(size)

        # Without `raw`, it would also read every file again, for a list that we do not need.
        argv = ["umoci", "raw", "unpack", "--rootless", "--image", "fetched:it"]
        await self._run([*argv, str(self._folder / ROOT)], look)

    def _read_config(self) -> _Config:
        layout = Layout(str(self._folder / "fetched"), "")
        index = _decode(layout.read("index.json"), _Manifest)
        if index.manifests:
            manifest = _decode(layout.read(_blob(index.manifests[0])), _Manifest)
            if manifest.config:
                return _decode(layout.read(_blob(manifest.config)), _Config)
        raise FarhandError("it is not a container image: it has no configuration")

    def _check_silence(self, since: float) -> None:
        if time.monotonic() - since > LONGEST_SILENCE:
            who = "registry" if isinstance(self._source, Remote) else "layout"
            raise FarhandError(
                f"nothing came from the {who} for {format_duration(LONGEST_SILENCE)}"
            )

    def _tls_flag(self, flag: str) -> list[str]:
        """Otherwise none, since `=true` would overrule registries.conf."""
        is_local = isinstance(self._source, Remote) and self._source.is_on_loopback
        return [f"{flag}=false"] if is_local else []

    def _policy_flag(self) -> list[str]:
        """skopeo fails where no signature policy is installed. Docker then accepts any image."""
        home = os.fsdecode(self._env.get(b"HOME", b"")) or os.path.expanduser("~")
        places = (f"{home}/.config", "/etc", "/usr/share")
        has_policy = any(os.path.lexists(f"{each}/containers/policy.json") for each in places)
        return [] if has_policy else ["--insecure-policy"]

    async def _run(self, argv: list[str], look: Callable[[Keeper], Awaitable[None]]) -> bytes:
        """Return its output. `look` is called again and again, and raises to end it."""
        launch = Launch(
            [*map(os.fsencode, argv)],
            self._env,
            {},
            cwd=os.fsencode(self._folder),
            umask=0o022,
            scratch=str(self._folder),
        )
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            keeper = self._pool.take()
            try:
                ending = keeper.run(launch, [output.fileno(), errors.fileno()], inf, None)
                try:
                    pause = _LOOK_EVERY
                    while not (await asyncio.wait([ending], timeout=pause))[0]:
                        started = time.monotonic()
                        await look(keeper)
                        pause = max(_LOOK_EVERY, 2 * (time.monotonic() - started))
                finally:
                    if not ending.done():
                        keeper.stop(0)
                        await outlast(ending)  # Or it would write into a folder that is going.
            finally:
                self._pool.give_back(keeper)
            match ending.result():
                case Ended(status=0):
                    output.seek(0)
                    return await in_thread(output.read)
                case Unstartable() as failure:
                    raise FarhandError(f"{argv[0]} cannot be started: {failure.error.strerror}")
                case Ended(status=int(status)) if os.WIFEXITED(status):
                    errors.seek(max(0, os.fstat(errors.fileno()).st_size - 65536))
                    raise FarhandError(_explain(argv[0], errors.read().decode(errors="replace")))
                case _:
                    raise FarhandError(f"{argv[0]} was killed")


def _check_layout(layout: Layout) -> None:
    try:
        layout.read("index.json")
    except OSError as error:
        raise FarhandError(
            f"{layout.folder} on the worker is no OCI layout (index.json: {error.strerror})"
        ) from None
    for blob in Path(layout.folder).glob("blobs/*/*"):
        if blob.exists() and not blob.is_file():  # skopeo would read a device without end.
            raise FarhandError(f"{_printable(str(blob))} is not a regular file")


def _blob(descriptor: _Descriptor) -> str:
    if not _DIGEST.fullmatch(descriptor.digest):
        raise FarhandError("its manifest has a malformed digest")
    return "blobs/" + descriptor.digest.replace(":", "/")


def _decode(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FarhandError(f"its manifest or configuration is malformed: {error}") from None


def _bytes_written_under(keeper: Keeper) -> int:
    with suppress(psutil.Error):
        if keeper.pid:
            children = psutil.Process(keeper.pid).children()
            return sum(child.io_counters().write_chars for child in children)
    return 0


def _explain(program: str, errors: str) -> str:
    cause = errors.strip().rpartition("\n")[2].strip(" ⨯")  # noqa: RUF001
    if logged := re.search(r'level=\w+ msg=(".*")', cause):
        with suppress(ValueError):
            cause = json.loads(logged[1])
    said = f"{program}: {_printable(cause) or 'failed without a word'}"
    if len(said) > _LONGEST_CAUSE:
        said = f"{said[: _LONGEST_CAUSE // 2]}...{said[-_LONGEST_CAUSE // 2 :]}"
    hint = next((hint for signs, hint in _HINTS.items() if re.search(signs, cause)), None)
    return f"{hint} ({said})" if hint and program == "skopeo" else said


def _printable(text: str) -> str:
    """A registry's words end up on a terminal."""
    return "".join(each if each.isprintable() else " " for each in text).strip()
