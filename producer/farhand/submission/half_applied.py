"""Rolls back an apply that was killed, so that nothing builds on half of its changes."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from farhand_protocol.changes.export import STAGE, is_safe
from farhand_protocol.changes.transaction import Journal, look_at

_log = logging.getLogger("farhand")


def journal_of(folder: Path) -> Journal:
    # A journal can arrive with a clone, so its paths are checked like those of a workspace.
    return Journal(bytes(folder), os.path.join(bytes(folder), STAGE), allows=is_safe)


def repair(folder: str | Path) -> None:
    """In this folder, and in those around it. It waits for an apply that is under way."""
    real = Path(os.path.realpath(folder))
    for each in (real, *real.parents):
        found = look_at(os.path.join(bytes(each), STAGE))
        if found and (each == real or found.st_uid == os.geteuid()):
            _recover(each)


def repair_inside(folder: str | Path, names: Iterable[str]) -> bool:
    """In its subfolders. `names` is a listing of it, which is out of date if this returns True."""
    marker = os.fsdecode(b"/%s/.gitignore" % STAGE)
    found = [name.removesuffix(marker) for name in names if name.endswith(marker)]
    for name in found:
        _recover(Path(folder, name))
    return bool(found)


def report_saved(journal: Journal) -> None:
    if journal.saved_in:
        _log.warning(
            "files that you changed after that apply began stay as they are;"
            " their versions from before it are in %r",
            os.fsdecode(journal.saved_in),
        )


def _recover(folder: Path) -> None:
    (journal := journal_of(folder)).recover()
    if journal.has_rolled_back:
        _log.warning("an apply to %r was killed, and has been rolled back", str(folder))
    report_saved(journal)
