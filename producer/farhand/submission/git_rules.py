"""Reads the ignore rules and attributes that apply to a synced folder but lie outside it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from farhand_protocol.changes.git import Git


def read_ignored(git: Git, prefix: bytes) -> bytes:
    """As rules for the top of the synced folder. Later ones outweigh earlier ones, as in git."""
    parts = prefix.split(b"/")[:-1]
    top = git.folder.resolve().parents[len(parts) - 1] if parts else git.folder
    general = _read_global(git, top, "core.excludesFile", "ignore") + _read_info(git, "exclude")
    rules = list(_moved_down(general, parts))
    for level in range(len(parts)):
        file = top.joinpath(*map(os.fsdecode, parts[:level]), ".gitignore")
        rules += _moved_down(_read(file), parts[level:])
    return b"".join(rule + b"\n" for rule in rules)


def read_attributes(git: Git) -> tuple[bytes, bytes]:
    """The repository's own, which outweigh any `.gitattributes`, and the user's, which do not."""
    general = _read_global(git, git.folder, "core.attributesFile", "attributes")
    return _read_info(git, "attributes"), general


def _moved_down(rules: bytes, folders: list[bytes]) -> Iterator[bytes]:
    """Spell the rules of a folder for the one that `folders` leads to from there."""
    for rule in rules.splitlines():
        pattern = rule.removeprefix(b"!")
        if not rule.strip() or rule.startswith(b"#"):
            continue
        if not folders or b"/" not in pattern.rstrip(b"/ "):  # Such a rule holds at any depth.
            yield rule
            continue
        for rest in _after(pattern.removeprefix(b"/"), folders):
            yield rule.removesuffix(pattern) + b"/" + rest


def _after(pattern: bytes, folders: list[bytes]) -> Iterator[bytes]:
    """What can be left of a pattern once it has matched these folders."""
    from wcmatch.fnmatch import CASE, DOTMATCH, fnmatch  # Slow to import.

    first, _, rest = pattern.partition(b"/")
    if not (pattern and folders):
        yield from filter(None, [pattern])
    elif first == b"**":
        yield from _after(rest, folders)
        yield from _after(pattern, folders[1:])
    elif fnmatch(folders[0], first, flags=CASE | DOTMATCH):
        yield from _after(rest, folders[1:])


def _read_info(git: Git, name: str) -> bytes:
    return _read(git.folder / git.line("rev-parse", "--git-path", f"info/{name}"))


def _read_global(git: Git, top: Path, setting: str, name: str) -> bytes:
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", name)
    return _read(top / git.line("config", "--path", f"--default={usual}", "--get", setting))


def _read(path: Path) -> bytes:
    with suppress(OSError):  # Git also goes on without a file that it cannot read.
        if content := path.read_bytes().removeprefix(b"\xef\xbb\xbf"):
            return content.removesuffix(b"\n") + b"\n"
    return b""
