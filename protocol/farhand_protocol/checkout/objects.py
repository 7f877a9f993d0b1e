"""Adds the caller's commits and tags to a checkout. It moves no ref."""

import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from farhand_protocol.changes.git import Git, as_lines
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.model.syncing import Commits, History, Repository


def in_dot_git(git: Git, name: str = "") -> bytes:
    return bytes(git.folder / ".git" / name)


def ask_for_history(git: Git, wanted: Repository, depth: int, last_synced: str | None) -> History:
    if not os.path.isdir(in_dot_git(git)):
        return History(depth, tags=list(wanted.tags))
    tips = set(git.refs("refs/heads", "refs/remotes").values())
    tips |= git.existing(filter(None, [last_synced, git.find_commit("HEAD")]))
    present = git.existing(tag for tag, _ in wanted.tags.values())
    tags = [name for name, (tag, _) in wanted.tags.items() if tag not in present]
    return History(depth, sorted(tips), _read_shallow(git), _lacking(git, tips), tags)


def add_history(
    git: Git, commits: Commits, pack: bytes, loose: Mapping[str, bytes], changes: Transaction
) -> None:
    """`pack` is a draft of the transaction."""
    with open(pack, "rb") as file:
        has_objects = any(file.read(12)[8:])  # The header's count.
    if has_objects:
        os.rename(pack, pack := pack + b".pack")
        if loose and not commits.is_partial:
            pack = _take_loose(git, pack, loose, changes)
        name = git.line("index-pack", "-o", index := changes.draft() + b".idx", pack)
        changes.make_folder(in_dot_git(git, "objects/pack"))
        stem = in_dot_git(git, f"objects/pack/pack-{name}")
        if commits.is_partial:  # As in a partial clone, what this pack refers to may be absent.
            changes.write(stem + b".promisor", b"")
        changes.put(pack, stem + b".pack")
        changes.put(index, stem + b".idx")
    _mark_shallow(git, commits.shallow, changes)


def _take_loose(git: Git, pack: bytes, loose: Mapping[str, bytes], changes: Transaction) -> bytes:
    """Returns a pack without those. A checkpoint can tell that a loose object repeats a file."""
    os.makedirs(folder := (scratch := changes.draft()) + b"/pack")
    os.rename(pack, pack := folder + b"/all.pack")
    git("index-pack", pack)
    alone = git.using(GIT_OBJECT_DIRECTORY=os.fsdecode(scratch))
    packed = alone("cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)")
    names = packed.decode().split()
    for blob in (taken := loose.keys() & names):
        changes.make_folder(in_dot_git(git, f"objects/{blob[:2]}"))
        shutil.copyfile(loose[blob], draft := changes.draft())
        os.chmod(draft, 0o444)
        changes.put(draft, in_dot_git(git, f"objects/{blob[:2]}/{blob[2:]}"))
    with open(rest := changes.draft() + b".pack", "xb") as file:
        others = as_lines(name for name in names if name not in taken)
        alone("pack-objects", "--stdout", "--quiet", "--window=1", stdin=others, stdout=file)
    return rest


def _lacking(git: Git, tips: Iterable[str]) -> list[str]:
    if not any(git.folder.glob(".git/objects/pack/*.promisor")):
        return []
    lines = git.rev_list("--objects", "--no-object-names", of=tips, missing="print")
    return [line[1:].decode() for line in lines if line[:1] == b"?"]


def _mark_shallow(git: Git, cut_at: Iterable[str], changes: Transaction) -> None:
    """Only where a parent is really missing, so that a sync never shortens the history."""
    before = _read_shallow(git)
    parents = dict(_parents(git, git.existing({*before, *cut_at})))
    present = git.existing({parent for each in parents.values() for parent in each})
    shallow = sorted(commit for commit, each in parents.items() if not present.issuperset(each))
    if shallow and shallow != before:
        changes.write(in_dot_git(git, "shallow"), as_lines(shallow))
    elif before and not shallow:
        changes.remove(in_dot_git(git, "shallow"))


def _read_shallow(git: Git) -> list[str]:
    with suppress(FileNotFoundError), open(in_dot_git(git, "shallow"), errors="replace") as file:
        return sorted(file.read().split())
    return []


def _parents(git: Git, commits: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """From the commits' own text, since git hides the parents of a shallow one."""
    answers = io.BytesIO(git("cat-file", "--batch", stdin=as_lines(commits)))
    while title := answers.readline().split():
        header = answers.read(int(title[2]) + 1).partition(b"\n\n")[0].split(b"\n")
        yield title[0].decode(), [each[7:].decode() for each in header if each[:7] == b"parent "]
