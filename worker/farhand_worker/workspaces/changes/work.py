"""Finds the work in a workspace that has not been applied, in its files and in its repository."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from farhand_protocol.changes.export import SUBMODULE, Change, Work
from farhand_protocol.changes.git import Git, GitFailed, as_lines
from farhand_protocol.changes.trees import clean_commands, parse_changes
from farhand_worker.sandbox.places import jobs_folder
from farhand_worker.workspaces.baseline import Manifest
from farhand_worker.workspaces.changes.comparison import old_version
from farhand_worker.workspaces.changes.listing import open_repository
from farhand_worker.workspaces.changes.receipts import Applied
from farhand_worker.workspaces.home import Home


def find_work(
    home: Home, manifest: Manifest, changes: Mapping[bytes, Change], applied: Applied
) -> Work:
    delivered = {each.path: each.new for each in applied.delivered}
    # To take back a change that was applied is work too.
    now = {each.path: each.old for each in applied.delivered}
    now |= {path: each.new for path, each in changes.items()}
    work = Work(sorted(path for path, _ in now.items() - delivered.items()))
    if repository := open_repository(home.files):
        known = [*synced_commits(manifest), *applied.tips]
        head = [found] if (found := repository.find_commit("HEAD")) else []
        work.commits = len(_own_commits(repository, head, known))
        work.others = list(other_tips(repository, [*known, *head]))
        work.staged = _only_staged(repository, bool(head), manifest, changes)
        work.elsewhere += _changed_worktrees(repository, home, changes)
    elif os.path.lexists(home.files / ".git"):  # Git cannot read it, so it may hold anything.
        work.files.append(b".git")
    work.elsewhere += _nested_with_branches(home, [*manifest.files, *changes])
    return work


def _nested_with_branches(home: Home, files: Iterable[bytes]) -> Iterator[bytes]:
    """An apply brings a nested repository's files, but not its other branches or its stash."""
    folders = {os.path.dirname(path) for path in files}
    for folder in list(folders):
        while (folder := os.path.dirname(folder)) not in folders:
            folders.add(folder)
    for folder in sorted(folders - {b""}):
        path = home.files / os.fsdecode(folder)
        nested = os.path.isdir(path / ".git") and open_repository(path)
        try:
            if nested and other_tips(nested, [*filter(None, [nested.find_commit("HEAD")])]):
                yield folder
        except GitFailed:
            if open_repository(path):  # Otherwise a job has just deleted it.
                raise


def _changed_worktrees(repository: Git, home: Home, changes: Iterable[bytes]) -> Iterator[bytes]:
    """Linked ones that have uncommitted changes, and that `diff` does not see."""
    if not (records := sorted(home.files.glob(".git/worktrees/*/gitdir"))):
        return
    # Or git would run the workspace's filters to compare the files.
    unfiltered = [
        word
        for name in clean_commands(repository)
        for key in ("clean", "process", "required")
        for word in ("-c", f"filter.{name}.{key}=")
    ]
    for record in records:
        folder = Path(os.path.normpath(record.parent / os.fsdecode(record.read_bytes().strip())))
        if (folder := folder.parent).is_relative_to(jobs_folder()):  # As a sandboxed job saw it.
            folder = home.files / folder.relative_to(jobs_folder())
        name = os.fsencode(os.path.relpath(folder, home.files))
        is_seen = any(path.startswith(name + b"/") for path in changes)
        if folder.is_relative_to(home.root) and folder.is_dir() and not is_seen:
            git = repository.using(folder, GIT_DIR=record.parent, GIT_WORK_TREE=folder)
            git.options += tuple(unfiltered)
            if git("status", "--porcelain", "--untracked-files=normal", "--ignore-submodules"):
                yield name


def synced_commits(manifest: Manifest) -> list[str]:
    tags = manifest.repository.tags.values() if manifest.repository else ()
    found = {manifest.head, *manifest.tips.values(), *(target for _, target in tags)}
    return sorted(filter(None, found))


def other_tips(repository: Git, known: list[str]) -> dict[bytes, str]:
    """The branches, tags, stashes and detached worktrees that lead to further commits."""
    form = "--format=%(refname:short) %(objectname) %(*objectname)"
    lines = repository("for-each-ref", form, "refs/heads", "refs/tags").splitlines()
    tips = {words[0]: words[-1].decode() for words in map(bytes.split, lines)}
    if repository.find_commit("refs/stash"):
        stashes = repository.line("rev-list", "--walk-reflogs", "refs/stash", "--").split()
        tips |= {b"stash@{%d}" % number: commit for number, commit in enumerate(stashes)}
    for line in repository("worktree", "list", "--porcelain").split(b"\n"):
        if line.startswith(b"HEAD ") and (commit := line[5:].decode()) not in tips.values():
            tips[line[5:17]] = commit
    own = _own_commits(repository, tips.values(), known)
    return {name: commit for name, commit in tips.items() if commit in own}


def _own_commits(repository: Git, tips: Iterable[str], known: Iterable[str]) -> set[str]:
    """Those that a remote has were fetched or pushed, so they are not at risk."""
    wanted = as_lines([*tips, *(f"^{commit}" for commit in known)])
    options = "--ignore-missing", "--stdin", "--not", "--remotes"
    return set(repository.line("rev-list", *options, stdin=wanted).split())


def _only_staged(
    repository: Git, has_head: bool, manifest: Manifest, changes: Mapping[bytes, Change]
) -> list[bytes]:
    """It compares the bytes itself, since git would run the workspace's filters to do so."""
    tree = "HEAD" if has_head else repository.line("hash-object", "-t", "tree", "--stdin")
    fields = repository.records("diff-index", "--cached", "-z", "--diff-filter=AMT", tree, "--")
    return [
        path
        for path, staged in parse_changes(fields)
        if staged and staged.mode != SUBMODULE and path not in changes
        if staged != old_version(manifest, path) and not _is_on_disk(repository, path, staged.blob)
    ]


def _is_on_disk(repository: Git, path: bytes, blob: str) -> bool:
    file, data = repository.folder / os.fsdecode(path), repository("cat-file", "blob", blob)
    if file.is_symlink():
        return os.readlink(bytes(file)) == data
    return file.is_file() and file.read_bytes().splitlines() == data.splitlines()
