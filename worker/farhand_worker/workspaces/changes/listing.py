"""Lists the files of a workspace that count: those that are tracked, or are not ignored."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from farhand_protocol.changes.git import ON_WORKER, Git, complaint, plain_git, repository_git
from farhand_protocol.model.errors import FarhandError

_TRIES = 3
_VANISHED = re.compile(
    rb"warning: could not open directory '(?:(?!': ).)*': "
    rb"(?:No such file or directory|Not a directory)\n",
    re.DOTALL,
)


def open_repository(folder: Path) -> Git | None:
    """The one whose top is this folder. Git may not look higher, where another's may lie."""
    if not os.path.lexists(folder / ".git"):
        return None
    if plain_git(folder, ON_WORKER).run("rev-parse", "--resolve-git-dir", ".git").returncode:
        return None
    return repository_git(folder, ON_WORKER)


def list_paths(scratch: Git, root: Path, ignored: bytes) -> Iterator[bytes]:
    """Some may be missing, or be folders. A nested repository gives its files, by its own rules.

    `ignored` has further rules for the root, which any `.gitignore` overrides.
    """
    (rules := scratch.folder / "ignored").write_bytes(ignored)
    prefixes = [b""]
    while prefixes:
        prefix = prefixes.pop()
        folder = root / os.fsdecode(prefix)
        for tries_left in reversed(range(_TRIES)):
            try:
                names, nested = _list_repository(scratch, folder, None if prefix else rules)
            except FarhandError:  # A job may be making or deleting this repository.
                if prefix and not is_real_folder(root, prefix[:-1]):
                    break
                if not tries_left:
                    raise
            else:
                yield from (prefix + name for name in names)
                prefixes += [prefix + it + b"/" for it in nested if is_real_folder(folder, it)]
                break


def _list_repository(
    scratch: Git, folder: Path, rules: Path | None
) -> tuple[list[bytes], set[bytes]]:
    """Its own paths, and those that may be nested repositories."""
    git = open_repository(folder) or scratch.using(folder, GIT_WORK_TREE=folder)
    if rules:
        git.options += ("-c", f"core.excludesFile={rules}")
    names, nested = [], set()
    for entry in _list(git, "--stage"):
        details, _, name = entry.partition(b"\t")
        names.append(name)
        # Git lists nothing in a submodule, or in a repository that has replaced a file.
        if details.startswith(b"160000") or os.path.lexists(bytes(folder) + b"/%s/.git" % name):
            nested.add(name)
    for name in _list(git, "--others", "--exclude-standard"):
        if name.endswith(b"/"):
            nested.add(name[:-1])
        else:
            names.append(name)
    return names, nested


def is_real_folder(root: Path, name: bytes) -> bool:
    """Whether it lies below the root, with no link on the way."""
    try:
        path = os.path.join(os.path.realpath(bytes(root)), name)
        return os.path.isdir(path) and os.path.realpath(path) == path
    except OSError:  # A link on the way was removed while it was being followed.
        return False


def _list(git: Git, *options: str) -> list[bytes]:
    done = git.run("ls-files", "-z", *options)
    done.stderr = _VANISHED.sub(b"", done.stderr)
    # For a folder that it cannot read git only warns, and its new files would be left out.
    if done.returncode or b"could not open directory" in done.stderr:
        raise FarhandError(f"git cannot list the files of {git.folder}: {complaint(done)}")
    return done.stdout.split(b"\0")[:-1]
