"""The worker's secrets: a file for each, named as its variable."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import is_secret_name
from farhand_protocol.model.units import KIB, format_size

_LARGEST = 64 * KIB


def list_secrets(folder: Path | None) -> list[str]:
    try:
        found = list(os.scandir(folder)) if folder else []
        return sorted(each.name for each in found if is_secret_name(each.name) and each.is_file())
    except OSError:
        return []


def read_secrets(folder: Path | None, names: Iterable[str]) -> dict[bytes, bytes]:
    """Each time anew, so that a changed file counts from the next job on."""
    return {name.encode(): _read(folder, name) for name in names}


def _read(folder: Path | None, name: str) -> bytes:
    if not (folder and is_secret_name(name) and (folder / name).is_file()):
        raise FarhandError(f"its worker has no secret {name!r:.60}")
    try:
        with (folder / name).open("rb") as file:
            saved = file.read(_LARGEST + 1)
    except OSError as error:
        raise FarhandError(f"its worker cannot read the secret {name}: {error.strerror}") from None
    if len(saved) > _LARGEST:
        raise FarhandError(f"the secret {name} is over the limit of {format_size(_LARGEST)}")
    if b"\0" in saved:
        raise FarhandError(f"the secret {name} holds a NUL byte; save it as UTF-8, not UTF-16")
    return saved.removeprefix(BOM_UTF8).rstrip(b"\r\n")
