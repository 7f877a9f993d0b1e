"""Packs a Dockerfile and the files beside it, without those that its `.dockerignore` names."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from farhand_protocol.archive.chunks import Spool
from farhand_protocol.archive.packing import Limit, Member, pack
from farhand_protocol.model.errors import InvalidInput

_SHIPPED = stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR
_TOKEN = re.compile(r"\*\*/?|\[\^?(?:\\.|[^]])+\]|\\?.", re.DOTALL)
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Rule(NamedTuple):
    text: str
    pattern: re.Pattern[str]  # It matches a path that the rule names, and all below it.
    is_exception: bool


def pack_context(dockerfile: str, folder: str, file: IO[bytes], limit: int) -> Spool:
    """The archive has no times, so the same files always give it the same id."""
    try:
        if not stat.S_ISREG((found := os.stat(dockerfile)).st_mode):
            raise InvalidInput("it is not a file")
        members = [Member("Dockerfile", os.path.realpath(dockerfile), found)]
        members.append(Member("context", folder, os.stat(folder)))
        members += _list(folder, _read_rules(dockerfile, folder))
        pack(members, file, Limit(limit, "FARHAND_MAX_SYNC; list others in .dockerignore"))
    except OSError as error:
        culprit = "" if error.filename in (None, dockerfile) else f"{error.filename!r}: "
        raise InvalidInput(f"--dockerfile {dockerfile!r}: {culprit}{error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(f"--dockerfile {dockerfile!r}: {error}") from None
    return Spool(file)


def parse_rules(text: str) -> list[Rule]:
    """As Docker reads them: each is a path from the top, and the last one that matches decides."""
    rules = []
    for line in text.splitlines():
        if line.startswith("#") or not (line := line.strip()):
            continue
        path = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
        pattern = "".join(map(_translate, _TOKEN.findall(path)))
        try:
            rules.append(Rule(path, re.compile(f"{pattern}(/.*)?", re.DOTALL), line[0] == "!"))
        except re.error:
            raise InvalidInput(f"its .dockerignore has the bad pattern {line!r:.80}") from None
    return rules


def is_ignored(name: str, rules: list[Rule]) -> bool:
    last = next((each for each in reversed(rules) if each.pattern.fullmatch(name)), None)
    return last is not None and not last.is_exception


def _translate(token: str) -> str:
    is_class = token[0] == "[" and len(token) > 1
    return _WILDCARDS.get(token) or (token if is_class else re.escape(token[-1]))


def _read_rules(dockerfile: str, folder: str) -> list[Rule]:
    for path in (Path(f"{dockerfile}.dockerignore"), Path(folder, ".dockerignore")):
        if path.is_file():
            return parse_rules(path.read_text("utf-8-sig", "surrogateescape"))
    return []


def _list(root: str, rules: list[Rule]) -> Iterator[Member]:
    # An ignored folder is entered only if an exception could name something in it.
    starts = [re.split(r"[*?[\\]", each.text)[0] for each in rules if each.is_exception]
    pending = [""]
    while pending:
        for child in os.listdir(os.path.join(root, prefix := pending.pop())):
            found = os.lstat(path := os.path.join(root, name := prefix + child))
            is_wanted = not is_ignored(name, rules)
            if is_wanted and stat.S_IFMT(found.st_mode) in _SHIPPED:
                yield Member(f"context/{name}", path, found)
            if stat.S_ISDIR(found.st_mode) and (
                is_wanted or any(it.startswith(f"{name}/") or name.startswith(it) for it in starts)
            ):
                pending.append(f"{name}/")
