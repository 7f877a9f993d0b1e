"""All that a workspace held at one time, and what a copy of it is made from."""

import hashlib
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from farhand_protocol.model.sandbox import Digest


class Layer(Struct, frozen=True, omit_defaults=True):
    """An archive of what has changed since the layers before it."""

    id: Digest
    size: int  # In bytes, compressed.
    holds: str = ""  # Names its largest files, for when it is missing.
    # It has files that did not fit in Redis. After a machine's death a restore goes on without it.
    is_extra: bool = False
    has_edits: bool = False  # Some of those are files that git does not ignore.


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    layers: list[Layer]
    # Without a sandbox: the workspace's own folder, as its jobs saw it.
    path: Annotated[str, Meta(pattern="^(/|$)")] = ""
    machine: str = ""  # With an image: how its sandbox used that, as the worker's JSON.

    @property
    def id(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()


class Source(Struct, frozen=True, omit_defaults=True):
    """A snapshot or a workspace, with the fields of its record that a copy inherits."""

    name: str
    checkpoint: Digest
    queue: str = "default"
    route: str = ""
    needs: str = ""
    env: str = "{}"
    sandbox: str = ""
    context: str = ""
    image_digest: str = ""
    secrets: str = ""
    setups: str | None = None
    idle_expiry: int = 3_600_000
    move_after: int = 120_000
    ready_at: int = 0
    missing: str = ""


def stack_id(layer_ids: Iterable[str]) -> str:
    """Names the tree that these layers make, one over the other."""
    return hashlib.sha256(" ".join(layer_ids).encode()).hexdigest()[:32]
