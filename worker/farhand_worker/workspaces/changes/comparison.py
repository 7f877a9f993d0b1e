"""Compares a workspace's files with its baseline. It writes only to a temporary repository."""

import hashlib
import os
import resource
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from farhand_protocol.changes.export import EXECUTABLE, FILE, LINK, Change, Version
from farhand_protocol.changes.git import ON_WORKER, Git, GitFailed, as_records, scratch_git
from farhand_worker.workspaces.baseline import Manifest
from farhand_worker.workspaces.changes.copies import REPLACED, copy_files, open_file
from farhand_worker.workspaces.changes.listing import is_real_folder, list_paths
from farhand_worker.workspaces.home import Home


@contextmanager
def baseline_git(home: Home) -> Iterator[Git]:
    """A temporary repository that can read the baseline's blobs."""
    with scratch_git(ON_WORKER) as git:
        if (objects := home.baseline / "objects").is_dir():
            (git.folder / "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
        yield git


def old_version(manifest: Manifest, path: bytes) -> Version | None:
    entry = manifest.files.get(path)
    return Version(entry.mode, entry.blob) if entry else None


def find_changes(git: Git, home: Home, manifest: Manifest) -> dict[bytes, Change]:
    """Afterwards `git` has the blobs of both sides."""
    suspects = dict(_differing(home, manifest, list_paths(git, home.files, manifest.ignored)))
    new = _record(git, home, [path for path, is_present in suspects.items() if is_present])
    changes = (Change(path, old_version(manifest, path), new.get(path)) for path in suspects)
    return {each.path: each for each in changes if each.old != each.new}


def changed_without_git(home: Home, manifest: Manifest) -> list[bytes]:
    """Ignored files count too, since only git can tell which they are."""
    root = bytes(home.files)
    paths = (
        os.path.relpath(os.path.join(folder, name), root)
        for folder, folders, files in os.walk(root)
        for name in folders + files
    )
    return [path for path, _ in _differing(home, manifest, paths)]


def _differing(
    home: Home, manifest: Manifest, paths: Iterable[bytes]
) -> Iterator[tuple[bytes, bool]]:
    """Of these paths and the baseline's. Each comes with whether it is present."""
    is_reachable = cache(partial(is_real_folder, home.files))
    for path in sorted({*manifest.files, *paths}):
        parent, full = os.path.dirname(path), bytes(home.files) + b"/" + path
        found = _look_at(full) if not parent or is_reachable(parent) else None
        try:
            is_same = _matches(full, found, old_version(manifest, path))
        except OSError as error:
            if error.errno not in REPLACED:
                raise
            is_same = False  # Recording it shows what is there now.
        if not is_same:
            yield path, found is not None


def _look_at(path: bytes) -> os.stat_result | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode) else None


def _matches(path: bytes, found: os.stat_result | None, old: Version | None) -> bool:
    if not (found and old):
        return not (found or old)
    if stat.S_ISLNK(found.st_mode):
        return old == Version.of(LINK, os.readlink(path))
    # Times prove nothing: a job can set them, and an edit can keep a file's size.
    digest = hashlib.sha1(b"blob %d\0" % found.st_size, usedforsecurity=False)
    with open_file(path) as file:
        while piece := file.read(1 << 18):
            digest.update(piece)
    return old == Version(EXECUTABLE if found.st_mode & stat.S_IXUSR else FILE, digest.hexdigest())


def _record(git: Git, home: Home, paths: list[bytes]) -> dict[bytes, Version]:
    if not paths:
        return {}
    # Git dies of SIGBUS if a file shrinks under it, and would leave a core in the workspace.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    try:
        return _record_from(git, home.files, paths, "found")
    except GitFailed:  # Git gives up if any file vanishes or changes while it reads that.
        copies = git.folder / "copies"
        return _record_from(git, copies, copy_files(home.files, paths, copies), "copied")


def _record_from(git: Git, folder: Path, paths: list[bytes], index: str) -> dict[bytes, Version]:
    git = git.using(folder, GIT_WORK_TREE=folder, GIT_INDEX_FILE=git.folder / index)
    git.update_index("--remove", "--stdin", stdin=as_records(paths))
    versions = {}
    for entry in git.records("ls-files", "-z", "--stage"):
        details, _, path = entry.partition(b"\t")
        mode, blob, _ = details.split()
        versions[path] = Version(int(mode, 8), blob.decode())
    return versions
