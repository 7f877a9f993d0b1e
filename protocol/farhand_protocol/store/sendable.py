"""What an upload needs of an archive, such as a `Spool`."""

from collections.abc import Sequence
from typing import Protocol


class Sendable(Protocol):
    @property
    def upload_id(self) -> str:
        """The archive's id, a colon and a token."""

    @property
    def digests(self) -> Sequence[str]: ...

    def read(self, digest: str) -> bytes:
        """The chunk's zstd frame. It may be called from any thread, but by one at a time."""
