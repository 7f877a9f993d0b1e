"""Runs git. Every call of git, on a client or a worker, goes through this module.

`callers_git` has the user's own settings. `plain_git`, `repository_git` and `scratch_git` have
none. All imports are at the top, since a helper inside a sandbox can import nothing later.
"""

import os
import subprocess
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from farhand_protocol.changes.export import Version
from farhand_protocol.model.errors import FarhandError

Argument = str | bytes | Path

ON_CLIENT, ON_WORKER = "on this machine", "on the worker"

# Even plumbing starts these programs if a repository's configuration names them.
_NO_PROGRAMS = ("-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}")
_ALWAYS = {"LC_ALL": "C", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_OPTIONAL_LOCKS": "0"}
# In a git hook these name the hook's repository, whichever folder is asked about.
_REPOSITORY_VARIABLES = {
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_QUARANTINE_PATH"),
}
_RAW_BYTES = "* -text -filter -ident !eol !working-tree-encoding !diff\n"
_SCRATCH_CONFIG = """\
[core]
fileMode = true
symlinks = true
ignoreCase = false
precomposeUnicode = false
protectNTFS = false
looseCompression = 1
"""


class GitFailed(FarhandError):
    """Git ended with an error. Not public."""


class GitMissing(FarhandError):
    """Git is not installed. Not public."""


class Git:
    def __init__(self, folder: Path, env: Mapping[str, str], side: str) -> None:
        """`side` says where it runs, as in `on the worker`."""
        self.folder, self.env, self.side = folder, dict(env), side
        self.options: tuple[str, ...] = _NO_PROGRAMS

    def using(self, folder: Path | None = None, **env: str | Path) -> "Git":
        added = {name: str(value) for name, value in env.items()}
        copy = Git(folder or self.folder, self.env | added, self.side)
        copy.options = self.options
        return copy

    def run(
        self, *arguments: Argument, stdin: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        data, file = (stdin, None) if isinstance(stdin, bytes) else (None, stdin)
        try:
            return subprocess.run(
                ["git", "-C", self.folder, *self.options, *arguments],
                env=self.env | _ALWAYS,
                input=data,
                stdin=file,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except FileNotFoundError:
            raise GitMissing(f"git is needed {self.side}, and is not on its PATH") from None

    def __call__(
        self,
        *arguments: Argument,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        fine: Container[int] = (0,),
    ) -> bytes:
        """Return its output. An exit status that is not `fine` raises `GitFailed`."""
        done = self.run(*arguments, stdin=stdin, stdout=stdout)
        if done.returncode not in fine:
            raise GitFailed(f"git {arguments[0]!s} failed {self.side}: {complaint(done)}")
        return done.stdout or b""

    def line(self, *arguments: Argument, stdin: bytes = b"", fine: Container[int] = (0,)) -> str:
        return os.fsdecode(self(*arguments, stdin=stdin, fine=fine).removesuffix(b"\n"))

    def records(
        self, *arguments: Argument, stdin: bytes = b"", fine: Container[int] = (0,)
    ) -> list[bytes]:
        """Split the output of a command that was given `-z`."""
        return self(*arguments, stdin=stdin, fine=fine).split(b"\0")[:-1]

    def refs(self, *patterns: Argument) -> dict[bytes, str]:
        lines = self("for-each-ref", "--format=%(objectname) %(refname)", *patterns).splitlines()
        return {name: oid.decode() for oid, name in (line.split(b" ", 1) for line in lines)}

    def current_branch(self) -> bytes | None:
        """Its full name, or None while HEAD is detached."""
        return self("symbolic-ref", "--quiet", "HEAD", fine=(0, 1)).removesuffix(b"\n") or None

    def existing(self, ids: Iterable[str]) -> set[str]:
        """Those of these objects that the repository has."""
        answers = self.line("cat-file", "--batch-check=%(objectname)", stdin=as_lines(ids))
        return {line for line in answers.splitlines() if " " not in line}

    def rev_list(self, *options: str, of: Iterable[str], missing: str = "allow-any") -> list[bytes]:
        """It skips ids that the repository lacks, and does not make a partial clone fetch them."""
        quietly = (f"--missing={missing}", "--ignore-missing")
        return self("rev-list", *quietly, *options, "--stdin", stdin=as_lines(of)).split(b"\n")[:-1]

    def files_of(self, commit: str) -> dict[bytes, str]:
        """The blob at each path."""
        entries = (each.partition(b"\t") for each in self.records("ls-tree", "-rz", commit))
        return {path: head.split()[2].decode() for head, _, path in entries if b" blob " in head}

    def overlooked(self) -> list[bytes]:
        """The files under skip-worktree (an S in `ls-files -v`) or assume-unchanged (lowercase)."""
        entries = self.records("ls-files", "-z", "-v")
        return [each[2:] for each in entries if each[:1] == b"S" or each[:1].islower()]

    def find_commit(self, name: str) -> str | None:
        found = self.run("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")
        return found.stdout.decode().strip() or None

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.run("merge-base", "--is-ancestor", older, newer).returncode == 0

    def set_entries(self, versions: Mapping[bytes, Version | None], id_length: int = 40) -> None:
        """In the index. Removals go first, since a file may take the place of a folder."""
        entries = [
            b"%o %s\t%s\0" % (each.mode, each.blob.encode(), path)
            if each
            else b"0 %s\t%s\0" % (b"0" * id_length, path)
            for path, each in versions.items()
        ]
        self.update_index("--index-info", stdin=b"".join(sorted(entries)))

    def update_index(self, *arguments: str, stdin: bytes) -> None:
        done = self.run("update-index", "--add", "--replace", "-z", *arguments, stdin=stdin)
        # Git skips a path that it will not hold, such as `.GIT/x`, and still succeeds.
        if done.returncode or b"Ignoring path" in done.stderr:
            reason = complaint(done).replace("Ignoring path", "it refuses the name")
            raise GitFailed(f"git cannot record a file: {reason}")


def complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    first = done.stderr.decode(errors="backslashreplace").strip().partition("\n")[0]
    return first.removeprefix("fatal: ").removeprefix("error: ") or f"status {done.returncode}"


def as_lines(items: Iterable[str]) -> bytes:
    return "".join(f"{each}\n" for each in items).encode()


def as_records(items: Iterable[bytes]) -> bytes:
    """The input of a command that was given `-z --stdin`."""
    return b"".join(each + b"\0" for each in items)


def is_repository(folder: str | Path) -> bool:
    """Whether it is the top of a working tree. It needs no git."""
    return os.path.isfile(f"{folder}/.git") or os.path.isfile(f"{folder}/.git/HEAD")


def callers_git(folder: str | Path) -> Git:
    """With the user's own settings, in whichever repository holds the folder."""
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    return Git(Path(folder), env, ON_CLIENT)


def plain_git(folder: Path, side: str) -> Git:
    """With no settings from the user, the system or the environment, and with no network."""
    env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": ""}
    env |= {"GIT_NO_LAZY_FETCH": "1"}
    return Git(folder, env, side)


def repository_git(folder: Path, side: str) -> Git:
    """A `plain_git` for `folder/.git`. It never looks higher, where another repository may lie."""
    return plain_git(folder, side).using(GIT_DIR=folder / ".git", GIT_WORK_TREE=folder)


@contextmanager
def scratch_git(side: str) -> Iterator[Git]:
    """An empty repository that takes every file's bytes as they are."""
    with TemporaryDirectory(prefix="farhand-git-") as name:
        folder = Path(name).absolute()
        git = plain_git(folder, side).using(GIT_DIR=folder)
        for part in ("objects/pack", "objects/info", "refs", "info"):
            (folder / part).mkdir(parents=True)
        (folder / "HEAD").write_text("ref: refs/heads/none\n")
        (folder / "config").write_text(_SCRATCH_CONFIG)
        (folder / "info/attributes").write_text(_RAW_BYTES)
        yield git
