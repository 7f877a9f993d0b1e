"""Claude Code keeps a conversation in its own folder, under the path that it works in."""

import os
import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from farhand_worker.keeper.channel import Launch
from farhand_worker.sandbox.places import FOLDER, WRITTEN
from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.checkpoints.transcripts import write_masked
from farhand_worker.workspaces.home import Home

if TYPE_CHECKING:
    from farhand_worker.sandbox.sandbox import Inside

DRAFT = ".farhand-"
_MARK = b"# Transcripts may hold secrets, so Farhand saves only a masked copy of this folder.\n*\n"


class Transcripts(NamedTuple):
    """Where the worker's tools see them, and the name of their copy in the workspace."""

    folder: str
    name: str


def find_transcripts(launch: Launch, home: Home, inside: "Inside | None") -> set[Transcripts]:
    """Those of its directory, and of the others in the workspace: a session may have changed it."""
    cwd = os.fsdecode(launch.cwd)
    cwd = os.path.normpath(cwd) if inside else os.path.realpath(cwd)
    top = inside.folder if inside else os.path.realpath(home.files)
    projects, files = _projects(launch, cwd), home.files.name
    if inside and Path(projects := os.path.normpath(projects)).is_relative_to(top):
        projects = FOLDER + projects.removeprefix(top)
    elif inside and inside.is_home_written:
        projects = WRITTEN + projects
    own = _as_name(os.path.normpath(f"{files}/{os.path.relpath(cwd, top)}"))
    folders = {own: _as_name(cwd)}
    with suppress(OSError):
        for name in os.listdir(home.conversations):
            if name.startswith(files):
                folders[name] = _as_name(top + name.removeprefix(files))
    return {Transcripts(f"{projects}/{folder}", name) for name, folder in folders.items()}


def view_transcripts(launch: Launch, home: Home) -> tuple[set[Transcripts], tuple[str, str] | None]:
    """For a copy that has its source's path, after which Claude names its folder.

    Unless that lies among its files, the copy must not share it with the source. So this also
    returns a folder of its own, with the place to show that.
    """
    seen, real = home.seen_in(launch.view), str(home.files)
    cwd = os.path.normpath(os.fsdecode(launch.cwd))
    at_real_path = launch._replace(cwd=os.fsencode(cwd.replace(seen, real, 1)))
    found, projects = find_transcripts(at_real_path, home, None), _projects(launch, cwd)
    if not Path(projects).is_relative_to(seen):
        own = _as_name(os.fsdecode(at_real_path.cwd))
        return found, (f"{projects}/{own}", f"{projects}/{_as_name(cwd)}")
    names = {it: Path(it.folder).name.replace(_as_name(real), _as_name(seen), 1) for it in found}
    projects = projects.replace(seen, real, 1)
    return {Transcripts(f"{projects}/{names[it]}", it.name) for it in found}, None


def _projects(launch: Launch, cwd: str) -> str:
    env = launch.base_env | launch.env
    config = env.get(b"CLAUDE_CONFIG_DIR") or env.get(b"HOME", b"") + b"/.claude"
    return os.path.join(cwd, os.fsdecode(config), "projects")


def is_among_files(folder: str, home: Home) -> bool:
    return any(Path(folder).is_relative_to(top) for top in (FOLDER, os.path.realpath(home.files)))


def mark_unmasked(folder: str) -> None:
    """Keeps it out of commits, diffs and checkpoints, also those of a fork."""
    if not is_unmasked(folder):
        os.makedirs(folder, exist_ok=True)
        Path(folder, ".gitignore").write_bytes(_MARK)


def is_unmasked(folder: str) -> bool:
    mark = Path(folder, ".gitignore")
    return mark.is_file() and mark.stat().st_size == len(_MARK) and mark.read_bytes() == _MARK


def _as_name(path: str) -> str:
    return re.sub("[^A-Za-z0-9]", "-", path)


def copy_newer(source: Path, target: Path, masker: Masker | None = None) -> None:
    if source.is_dir():
        ours = shutil.ignore_patterns(f"{DRAFT}*", ".gitignore")
        copy = partial(_copy_if_newer, masker=masker)
        shutil.copytree(source, target, ignore=ours, copy_function=copy, dirs_exist_ok=True)


def _copy_if_newer(source: str, target: str, masker: Masker | None) -> None:
    """Copy atomically, with the source's earlier mtime, so a partial copy never looks current."""
    found = os.stat(source)
    if os.path.exists(target) and found.st_mtime_ns <= os.stat(target).st_mtime_ns:
        return
    draft = Path(target).with_name(DRAFT + os.urandom(6).hex())
    try:
        if masker:
            write_masked(Path(source), Path(target), draft, masker)
            shutil.copymode(source, draft)
        else:
            shutil.copy(source, draft)
        os.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
