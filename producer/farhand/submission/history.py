"""Packs the history that a checkout lacks.

It names each object itself, since a fetch can neither leave out the content of excluded files nor
be served by a partial clone.
"""

import os
import re
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from typing import IO

from farhand.submission.commits import Graph, ancestors, back_to_merge_base
from farhand.submission.filtered import read_filtered
from farhand.submission.repository import left_out, name_some
from farhand_protocol.archive.patterns import excluded_among
from farhand_protocol.changes.git import GitFailed, as_lines, callers_git
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.syncing import ALL_COMMITS, Commits, History, Repository
from farhand_protocol.model.units import format_size

_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Commits between HEAD and another branch. Further away, that is most likely a forgotten copy.
_FURTHEST = 2000


class Packer:
    """`offered` are the files that are synced, and `exclude` the patterns that left others out."""

    def __init__(
        self, folder: str, repository: Repository, offered: Set[bytes], exclude: Sequence[str]
    ) -> None:
        self._git = callers_git(folder)
        self._repository, self._head = repository, str(repository.head)
        self._offered, self._patterns = offered, exclude
        self._excluded, self._sparse = left_out(self._git, offered)
        self._in_head = self._git.files_of(self._head) if exclude else {}
        self._excluded |= excluded_among(self._in_head, exclude)
        self.notices: list[str] = []

    def pack(self, asked: History, file: IO[bytes], room: int) -> Commits:
        """`room` is how many bytes the sync may still send."""
        if not all(map(_OBJECT_ID.fullmatch, asked.tips + asked.shallow + asked.lacking)):
            raise InvalidInput("the workspace's list of its commits is damaged")
        stored, smudged = read_filtered(self._git, self._repository, self._offered)
        room -= sum(map(len, smudged.values()))
        own = ancestors(self._git, [self._head], asked.depth)
        wanted = own | self._other_branches(asked.depth)
        is_partial = self._write(wanted, asked, file)
        if file.tell() > room and wanted.keys() != own.keys():
            self.notices.append("the other branches stay behind: they pass FARHAND_MAX_SYNC")
            is_partial = self._write(wanted := own, asked, file)
        if (size := file.tell()) > room:
            raise InvalidInput(
                f"with {format_size(size)} of git history it takes more than FARHAND_MAX_SYNC "
                "allows; lower --git-depth, or give 0 for the files alone"
            )
        file.seek(0)
        # The caller's own history may be cut off too, and git then shows no parents.
        cut = [
            commit
            for commit, parents in wanted.items()
            if not (parents and all(each in wanted for each in parents))
        ]
        return Commits(cut, sorted(self._excluded | self._sparse), is_partial, stored, smudged)

    def _other_branches(self, depth: int) -> Graph:
        found: Graph = {}
        for name, tip in self._repository.others.items():
            span = back_to_merge_base(self._git, self._head, tip, min(max(depth, _FURTHEST), 10**9))
            if span is None:
                self.notices.append(
                    f"{name_some([name])} stays behind, as it is more than {_FURTHEST} commits "
                    "away; --git-depth all brings it"
                )
            found |= span or {}
        return found

    def _write(self, wanted: Graph, asked: History, file: IO[bytes]) -> bool:
        """Return whether the content of some files is left out."""
        git = self._git
        there = ancestors(git, asked.tips, ALL_COMMITS, set(asked.shallow))
        new = {commit: parents for commit, parents in wanted.items() if commit not in there}
        edge = {each for parents in new.values() for each in parents if each in there}
        edge |= there.keys() & asked.tips if new else set()
        # Those whose files may be sent. What was left out last time may be wanted by now.
        commits = wanted if asked.lacking else new
        files = self._files_in(commits) if self._patterns or self._sparse else set()
        withheld = self._withheld(files)
        objects, missing = self._fetch_and_list(commits, files, withheld)
        if asked.lacking:
            needed = self._list(new)[0].keys() - self._list(edge)[0].keys() | set(asked.lacking)
        else:
            needed = objects.keys() - self._list(edge)[0].keys()
        lines = [line for oid, line in objects.items() if oid in needed and oid not in withheld]
        lines += self._tag_objects(asked.tags, wanted.keys() | there.keys())
        file.seek(0)
        file.truncate()
        options = ("--quiet", "--stdout", "--delta-base-offset")
        git("pack-objects", *options, stdin=b"".join(each + b"\n" for each in lines), stdout=file)
        file.seek(0, os.SEEK_END)
        return bool(withheld or missing)

    def _withheld(self, files: Set[tuple[bytes, str]]) -> set[str]:
        """The blobs of excluded files, unless a file that is synced has the same content."""
        excluded = self._excluded | excluded_among({path for path, _ in files}, self._patterns)
        shared = {blob for path, blob in self._in_head.items() if path not in excluded}
        return {blob for path, blob in files if path in excluded} - shared

    def _fetch_and_list(
        self, commits: Graph, files: Set[tuple[bytes, str]], withheld: Set[str]
    ) -> tuple[dict[str, bytes], set[str]]:
        """A partial clone fetches what it lacks, as it would for `git log -p`, if it can."""
        inside = {blob for path, blob in files if path not in self._sparse}
        unwanted = withheld | ({blob for _, blob in files} - inside)
        asked: set[str] = set()
        while True:
            objects, missing = self._list(commits)
            if not (absent := missing - unwanted - asked):
                return objects, missing
            asked |= absent
            # Packing makes git fetch them in one request. A tree may then reveal more.
            with suppress(GitFailed), open(os.devnull, "wb") as nowhere:
                git = self._git.using(GIT_TERMINAL_PROMPT="0")
                git(
                    "pack-objects", "--stdout", "--window=0", stdin=as_lines(absent), stdout=nowhere
                )

    def _list(self, commits: Iterable[str]) -> tuple[dict[str, bytes], set[str]]:
        """Their objects that are here, each with its line for `pack-objects`, and the others."""
        lines = self._git.rev_list("--objects", "--no-walk", of=commits, missing="print")
        here = {each.partition(b" ")[0].decode(): each for each in lines if each[:1] != b"?"}
        return here, {each[1:].decode() for each in lines if each[:1] == b"?"}

    def _files_in(self, commits: Graph) -> set[tuple[bytes, str]]:
        """Every path and blob of these commits: those of the newest, and of each step back."""
        steps = [(c, each) for c, parents in commits.items() for each in parents if each in commits]
        newest = commits.keys() - {parent for _, parent in steps}
        files = {file for commit in newest for file in self._git.files_of(commit).items()}
        options = ("--stdin", "-r", "-z", "--no-commit-id", "--no-renames")
        records = self._git.records("diff-tree", *options, stdin=as_lines(map(" ".join, steps)))
        for change, path in pairs(records):
            mode, _, blob, _, _ = change[1:].decode().split()
            if mode not in ("000000", "160000"):  # No file yet, or a submodule.
                files.add((path, blob))
        return files

    def _tag_objects(self, names: Iterable[bytes], commits: Set[str]) -> list[bytes]:
        known = self._repository.tags
        tags = [known[name][0] for name in names if name in known and known[name][1] in commits]
        if not tags:
            return []
        lines = self._git.rev_list("--objects", "--no-walk", "--filter=tree:0", of=tags)
        return [line for line in lines if line.decode(errors="replace") not in commits]
