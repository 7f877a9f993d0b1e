"""Passes a workspace's files through the caller's git filters, such as Git LFS or git-crypt.

A workspace has none of those filters. So a file that comes back is in its *plain* form, as on the
caller's disk, unless the workspace only moved or restored a blob in its *stored* form.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from farhand.aio.workspaces.changes.history import History
from farhand.aio.workspaces.changes.receiving import refusal
from farhand_protocol.changes.export import Export, Version
from farhand_protocol.changes.git import Git, as_lines, complaint
from farhand_protocol.changes.trees import clean_commands, filter_names, versions_in

_COMMITS_SEARCHED = 10_000


class Filters:
    """`repository` has only the caller's own objects, and `history` has the workspace's too.

    `branch` is where an earlier apply has left the branch.
    """

    def __init__(
        self, repository: Git, history: History, export: Export, branch: str | None = None
    ) -> None:
        self._repository, self._history, self._export = repository, history, export
        self._branch = branch
        self._commands = clean_commands(repository)
        self._git = history.git.using()
        for name in self._commands:  # Or git would store the plain form when a filter fails.
            self._git.options += ("-c", f"filter.{name}.required=true")
        self._cleaned: dict[tuple[bytes, str, str], str] = {}
        self._is_salted: dict[str, bool] = {}

    def choose(
        self, paths: Collection[bytes], tree: str, parent: str | None
    ) -> dict[bytes, tuple[str, Git]]:
        """For those paths of a new commit that have a filter: its name, and a git that runs it."""
        here, there = self.named_here(paths), self._named_in(tree, paths)
        differing = [path for path in here if here[path] != there.get(path)]
        if differing and parent:
            before = self._named_in(self._export.head, differing)
            lost = [p for p in differing if before.get(p) == here[p] and here[p] in self._commands]
            if lost and self._git.run("merge-base", parent, str(self._export.head)).stdout:
                raise refusal(
                    "the workspace's .gitattributes takes your filter off",
                    lost,
                    "apply without --branch, check that change, and commit it yourself",
                )
        chosen = {path: (name, self._git) for path, name in here.items()}
        if added := {p: name for p, name in there.items() if here.get(p) not in self._commands}:
            git = self._git.using(GIT_ATTR_SOURCE=tree)
            needed = {path: name for path, name in added.items() if name in self._commands}
            if needed and _filter_names(git, needed, is_worktree=True) != needed:
                raise refusal(
                    "before git 2.41, only the .gitattributes in your folder can give a filter to",
                    needed,
                    "apply without --branch first",
                )
            chosen |= {path: (name, git) for path, name in added.items()}
        return chosen

    def hidden_contents(self, prefix: bytes, blobs: Mapping[str, bytes]) -> set[str]:
        """The ids of what the changed files held when they were synced, where a filter hides it."""
        old = {prefix + each.path: each.old.blob for each in self._export.changes if each.old}
        hidden = (old[path] for path, name in self.named_here(old).items() if name != "lfs")
        return {it for blob in hidden if blobs[blob] for it in (blob, self._id_of(blobs[blob]))}

    def named_here(self, paths: Collection[bytes]) -> dict[bytes, str]:
        """By the attributes in the caller's working tree."""
        return _filter_names(self._git, paths, is_worktree=True)

    def clean(self, path: bytes, data: bytes, name: str, git: Git, known: Version | None) -> str:
        """Returns the id of the stored form. `known` is the path's version in the commit before."""
        if (key := (path, name, self._id_of(data))) not in self._cleaned:
            self._cleaned[key] = self._clean(path, data, name, git, known)
        return self._cleaned[key]

    def as_checked_out(self, path: bytes, name: str, data: bytes) -> bytes:
        if name in self._commands and self._is_stored(blob := self._id_of(data)):
            return self._run(self._git, name, path, "cat-file", "--filters", blob)
        return data

    def _clean(self, path: bytes, data: bytes, name: str, git: Git, known: Version | None) -> str:
        def store(data: bytes) -> str:
            stored = self._run(git, name, path, "hash-object", "-w", "--stdin", stdin=data)
            return stored.decode().strip()

        def smudge(blob: str) -> bytes | None:
            done = git.run("cat-file", "--filters", b"--path=" + path, blob)
            return None if done.returncode else done.stdout

        if self._is_stored(raw := self._id_of(data)):
            return raw
        if name not in self._commands:
            if "crypt" in name:  # Git itself would store the plain text without a word.
                raise refusal(
                    f"this repository has not set up the filter {name}, which encrypts",
                    [path],
                    "unlock the repository, and try again",
                )
            return store(data)
        # A job may have set up the same filter, and may have committed before it did so.
        is_shared = self._export.filters.get(name) == self._commands[name]
        plain = smudge(raw) if is_shared else None
        if plain is not None and plain != data and store(plain) == raw:
            return raw
        blob = store(data)
        earlier = {each for its_path, each in self._on_branch if its_path == path and each}
        earlier |= {known.blob} if known else set()
        if not earlier or blob in earlier:
            return blob
        if data and name not in self._is_salted:
            self._is_salted[name] = store(data) != blob
        if self._is_salted.get(name, True):
            # A filter with a random salt must not make an unchanged file look changed.
            return next((each for each in sorted(earlier) if smudge(each) == data), blob)
        return blob

    def _run(self, git: Git, name: str, path: bytes, *words: str, stdin: bytes = b"") -> bytes:
        done = git.run(words[0], b"--path=" + path, *words[1:], stdin=stdin)
        if done.returncode:
            advice = f"{complaint(done)}; repair it, and try again"
            raise refusal(f"your filter {name} failed for", [path], advice)
        return done.stdout

    def _is_stored(self, blob: str) -> bool:
        """Whether the caller's own history has it at a path with a filter.

        At any other path it is plain, and a copy of it must be filtered.
        """
        if not self._repository.using(GIT_NO_LAZY_FETCH="1").existing([blob]):
            return False
        paths = self._paths_of_blobs.get(blob, [])
        return bool(self.named_here(paths) or self._named_in(self._export.head, paths))

    @cached_property
    def _paths_of_blobs(self) -> dict[str | None, list[bytes]]:
        git, tips = self._repository, self._export.synced
        options = f"--max-count={_COMMITS_SEARCHED}", "--ignore-missing", "--stdin"
        files = versions_in(git, git.line("rev-list", *options, stdin=as_lines(tips)).split())
        for entry in git.records("ls-files", "-z", "--stage"):
            details, _, path = entry.partition(b"\t")
            files.add((path, details.split()[1].decode()))
        paths: dict[str | None, list[bytes]] = {}
        for path, blob in files:
            paths.setdefault(blob, []).append(path)
        return paths

    @cached_property
    def _on_branch(self) -> set[tuple[bytes, str | None]]:
        if not self._branch:
            return set()
        synced = [f"^{each}" for each in self._export.foundation]
        return versions_in(self._git, self._git.line("rev-list", self._branch, *synced).split())

    def _named_in(self, tree: str | None, paths: Collection[bytes]) -> dict[bytes, str]:
        if not (paths and tree) or self._git.run("read-tree", tree).returncode:
            return {}
        return _filter_names(self._git, paths, is_worktree=False)

    def _id_of(self, data: bytes) -> str:
        kind = "sha1" if len(self._history.empty_tree) == 40 else "sha256"
        return hashlib.new(kind, b"blob %d\0%s" % (len(data), data)).hexdigest()


def plain_forms(
    filters: Filters, prefix: bytes, export: Export, blobs: Mapping[str, bytes]
) -> dict[tuple[bytes, str], bytes]:
    """By path and blob, for the files that a job has checked out in their stored form."""
    named, found = filters.named_here([prefix + each.path for each in export.changes]), {}
    for change in export.changes:
        if name := named.get(path := prefix + change.path):
            for blob in change.blobs() - {change.old.blob if change.old else None}:
                if (data := filters.as_checked_out(path, name, blobs[blob])) != blobs[blob]:
                    found[change.path, blob] = data
    return found


def _filter_names(git: Git, paths: Iterable[bytes], *, is_worktree: bool) -> dict[bytes, str]:
    """From the working tree's attributes alone, or else from the index's alone."""
    if not is_worktree:
        return filter_names(git, paths, "--cached")
    return filter_names(git.using(GIT_INDEX_FILE=git.env["GIT_INDEX_FILE"] + ".none"), paths)
