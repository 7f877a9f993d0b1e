"""Adds the caller's commits and tags to a workspace's repository. It moves no ref."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from farhand_protocol.changes.git import Git
from farhand_protocol.model.syncing import History, Repository
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.syncing.transaction import Transaction


def dot_git(git: Git) -> bytes:
    return bytes(git.folder / ".git")


def ask_for_commits(git: Git, depth: int, last_synced: str | None) -> History:
    if not os.path.isdir(dot_git(git)):
        return History(depth, [], [])
    tips = {oid for name, oid in git.refs().items() if name.startswith(b"refs/heads/")}
    tips |= git.existing(filter(None, [last_synced, git.find_commit("HEAD")]))
    return History(depth, sorted(tips), _read_shallow(git))


def receive_pack(git: Git, channel: Channel, changes: Transaction) -> None:
    with open(pack := changes.draft() + b".pack", "xb") as file:
        channel.receive_file(file)
    if _is_empty(pack):
        return
    name = git("index-pack", "-o", index := changes.draft() + b".idx", pack).strip()
    changes.make_folder(folder := dot_git(git) + b"/objects/pack")
    changes.put(pack, b"%s/pack-%s.pack" % (folder, name))
    changes.put(index, b"%s/pack-%s.idx" % (folder, name))


def mark_shallow(git: Git, cut_at: Iterable[str], changes: Transaction) -> None:
    """Only where a parent is really missing, so that a sync never shortens the history."""
    before = _read_shallow(git)
    parents = dict(_parents(git, git.existing({*before, *cut_at})))
    present = git.existing({parent for each in parents.values() for parent in each})
    shallow = sorted(commit for commit, each in parents.items() if not present.issuperset(each))
    if shallow and shallow != before:
        changes.write(dot_git(git) + b"/shallow", "".join(f"{each}\n" for each in shallow).encode())
    elif before and not shallow:
        changes.remove(dot_git(git) + b"/shallow")


def receive_tags(
    git: Git, repository: Repository, channel: Channel, changes: Transaction
) -> dict[bytes, str]:
    """Those of the caller's that lead into the history that is here."""
    present = git.existing({oid for ids in repository.tags.values() for oid in ids})
    tags = {name: tag for name, (tag, target) in repository.tags.items() if target in present}
    channel.send(lacking := [name for name, tag in tags.items() if tag not in present])
    if lacking:
        receive_pack(git, channel, changes)
    return tags


def _is_empty(pack: bytes) -> bool:
    with open(pack, "rb") as file:
        return not any(file.read(12)[8:])  # The header's count of objects.


def _read_shallow(git: Git) -> list[str]:
    with suppress(FileNotFoundError), open(dot_git(git) + b"/shallow", errors="replace") as file:
        return sorted(file.read().split())
    return []


def _parents(git: Git, commits: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """From the commits' own text, since git hides the parents of a shallow one."""
    asked = "".join(f"{commit}\n" for commit in commits).encode()
    answers = io.BytesIO(git("cat-file", "--batch", stdin=asked))
    while title := answers.readline().split():
        header = answers.read(int(title[2]) + 1).partition(b"\n\n")[0].split(b"\n")
        yield title[0].decode(), [each[7:].decode() for each in header if each[:7] == b"parent "]
