"""Makes a workspace's repository match the caller's. It touches no file outside `.git`."""

import os
import shutil
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path

import msgspec

from farhand_protocol.changes.git import ON_WORKER, Git, GitMissing, repository_git
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.syncing import Commits, History, Repository
from farhand_worker.workspaces.baseline import Manifest
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.syncing import history
from farhand_worker.workspaces.syncing.transaction import Transaction

_UNFINISHED = {
    b"MERGE_HEAD": "merge",
    b"rebase-merge": "rebase",
    b"rebase-apply": "rebase",
    b"CHERRY_PICK_HEAD": "cherry-pick",
    b"REVERT_HEAD": "revert",
}
_HEADS = b"refs/heads/"
_KEPT = _HEADS + b"farhand/kept-"


class Checkout:
    def __init__(self, root: bytes, base: Manifest, repository: Repository, depth: int) -> None:
        self._git = _git_at(root)
        self._base = base
        self._new = repository
        self._depth = depth
        self._is_new = not os.path.lexists(history.dot_git(self._git))
        self._old = None if self._is_new else base.repository
        # Until the caller's HEAD moves, the workspace's is its own affair.
        self._moves = _position(self._old) != _position(repository)
        self.is_stale = self._old != repository or depth != base.git_depth
        self._tags: dict[bytes, str] = {}
        self.notices: list[str] = []
        self.skipped = base.skipped

    def check(self) -> None:
        folder = history.dot_git(self._git)
        if not self._is_new and (os.path.islink(folder) or not os.path.isdir(folder)):
            raise FarhandError("its .git is not a folder; --git-depth 0 syncs the files alone")
        if self._moves and os.path.lexists(folder + b"/index.lock"):
            raise FarhandError(
                "nothing was synced, since git is at work there: see .git/index.lock"
            )
        for marker, work in _UNFINISHED.items():
            if self._moves and os.path.lexists(folder + b"/" + marker):
                raise FarhandError(
                    f"nothing was synced, since a {work} is under way there; "
                    f"finish it, or run `git {work} --abort`"
                )

    def ask(self) -> History | None:
        if self._new.head is None:
            return None
        return history.ask_for_commits(self._git, self._depth, self._base.head)

    def prepare(self, channel: Channel, changes: Transaction) -> None:
        git, commits = self._git, Commits()
        if self._is_new:
            self._create(changes)
        if self._new.head:
            commits = msgspec.convert(channel.receive(), Commits)
            history.receive_pack(git, channel, changes)
            history.mark_shallow(git, commits.shallow, changes)
            self._tags = history.receive_tags(git, self._new, channel, changes)
        self._configure(changes)
        if self._moves:
            self._fill_index(commits.left_out, changes)

    def move_refs(self, changes: Transaction) -> None:
        """It comes last, since a job may build on a commit as soon as a ref leads to it."""
        refs = self._git.refs()
        updates = self._tag_updates(self._tags, refs)
        if self._moves:
            updates |= self._move_head(refs, changes)
        self._update_refs(updates, refs, changes)

    def refresh(self) -> None:
        """Git's plumbing takes a file for changed until the index knows its times."""
        if self._moves:
            with suppress(FarhandError):
                self._git("update-index", "-q", "--refresh")

    def _create(self, changes: Transaction) -> None:
        os.mkdir(draft := changes.draft())
        fresh = _git_at(draft)
        try:
            fresh("init", "--quiet", "--template=", f"--object-format={self._new.object_format}")
        except GitMissing:
            raise FarhandError(
                "its worker has no git on PATH, which a repository needs; "
                "--git-depth 0 syncs the files alone"
            ) from None
        for folder in (b"/hooks", b"/info"):  # Tools expect them.
            os.makedirs(history.dot_git(fresh) + folder, exist_ok=True)
        changes.put(history.dot_git(fresh), history.dot_git(self._git))

    def _configure(self, changes: Transaction) -> None:
        old, new = self._old.settings if self._old else {}, self._new.settings
        if old == new:
            return
        shutil.copyfile(config := history.dot_git(self._git) + b"/config", draft := changes.draft())
        for name in old.keys() - new.keys():
            self._git("config", "--file", draft, "--unset-all", name, fine=(0, 5))
        for name, value in new.items() - old.items():
            self._git("config", "--file", draft, "--replace-all", "--", name, value)
        changes.put(draft, config)

    def _tag_updates(
        self, tags: Mapping[bytes, str], refs: Mapping[bytes, str]
    ) -> dict[bytes, str | None]:
        """A tag that the workspace made or moved stays."""
        old = {name: ids[0] for name, ids in self._old.tags.items()} if self._old else {}
        updates = {}
        for name in old.keys() | tags.keys():
            if refs.get(name) in (None, old.get(name)):
                updates[name] = tags.get(name)
            elif name in tags and tags[name] not in (refs[name], old.get(name)):
                self.notices.append(f"it keeps its own tag {_short(name)}")
        return updates

    def _fill_index(self, left_out: list[bytes], changes: Transaction) -> None:
        git = self._git.using(GIT_INDEX_FILE=os.fsdecode(draft := changes.draft()))
        git("read-tree", self._new.head or "--empty")
        tracked = set(git("ls-files", "-z").split(b"\0")) if left_out else set()
        # Or they would count as deleted, and `git commit -a` would delete them.
        self.skipped = sorted((tracked - self._base.files.keys()).intersection(left_out))
        if names := b"".join(name + b"\0" for name in self.skipped):
            git("update-index", "--skip-worktree", "-z", "--stdin", stdin=names)
        changes.put(draft, history.dot_git(git) + b"/index")

    def _move_head(
        self, refs: Mapping[bytes, str], changes: Transaction
    ) -> dict[bytes, str | None]:
        """Return the changes to branches that go with it."""
        git, branch, head = self._git, self._new.branch, self._new.head
        was_on, was_at = git.current_branch(), git.find_commit("HEAD")
        updates: dict[bytes, str | None] = {branch: head} if branch else {}
        if was_on and was_on != branch and self._is_own(was_at):
            self.notices.append(f"its own commits stay on the branch {_short(was_on)}")
        for tip in {refs.get(branch or b""), None if was_on else was_at}:
            if tip and self._is_own(tip):
                updates[kept := _KEPT + tip[:12].encode()] = tip
                self.notices.append(
                    f"its own commits are now on the branch {_short(kept)}; "
                    "what they changed is still in its files"
                )
        if (branch or head) != (was_on or was_at):
            changes.on_failure(lambda: self._point_head(was_on, was_at))
            self._point_head(branch, head)
        # `main` and `main/x` cannot both exist, so a branch that only a sync made gives way.
        for name, tip in self._base.tips.items():
            if branch and _collide(name, branch) and refs.get(name) == tip:
                self._update_refs({name: None}, refs, changes)
        return updates

    def _point_head(self, branch: bytes | None, commit: str | None) -> None:
        if branch:
            self._git("symbolic-ref", "HEAD", branch)
        elif commit:
            self._git("update-ref", "--no-deref", "HEAD", commit)

    def _is_own(self, commit: str | None) -> bool:
        """Whether it never came from the caller."""
        synced = filter(None, [self._new.head, self._base.head, *self._base.tips.values()])
        given = "".join([f"{commit}\n", *(f"^{each}\n" for each in synced)]).encode()
        arguments = ("rev-list", "--max-count=1", "--ignore-missing", "--stdin")
        return commit is not None and bool(self._git(*arguments, stdin=given))

    def _update_refs(
        self, updates: Mapping[bytes, str | None], refs: Mapping[bytes, str], changes: Transaction
    ) -> None:
        """Git checks each old value, so a commit that a job has just made is not overwritten."""
        moves = [(name, refs.get(name), new) for name, new in updates.items()]
        if moves := [(name, old, new) for name, old, new in moves if old != new]:
            self._write_refs(moves)
            changes.on_failure(lambda: self._write_refs([(n, new, old) for n, old, new in moves]))

    def _write_refs(self, moves: list[tuple[bytes, str | None, str | None]]) -> None:
        none = "0" * (40 if self._new.object_format == "sha1" else 64)
        lines = (
            b"update %s\0" % name + f"{new or none}\0{old or none}\0".encode()
            for name, old, new in moves
        )
        self._git("update-ref", "-m", "farhand sync", "-z", "--stdin", stdin=b"".join(lines))


def stop_skipping(root: bytes, names: Set[bytes]) -> None:
    """Git must notice changes to a file that was left out at first and has now arrived."""
    with suppress(FarhandError):
        git = _git_at(root)
        tracked = names & set(git("ls-files", "-z").split(b"\0"))
        given = b"".join(name + b"\0" for name in tracked)
        git("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=given)


def _git_at(root: bytes) -> Git:
    return repository_git(Path(os.fsdecode(root)), ON_WORKER)


def _position(repository: Repository | None) -> tuple[bytes | None, str | None] | None:
    return (repository.branch, repository.head) if repository else None


def _collide(one: bytes, other: bytes) -> bool:
    return one.startswith(other + b"/") or other.startswith(one + b"/")


def _short(ref: bytes) -> str:
    return ref.split(b"/", 2)[-1].decode(errors="replace")
