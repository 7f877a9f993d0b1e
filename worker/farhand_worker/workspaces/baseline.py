"""What a workspace was given by its syncs, against which its own changes are told.

The folder holds a manifest, and in `objects` each file's bytes as a loose git blob. So a sync needs
no git, while a diff can hand those objects to git.
"""

import msgspec

from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.model.syncing import Repository
from farhand_worker.workspaces.home import Home

FILE, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000
FROM_IMAGE = b"image"  # The stamp of a file that no sync brought, and so none deletes.


class Entry(msgspec.Struct, frozen=True, array_like=True):
    mode: int  # One of the three above, as in git.
    blob: str  # Git's SHA-1 of the bytes as they were on the caller's disk, or of a link's target.
    stamp: bytes = b""  # What the caller's file looked like then, to tell whether it has changed.


class Manifest(msgspec.Struct):
    files: dict[bytes, Entry] = {}  # By their paths below `Home.files`. No folders.
    head: str | None = None  # The caller's commit at the last sync, if it had one.
    prefix: bytes = b""  # The synced folder inside the caller's repository, with a final slash.
    folders: list[bytes] = []  # The caller's, so that empty ones come and go too.
    git_depth: int | None = None  # As last given.
    repository: Repository | None = None  # What the checkout was last made to match.
    tips: dict[bytes, str] = {}  # Where a sync last put each branch.
    skipped: list[bytes] = []  # Tracked files that the index is told to overlook.
    include: list[bytes] = []  # The patterns of ignored files that each sync brings.
    exclude: list[bytes] = []  # The patterns that each sync leaves out.
    ignored: bytes = b""  # The caller's ignore rules that are in none of the synced files.
    # These three are the `Origin` of the last sync.
    folder: str = ""
    remotes: list[str] = []
    ancestors: list[str] = []


def read_manifest(home: Home) -> Manifest:
    try:
        return msgspec.msgpack.decode((home.baseline / "manifest").read_bytes(), type=Manifest)
    except FileNotFoundError:
        return Manifest()


def write_manifest(home: Home, manifest: Manifest, changes: Transaction) -> None:
    changes.write(bytes(home.baseline / "manifest"), msgspec.msgpack.encode(manifest))
