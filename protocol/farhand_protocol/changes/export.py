"""What a workspace says of its changes. Two git packs follow it: the blobs, and the commits."""

import hashlib
import re
from typing import Annotated, Self

from msgspec import Meta, Struct

FILE, EXECUTABLE, LINK, SUBMODULE = 0o100644, 0o100755, 0o120000, 0o160000

ObjectId = Annotated[str, Meta(pattern=r"\A([0-9a-f]{40}|[0-9a-f]{64})\Z")]

# The folder of an apply's journal, at the top of the synced folder.
STAGE = b".farhand-apply"

# macOS ignores these in a name. Windows ignores final dots and spaces, and has short names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_DOT_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE | re.DOTALL)


def is_safe(path: bytes) -> bool:
    """Whether an apply may write there: inside the folder, and not into git's files."""
    if b"\0" in path or {b"", b".", b"..", STAGE} & set(path.lower().split(b"/")):
        return False
    text = _INVISIBLE.sub("", path.decode(errors="replace"))
    return not any(map(_DOT_GIT.fullmatch, re.split(r"[/\\]", text)))


class Version(Struct, frozen=True, array_like=True):
    """A file or a link. Where there is neither, None stands for it."""

    mode: int
    blob: ObjectId

    @classmethod
    def of(cls, mode: int, data: bytes) -> Self:
        digest = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
        digest.update(data)
        return cls(mode, digest.hexdigest())


class Receipt(Struct, frozen=True, array_like=True):
    """An earlier apply merged the workspace's `merged` into the caller's file, giving `result`."""

    merged: Version | None
    result: Version | None


class Change(Struct, frozen=True, array_like=True):
    """Both versions are the same if the path matters only for its commits or its receipts."""

    path: bytes
    old: Version | None  # In the baseline.
    new: Version | None
    receipts: tuple[Receipt, ...] = ()

    def blobs(self) -> set[str]:
        versions = self.old, self.new, *(each.merged for each in self.receipts)
        return {each.blob for each in versions if each}


class Export(Struct):
    id: Annotated[str, Meta(pattern=r"\A[\w.-]+\Z")]  # The workspace's. A name can be used again.
    changes: list[Change]
    prefix: bytes  # The synced folder inside the caller's repository, with a final slash.
    head: ObjectId | None  # The caller's commit at the last sync.
    is_checkout: bool  # A sync made its repository, as a copy of the caller's.
    folder: str = ""  # The `folder_id` of the synced folder, if it is known.
    landmarks: list[bytes] = []  # Some synced files, by which a copy of that folder is recognised.
    synced: list[ObjectId] = []  # The last commit of each branch and tag that a sync sent.
    position: ObjectId | None = None  # Its HEAD, or the commit that was asked for instead.
    # The rest is for a branch.
    tip: ObjectId | None = None  # That position, if the workspace made the commit.
    bases: list[ObjectId] = []  # The caller's commits on which those stand.
    is_other: bool = False  # They are not what it has checked out, so its files do not count.
    large: dict[ObjectId, ObjectId] = {}  # From an LFS pointer in them to the blob of its content.
    filters: dict[str, bytes] = {}  # The clean command of each filter that it has configured.

    @property
    def foundation(self) -> list[str]:
        """The caller's commits that a branch builds on."""
        return [each for each in (self.head, *self.bases) if each]

    def blobs(self) -> set[str]:
        return {*self.large.values(), *(blob for each in self.changes for blob in each.blobs())}


class Delivery(Struct):
    """What an apply has brought back."""

    id: str  # The workspace's.
    changes: list[Change] | None  # All that it had. None if only commits were fetched.
    commit: ObjectId | None
    left_out: set[bytes] = set()  # Those of the changes that a branch could not take.


class Work(Struct):
    """What a workspace holds that no apply has brought back."""

    files: list[bytes] = []
    commits: int = 0  # Those that lead to its HEAD.
    others: list[bytes] = []  # Branches, tags and stashes with further commits, as git names them.
    staged: list[bytes] = []  # Files whose edit is in the index alone.
    elsewhere: list[bytes] = []  # Nested repositories and linked worktrees that hold further work.
