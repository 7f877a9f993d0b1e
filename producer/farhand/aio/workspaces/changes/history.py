"""Writes trees and commits into the caller's repository, without its index or its files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from farhand_protocol.changes.export import Version
from farhand_protocol.changes.git import Git
from farhand_protocol.changes.trees import parse_changes

Entries = Mapping[bytes, Version | None]

# A signature does not hold for a commit whose tree or parents have changed.
_REPLACED_HEADERS = {b"tree", b"parent", b"gpgsig", b"gpgsig-sha256", b"mergetag"}


class History:
    def __init__(self, git: Git, index: Path) -> None:
        git = git.using(GIT_INDEX_FILE=index)
        for role in ("AUTHOR", "COMMITTER"):
            if git.run("var", f"GIT_{role}_IDENT").returncode:
                git.env |= {f"GIT_{role}_NAME": "Farhand", f"GIT_{role}_EMAIL": "farhand@localhost"}
        # The caller's settings would split this index into `.git`, or leave parts out of it.
        git.options += ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
        git.options += ("-c", "core.safecrlf=false")
        self.git = git  # It has an index of its own.
        self.empty_tree = git.line("hash-object", "-t", "tree", "--stdin")

    def difference(self, old: str | None, new: str | None) -> dict[bytes, Version | None]:
        """What `new` has wherever it differs. None is a commit without files."""
        trees = old or self.empty_tree, new or self.empty_tree
        fields = self.git.records("diff-tree", "-r", "-z", "--ignore-submodules=none", *trees)
        return dict(parse_changes(fields))

    def tree(self, commit: str | None, entries: Entries) -> str:
        """The commit's, with these entries changed."""
        self.git("read-tree", commit or "--empty")
        self.git.set_entries(entries, len(self.empty_tree))
        return self.git.line("write-tree")

    def commit(self, tree: str, parents: Sequence[str], message: str) -> str:
        options = [word for parent in parents for word in ("-p", parent)]
        return self.git.line("commit-tree", *options, tree, stdin=os.fsencode(message))

    def copy_commit(self, commit: str, tree: str, parents: Sequence[str]) -> str:
        """With the same author, committer, times and message."""
        headers, _, message = self.git("cat-file", "commit", commit).partition(b"\n\n")
        lines = [f"tree {tree}".encode(), *(f"parent {each}".encode() for each in parents)]
        is_kept = True
        for line in headers.split(b"\n"):
            if not line.startswith(b" "):  # Or else it continues the one before.
                is_kept = line.partition(b" ")[0] not in _REPLACED_HEADERS
            if is_kept:
                lines.append(line)
        text = b"\n".join(lines) + b"\n\n" + message
        return self.git.line("hash-object", "-w", "-t", "commit", "--stdin", stdin=text)
