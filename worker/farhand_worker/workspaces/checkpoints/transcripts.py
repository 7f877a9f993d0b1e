"""Copies one of Claude's files without the secrets in it, so that Claude can still resume it."""

import json
import os
import re
from functools import partial
from pathlib import Path

from farhand_protocol.model.units import MIB
from farhand_worker.streams.masking import MASK, Masker

_STRING_OR_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"|-?[0-9][0-9.eE+-]*')


def write_masked(source: Path, last_copy: Path, target: Path, masker: Masker) -> None:
    with source.open("rb") as reader, target.open("xb") as writer:
        if source.suffix != ".jsonl":  # A tool's long output, say.
            for piece in iter(partial(reader.read, MIB), b""):
                writer.write(masker.feed("file", piece))
            writer.write(masker.flush("file"))
            return
        with open(last_copy if last_copy.exists() else os.devnull, "rb") as copied:
            for line in reader:
                # What was masked stays so, even if the secret has since been changed or removed.
                if _is_masked_form(earlier := copied.readline(), line):
                    line = earlier
                if line.endswith(b"\n"):  # One that is being written may end in half a secret.
                    writer.write(_mask_line(line, masker) if masker.secrets else line)


def _mask_line(line: bytes, masker: Masker) -> bytes:
    """Value by value, so that the line stays JSON and no way of escaping hides a secret."""

    def mask(token: re.Match[bytes]) -> bytes:
        value = json.loads(token[0].decode(errors="replace"))
        if (masked := masker.hide_in(value)) == value:
            return token[0]
        return json.dumps(masked, ensure_ascii=False).encode(errors="replace")

    try:
        json.loads(line)
        return _STRING_OR_NUMBER.sub(mask, line)
    except (ValueError, RecursionError):
        return masker.feed("line", line) + masker.flush("line")


def _is_masked_form(masked: bytes, line: bytes) -> bool:
    if MASK not in masked:
        return False
    first, *middle, last = re.split(rb'"?\*{3}"?', masked)  # A masked number has gained quotes.
    position = len(first)
    for part in middle:
        if (position := line.find(part, position)) < 0:
            return False
        position += len(part)
    return line.startswith(first) and line.endswith(last, position)
