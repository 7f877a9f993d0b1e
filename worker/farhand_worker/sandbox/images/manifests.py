"""The JSON documents of an OCI image."""

import platform
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from farhand_protocol.model.errors import FarhandError

T = TypeVar("T")

_DIGEST = re.compile(r"(sha256|sha512):[0-9a-f]{64,128}")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}
ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())


class Platform(Struct):
    os: str = ""
    architecture: str = ""


class Descriptor(Struct, rename="camel"):
    digest: str
    size: int = 0
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct):
    """Of one image, or an index of several."""

    manifests: list[Descriptor] | None = None
    layers: list[Descriptor] | None = None
    config: Descriptor | None = None


class Defaults(Struct):
    env: list[str] | None = field(name="Env", default=None)
    user: str | None = field(name="User", default=None)
    workdir: str | None = field(name="WorkingDir", default=None)
    entrypoint: list[str] | None = field(name="Entrypoint", default=None)
    command: list[str] | None = field(name="Cmd", default=None)

    @property
    def variables(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.env or () if "\0" not in each)
        return {name: value for name, sign, value in pairs if name and sign}


class Config(Platform):
    config: Defaults | None = None


def blob_path(digest: str) -> str:
    """In a layout."""
    if not _DIGEST.fullmatch(digest):
        raise FarhandError("its manifest has a malformed digest")
    return "blobs/" + digest.replace(":", "/")


async def read_config(read: Callable[[str], Awaitable[bytes]]) -> Config:
    """Of the only image in a layout. `read` gets the names of that one's files."""
    if images := decode(await read("index.json"), Manifest).manifests:
        manifest = decode(await read(blob_path(images[0].digest)), Manifest)
        if manifest.config:
            return decode(await read(blob_path(manifest.config.digest)), Config)
    raise FarhandError("it is not a container image: it has no configuration")


def decode(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FarhandError(f"its manifest or configuration is malformed: {error}") from None
