"""Makes a sync all or nothing, also if its process or the whole worker is killed."""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from farhand_protocol.changes.git import ON_WORKER, repository_git
from farhand_protocol.changes.transaction import Journal, Transaction
from farhand_protocol.checkout.refs import Undone, move_back
from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.home import Home

# What a rollback leaves as the sync made it, so that git misses no commit that something names.
_STAYS: dict[Undone, tuple[bytes, ...]] = {
    Undone.NOTHING: (),
    Undone.ALL: (b"files/.git/objects/", b"files/.git/shallow"),
    Undone.PART: (b"files/.git/",),
}


@contextmanager
def transaction(home: Home) -> Iterator[Transaction]:
    with _journal(home).transaction() as changes:
        signal.signal(signal.SIGTERM, _interrupt)
        try:
            yield changes
        finally:  # Whether the sync stands or is rolled back, that is quick and should end.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def lock_whole(home: Home, mode: int) -> None:
    """Wait for a sync that is under way, and roll back one that was killed.

    `mode` is that of `flock`. No sync starts until this process has ended.
    """
    fcntl.flock(os.open(home.root, os.O_RDONLY), mode)
    _journal(home).recover()


def _journal(home: Home) -> Journal:
    git, undone = repository_git(home.files, ON_WORKER), Undone.NOTHING

    def undo(note: bytes) -> None:
        nonlocal undone
        undone = max(undone, move_back(git, note))

    def allows(name: bytes) -> bool:
        return not name.startswith(_STAYS[undone])

    return Journal(bytes(home.root), bytes(home.incoming), undo=undo, allows=allows)


def _interrupt(*_: object) -> None:
    raise FarhandError("the sync was interrupted, and changed nothing")


def work(order: dict[str, Any]) -> dict[str, Any]:
    with suppress(BlockingIOError):  # The sync is alive, and a job need not wait for it.
        lock_whole(Home(Path(order["home"])), fcntl.LOCK_SH | fcntl.LOCK_NB)
    return {}
