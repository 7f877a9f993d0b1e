"""Makes a repository match the caller's. It touches no file outside `.git`."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.changes.git import Git, GitMissing, as_records, repository_git
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.checkout import filters, objects, settings
from farhand_protocol.checkout.objects import in_dot_git
from farhand_protocol.checkout.refs import Value, move, read_refs
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.syncing import Commits, History, Repository

_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
_KEPT, _STAGED = b"refs/heads/farhand/kept-", b"refs/heads/farhand/staged-"
_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Farhand"), ("EMAIL", "farhand@localhost"))
}


class Earlier(NamedTuple):
    """What the last sync left. A workspace's manifest explains the fields."""

    repository: Repository | None = None
    head: str | None = None
    tips: Mapping[bytes, str] = {}
    skipped: Sequence[bytes] = ()
    files: Set[bytes] = frozenset()


_NOTHING = Earlier()


class Checkout:
    """Call `ask`, `prepare`, `write_index` and `move_refs`, in that order."""

    def __init__(self, root: bytes, side: str, new: Repository, base: Earlier = _NOTHING) -> None:
        self._git = repository_git(Path(os.fsdecode(root)), side)
        self._base, self._new = base, new
        self._is_new = not os.path.lexists(in_dot_git(self._git))
        self._old = None if self._is_new else base.repository
        self._commits = Commits()
        self._staged: str | None = None
        self.differs = self._old != new
        # Until the caller's HEAD moves, the workspace's is its own affair.
        self.moves = not self._old or (self._old.branch, self._old.head) != (new.branch, new.head)
        self.notices: list[str] = []
        self.skipped, self.tips = list(base.skipped), dict(base.tips)

    def check(self) -> None:
        folder = in_dot_git(self._git)
        if not self._is_new and (os.path.islink(folder) or not os.path.isdir(folder)):
            raise FarhandError("its .git is not a folder; --git-depth 0 syncs the files alone")
        if self.moves:
            self._check_index_is_free()
        for marker, work in _UNFINISHED.items():
            if self.moves and os.path.lexists(in_dot_git(self._git, marker)):
                raise FarhandError(
                    f"nothing was synced, since a {work} is under way there; "
                    f"finish it, or run `git {work} --abort`"
                )

    def ask(self, depth: int) -> History | None:
        if self._new.head is None:
            return None
        return objects.ask_for_history(self._git, self._new, depth, self._base.head)

    def prepare(
        self,
        changes: Transaction,
        commits: Commits,
        pack: bytes | None,
        find: Callable[[bytes], bytes],
        arrived: Set[bytes] = frozenset(),
        loose: Mapping[str, bytes] = {},
    ) -> None:
        """Call it before any file changes. `find` gives the path of a synced file's content.

        `loose` has the paths of loose objects, by blob, to take in place of the pack's.
        """
        git, self._commits = self._git, commits
        if self._is_new:
            self._create(changes)
        elif self.moves:
            self._staged = self._commit_staged(changes)
        if pack:
            objects.add_history(git, commits, pack, loose, changes)
        settings.configure(git, self._old, self._new, commits.is_partial, changes)
        for_filters = b""
        if self._new.filtered:
            refs = read_refs(git)
            pairs = filters.record_pairs(git, commits, refs, arrived, find, changes)
            move(git, refs, pairs, changes)
            for_filters = filters.attributes(commits, self._new.filtered, refs | pairs)
        settings.write_rules(git, self._new, for_filters, changes)

    def write_index(self, changes: Transaction, *, refresh: bool = False) -> None:
        """With `refresh` it learns the files' times, without which plumbing sees changes."""
        left_out, index = set(self._commits.left_out), in_dot_git(self._git, "index")
        git = self._git.using(GIT_INDEX_FILE=os.fsdecode(draft := changes.draft()))
        if self.moves:
            git("read-tree", self._new.head or "--empty")
        elif os.path.exists(index):
            shutil.copy2(index, draft)  # Git compares the index's time with those of the files.
        before = set() if self.moves else set(self.skipped)
        after = self._to_skip(git, left_out) if left_out or self._new.unwatched else set()
        self.skipped = sorted(after)
        if not self.moves and before == after:
            return
        self._check_index_is_free()
        if tracked := before - after and set(git.records("ls-files", "-z")):
            back = as_records((before - after) & tracked)
            git("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=back)
        if after:
            git("update-index", "--skip-worktree", "-z", "--stdin", stdin=as_records(after))
        if refresh:
            git.run("update-index", "-q", "--refresh")
        if os.path.exists(draft):
            changes.put(draft, index)

    def move_refs(self, changes: Transaction) -> None:
        """It comes last, since a job may build on a commit as soon as a ref leads to it."""
        git, new, refs = self._git, self._new, read_refs(self._git)
        branches = self._follow_others(refs)
        if self.moves and new.head:
            branches[new.branch or b"HEAD"] = new.head
        updates = self._tag_updates(refs) | (self._keep_own_work(refs) if self.moves else {})
        updates |= {name: tip.encode() for name, tip in branches.items()}
        if self.moves and new.branch:
            updates |= {b"HEAD": new.branch} | ({} if new.head else {new.branch: None})
        updates |= {name: target for name, target in new.aliases.items() if target in branches}
        # `main` and `main/x` cannot both exist, so a branch that only a sync made gives way.
        in_the_way: dict[bytes, Value] = {
            name: None
            for name, tip in self._base.tips.items()
            if refs.get(name) == tip.encode() and any(_collide(name, each) for each in updates)
        }
        move(git, refs, in_the_way, changes)
        move(git, refs, updates, changes)
        self.tips |= branches

    def _check_index_is_free(self) -> None:
        if os.path.lexists(in_dot_git(self._git, "index.lock")):
            raise FarhandError(
                "nothing was synced, since git is at work there: see .git/index.lock"
            )

    def _create(self, changes: Transaction) -> None:
        os.mkdir(draft := changes.draft())
        fresh = repository_git(Path(os.fsdecode(draft)), self._git.side)
        try:
            fresh("init", "--quiet", "--template=", f"--object-format={self._new.object_format}")
        except GitMissing:
            raise FarhandError(
                "its worker has no git on PATH, which a repository needs; "
                "--git-depth 0 syncs the files alone"
            ) from None
        os.makedirs(in_dot_git(fresh, "hooks"), exist_ok=True)  # Tools expect it.
        changes.put(in_dot_git(fresh), in_dot_git(self._git))

    def _to_skip(self, git: Git, left_out: Set[bytes]) -> set[bytes]:
        """Git must not count these as deleted or changed, or `git commit -a` would commit that."""
        entries = (each.partition(b"\t") for each in git.records("ls-files", "-z", "--stage"))
        blobs = {name: details.split()[1].decode() for details, _, name in entries}
        # A copy that an earlier sync brought is still git's business, if git has its content.
        copies = blobs.keys() & left_out & self._base.files
        present = git.existing(blobs[name] for name in copies)
        absent = left_out - {name for name in copies if blobs[name] in present}
        return blobs.keys() & {*absent, *self._new.unwatched}

    def _commit_staged(self, changes: Transaction) -> str | None:
        """Save the index if it holds a version of a file that is neither committed nor on disk."""
        options = ("--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules")
        states = (each[:2] for each in self._git.records("status", *options, fine=(0, 128)))
        if not any(state[:1] in b"AMT" and state[1:] != b" " for state in states):
            return None
        shutil.copyfile(in_dot_git(self._git, "index"), draft := changes.draft())
        git = self._git.using(None, GIT_INDEX_FILE=os.fsdecode(draft), **_IDENTITY)
        parent = ["-p", head] if (head := git.find_commit("HEAD")) else []
        tree = git.line("write-tree")
        return git.line("commit-tree", "--no-gpg-sign", *parent, "-m", "Staged before a sync", tree)

    def _tag_updates(self, refs: Mapping[bytes, bytes]) -> dict[bytes, Value]:
        """Those that lead into the history that is here. A tag that a job made or moved stays."""
        present = self._git.existing({oid for ids in self._new.tags.values() for oid in ids})
        new = {name: ids[0].encode() for name, ids in self._new.tags.items() if present >= {*ids}}
        old = {name: ids[0].encode() for name, ids in self._old.tags.items()} if self._old else {}
        updates = {}
        for name in old.keys() | new.keys():
            if refs.get(name) in (None, old.get(name)):
                updates[name] = new.get(name)
            elif name in new and new[name] not in (refs[name], old.get(name)):
                self.notices.append(f"it keeps its own tag {_short(name)}")
        return updates

    def _follow_others(self, refs: Mapping[bytes, bytes]) -> dict[bytes, str]:
        """Those of the caller's other branches that can be moved without harm."""
        present, following = self._git.existing(self._new.others.values()), {}
        for name, tip in self._new.others.items():
            if tip not in present or any(
                _collide(name, each) and self._base.tips.get(each) != at.decode(errors="replace")
                for each, at in refs.items()
            ):
                continue
            at = refs.get(name, tip.encode()).decode(errors="replace")
            is_in_use = refs[b"HEAD"] == name and not self.moves
            if at == tip or not (is_in_use or self._is_own(at)):
                following[name] = tip
            elif tip != self._base.tips.get(name):
                self.notices.append(f"it keeps its own branch {_short(name)}")
        return following

    def _keep_own_work(self, refs: Mapping[bytes, bytes]) -> dict[bytes, Value]:
        """Return new branches for the commits that moving HEAD would leave without one."""
        git, branch = self._git, self._new.branch
        was_on, was_at = git.current_branch(), git.find_commit("HEAD")
        updates: dict[bytes, Value] = {}
        if was_on and was_on != branch and self._is_own(was_at):
            self.notices.append(f"its own commits stay on the branch {_short(was_on)}")
        for tip in {refs.get(branch or b"", b"").decode(), None if was_on else was_at}:
            if tip and self._is_own(tip):
                updates[kept := _KEPT + tip[:12].encode()] = tip.encode()
                self.notices.append(
                    f"its own commits are now on the branch {_short(kept)}; "
                    "what they changed is still in its files"
                )
        if self._staged:
            updates[kept := _STAGED + self._staged[:12].encode()] = self._staged.encode()
            self.notices.append(f"what was staged there is now on the branch {_short(kept)}")
        return updates

    def _is_own(self, commit: str | None) -> bool:
        """Whether it never came from the caller."""
        synced = [self._new.head, self._base.head, *self._new.others.values()]
        span = [f"^{each}" for each in (*synced, *self._base.tips.values()) if each]
        return bool(commit and self._git.rev_list("--max-count=1", of=[commit, *span]))


def _collide(one: bytes, other: bytes) -> bool:
    return one.startswith(other + b"/") or other.startswith(one + b"/")


def _short(ref: bytes) -> str:
    return ref.split(b"/", 2)[-1].decode(errors="replace")
