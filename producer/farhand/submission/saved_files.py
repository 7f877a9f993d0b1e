"""Reads item lists and .env files, however they were saved."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.spec import WORD_LIMIT, from_bytes, from_word, to_bytes
from farhand_protocol.model.units import MIB, format_size

_LARGEST_ENV_FILE = MIB
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")


def decode(pieces: Iterable[bytes]) -> Iterator[str]:
    """UTF-8, unless a byte-order mark says UTF-16. Other bytes become lone surrogates."""
    import webencodings  # Only the commands that read a file pay for the import.

    return webencodings.iter_decode(pieces, "utf-8", "surrogateescape")[0]


def read_items(file: IO[bytes], source: str, *, null: bool) -> Iterator[bytes]:
    """One for each line that is not blank, or with `null` the raw bytes between NULs."""
    try:
        if null:
            yield from _null_separated(file, source)
        else:
            lines = read_lines(file, source, " (with -0, items are raw bytes between NULs)")
            yield from (to_bytes(line.removesuffix("\n")) for line in lines if line.strip())
    except OSError as error:
        raise InvalidInput(f"cannot read {source}: {error.strerror}") from None


def read_variables(path: str) -> dict[str, str]:
    """Nothing is expanded. A name alone forwards the caller's value."""
    from dotenv.parser import parse_stream

    text = io.StringIO()
    try:
        with open(path, "rb") as file:
            for line in read_lines(file, path):
                if text.write(line) and text.tell() > _LARGEST_ENV_FILE:
                    raise InvalidInput(f"{path} is over {format_size(_LARGEST_ENV_FILE)}")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    text.seek(0)
    variables = {}
    for name, value, (original, number), is_wrong in parse_stream(text):
        number += original.removesuffix(original.lstrip()).count("\n")
        if name and value is None and name in os.environ:
            value = from_word(os.environ[name], name)
        is_wrong |= "=" in (name or "")
        # The line is not quoted: it may hold a secret.
        if is_wrong or (name and value is None):
            problem = "is not NAME=VALUE" if is_wrong else "has no '=', and no such variable is set"
            raise InvalidInput(f"{path}: line {number} {problem}")
        if name and value is not None:
            variables[name] = value
    return variables


def read_lines(file: IO[bytes], source: str, hint: str = "") -> Iterator[str]:
    """Whatever ends a line in the file, here it is a newline."""
    number = 0
    try:
        for number, line in enumerate(_split_lines(file), 1):
            if problem := _problem(line, hint):
                raise InvalidInput(f"{source}: line {number} {problem}")
            yield line.removeprefix("\ufeff")  # Files that were joined have one each.
    except UnicodeError:
        raise InvalidInput(f"{source}: after line {number} it is not UTF-16") from None


def _split_lines(file: IO[bytes]) -> Iterator[str]:
    # `read1` does not wait for a full piece, so that one Ctrl-D ends the items at a terminal.
    pieces = iter(partial(getattr(file, "read1", file.read), WORD_LIMIT), b"")
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    for text in decode(pieces):
        *lines, rest = (rest + newlines.decode(text)).split("\n")
        yield from (f"{line}\n" for line in lines)
        if len(rest) >= WORD_LIMIT:  # It is too long already, and may never end.
            break
    if rest := rest + newlines.decode("", final=True):
        yield rest


def _problem(line: str, hint: str) -> str | None:
    if "\0" in line:
        return f"holds a NUL byte; save it as UTF-8{hint}"
    if found := _NOT_UTF_8.search(line):
        return (
            f"is not UTF-8, and which letter its byte 0x{to_bytes(found[0]).hex()} stands for "
            "depends on the code page. Save it as UTF-8, or convert it, as with "
            f"`iconv -f cp1252 -t utf-8` for Western European Windows{hint}"
        )
    is_long = len(line.encode()) >= WORD_LIMIT
    return f"is too long: the limit is under {format_size(WORD_LIMIT)}" if is_long else None


def _null_separated(file: IO[bytes], source: str) -> Iterator[bytes]:
    rest, count = b"", 0
    while piece := file.read(WORD_LIMIT):
        *items, rest = (rest + piece).split(b"\0")
        count += len(items)
        yield from filter(None, items)
        if len(rest) >= WORD_LIMIT:
            raise InvalidInput(
                f"{source}: item {count + 1} is too long: it starts {from_bytes(rest[:20])!r}, "
                f"and the limit is under {format_size(WORD_LIMIT)}"
            )
    if rest:
        yield rest
