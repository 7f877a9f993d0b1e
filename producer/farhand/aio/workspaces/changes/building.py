"""Builds the commits of a branch. It has up to three parts, in this order:

1. a commit of the caller's own synced changes, in those files that the workspace went on to change;
2. the workspace's commits;
3. a commit of what the workspace has not committed.
"""

import os
from collections.abc import Mapping, Set
from typing import NamedTuple

from farhand.aio.workspaces.changes.filters import Filters
from farhand.aio.workspaces.changes.history import Entries, History
from farhand.aio.workspaces.changes.receiving import parents, refusal
from farhand_protocol.changes.export import EXECUTABLE, FILE, LINK, SUBMODULE, Export, Version


class Unwanted(NamedTuple):
    """The paths that the caller's `git add -A` would pass over."""

    ignored: Set[bytes]  # Unless a commit has them.
    hidden: Set[bytes]  # By `skip-worktree` or `assume-unchanged`, which often keep a local secret.


class Builder:
    """`prefix` is the synced folder in the repository."""

    def __init__(
        self,
        history: History,
        filters: Filters,
        workspace: str,
        export: Export,
        blobs: Mapping[str, bytes],
        prefix: bytes,
        unwanted: Unwanted,
    ) -> None:
        self._git, self._history, self._filters = history.git, history, filters
        self._workspace, self._export, self._blobs = workspace, export, blobs
        self._prefix, (self._ignored, self._hidden) = prefix, unwanted
        self._not_synced = [f"^{each}" for each in export.foundation]
        self._keeps_modes = self._git.run("config", "--bool", "core.fileMode").stdout != b"false\n"
        # What earlier applies of this workspace put on the branch, newest first.
        self._earlier: list[tuple[str, str, list[str], str]] = []
        self._plain_texts = filters.hidden_contents(prefix, blobs)
        self.left_out: set[bytes] = set()

    def build(self, existing: str | None) -> tuple[str | None, str | None]:
        """The commit on which the workspace's own work stands, and the last of that work."""
        if existing:
            form = "--format=%H%x00%T%x00%P%x00%(trailers:key=Farhand,valueonly,separator=%x2C)"
            listing = self._git.line("rev-list", "--topo-order", form, existing, *self._not_synced)
            for line in listing.split("\n"):
                match line.split("\0"):
                    case [commit, tree, above, mark] if mark:
                        self._earlier.append((commit, tree, above.split(), mark))
        export, start = self._export, self._export.head
        if (
            export.tip
            and start
            and start not in export.bases
            and (export.bases or export.is_checkout)
        ):
            start = next(iter(export.bases), None)  # It began elsewhere, or from nothing.
        base = self._commit_callers_changes(start) if start or not export.head else None
        tip = self._replay(start, base)
        return base, tip if export.is_other else self._commit_the_rest(tip)

    def _commit_callers_changes(self, start: str | None) -> str | None:
        synced = {each.path: each.old for each in self._export.changes}
        entries, _ = self._entries(self._export.head, synced)
        tree, above = self._history.tree(start, entries), [start] if start else []
        if not self._history.difference(start, tree):
            return start
        mark = self._mark("synced", tree)
        for commit, *details in self._earlier:
            if details == [tree, above, mark]:
                return commit
        message = (
            f"Your own changes, as synced to workspace {self._workspace}\n\n"
            f"The workspace did not make these. Its work builds on them.\n\nFarhand: {mark}\n"
        )
        return self._history.commit(tree, above, message)

    def _replay(self, start: str | None, base: str | None) -> str | None:
        """Puts the workspace's commits on `base`. Those that need no change keep their ids."""
        export, history = self._export, self._history
        if not (tip := export.tip):
            return base
        moved = {start: base} if start and base else {}
        # A repository that a job began shares no commit with the caller's, and is joined to it.
        under_roots = [base] if base and not export.bases else []
        # Only a checkout had the caller's ignore rules, so there the file was added by force.
        unwanted = set() if export.is_checkout else self._ignored | self._hidden
        order = "--reverse", "--topo-order", "--parents"
        for line in self._git.line("rev-list", *order, tip, *self._not_synced).splitlines():
            commit, *old = line.split()
            new = [moved.get(each, each) for each in old] or under_roots
            changes = history.difference(old[0] if old else None, commit)
            entries = {self._prefix + p: each for p, each in changes.items() if p not in unwanted}
            parent = new[0] if new else None
            entries |= self._filtered(parent, entries)
            if new != old or entries != changes:
                moved[commit] = history.copy_commit(commit, history.tree(parent, entries), new)
        return moved.get(tip, tip)

    def _filtered(self, parent: str | None, entries: Entries) -> Entries:
        """Those entries of a workspace's commit that have a filter, in their stored form."""
        files = {p: each for p, each in entries.items() if each and each.mode in (FILE, EXECUTABLE)}
        chosen = self._filters.choose(files, self._history.tree(parent, entries), parent)
        self._refuse_exposed({path: files[path] for path in files.keys() - chosen.keys()})
        known = self._history.difference(None, parent) if chosen else {}
        stored = {}
        for path, (name, git) in chosen.items():
            file, before = files[path], known.get(path)
            if before and before.blob == file.blob:
                continue
            if content := self._export.large.get(file.blob):
                data = self._blobs[content]
            else:
                data = self._git("cat-file", "blob", file.blob)
            stored[path] = Version(file.mode, self._filters.clean(path, data, name, git, before))
        return stored

    def _refuse_exposed(self, unfiltered: Entries) -> None:
        if moved := [p for p, it in unfiltered.items() if it and it.blob in self._plain_texts]:
            raise refusal(
                "a filtered file's plain text would be committed with no filter, as",
                sorted(moved),
                "apply without --branch, check that move, and commit it yourself",
            )

    def _commit_the_rest(self, tip: str | None) -> str | None:
        files = {each.path: each.new for each in self._export.changes}
        entries, ignored = self._entries(tip, files)
        self.left_out = ignored & {c.path for c in self._export.changes if c.old != c.new}
        tree, above = self._history.tree(tip, entries), [tip] if tip else []
        # An earlier commit of this kind may not be discarded, so the new one follows it. Its mark
        # holds its tree, which tells whether somebody has amended it.
        for commit, its_tree, _, mark in self._earlier:
            if mark == self._mark("uncommitted", its_tree):
                above = [each for each in above if not self._git.is_ancestor(each, commit)]
                if its_tree == tree and not above:
                    return commit
                above.insert(0, commit)
                break
        else:
            if not entries:
                return tip
        subject = "Uncommitted changes in" if entries else "Catch up with"
        mark = self._mark("uncommitted", tree)
        message = f"{subject} workspace {self._workspace}\n\nFarhand: {mark}\n"
        return self._history.commit(tree, above, message)

    def _mark(self, kind: str, tree: str) -> str:
        return f"{kind} {self._export.id} {tree:.12}"

    def _entries(self, commit: str | None, wanted: Entries) -> tuple[Entries, set[bytes]]:
        """What `git add` of these files would change in the commit, and those that it ignores."""
        known = self._history.difference(None, commit)
        ignored = {p for p in wanted.keys() & self._ignored if self._prefix + p not in known}
        ignored |= wanted.keys() & self._hidden
        files = {self._prefix + path: each for path, each in wanted.items() if path not in ignored}
        submodules = {path for path, each in known.items() if each and each.mode == SUBMODULE}
        if inside := [path for path in files if not submodules.isdisjoint(parents(path))]:
            raise refusal(
                "a branch cannot hold changes inside a submodule", inside, "apply without --branch"
            )
        # A submodule is a folder, so it is never among the files, and is not deleted for that.
        files = {path: each for path, each in files.items() if each or path not in submodules}
        known = {path: each for path, each in known.items() if path not in submodules}
        rules = {
            path: each and self._store(path, each, known.get(path))
            for path, each in files.items()
            if os.path.basename(path) == b".gitattributes"
        }
        regular = [path for path, each in files.items() if each and each.mode != LINK]
        regular = [path for path in regular if files[path] != known.get(path)]
        chosen = self._filters.choose(regular, self._history.tree(commit, rules), commit)
        self._refuse_exposed({path: files[path] for path in regular if path not in chosen})
        entries: dict[bytes, Version | None] = {}
        for path, file in files.items():
            before = known.get(path)
            if file and path in chosen:
                blob = self._filters.clean(path, self._blobs[file.blob], *chosen[path], before)
                file = Version(self._mode(file, before), blob)
            elif file and file != before:
                file = self._store(path, file, before)
            if file != before:
                entries[path] = file
        return entries, ignored

    def _store(self, path: bytes, file: Version, before: Version | None) -> Version:
        """A file without a filter, by the caller's own settings for line ends."""
        data, is_raw = self._blobs[file.blob], file.mode == LINK
        if before and before.mode != LINK and b"\r\n" in data and not is_raw:
            # Git leaves the line ends of a file that was committed with CRLF.
            is_raw = b"\r\n" in self._git("cat-file", "blob", before.blob)
        how = b"--no-filters" if is_raw else b"--path=" + path
        blob = self._git.line("hash-object", "-w", "--stdin", how, stdin=data)
        return Version(self._mode(file, before), blob)

    def _mode(self, file: Version, before: Version | None) -> int:
        if self._keeps_modes or file.mode == LINK:
            return file.mode
        return before.mode if before and before.mode != LINK else FILE
