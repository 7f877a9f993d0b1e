"""What an archive says about its files, ahead of them.

Notes are comments in pax global headers, which `tar` skips. They have chunks
of their own, so a file that is only touched changes none of the chunks that hold content.
"""

import hashlib
import json
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from zlib import crc32

from farhand_protocol.model.spec import from_word, to_local
from farhand_protocol.model.units import KIB

_MARK = "farhand-notes\n"
# A header ends where a name says so. A new file then changes one header, not all that follow.
_NOTES_PER_HEADER, _LARGEST_HEADER = 256, 512 * KIB
_DIGEST_LENGTH = 24

# The name of the note whose `link` is the folder that a tree was read from.
ORIGIN = ""


class Note(NamedTuple):
    name: str
    time: int = 0  # Of the last change, in nanoseconds.
    digest: str | None = None
    link: str | None = None
    real_name: str | None = None  # Where the file lies, if its name leads through a link.


def digest_at(path: str) -> str | None:
    """Stands for a file's content and whether it is executable. None if no file is there."""
    try:
        if not stat.S_ISREG(mode := os.lstat(path).st_mode):
            return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        return digest_of(iter(lambda: file.read(256 * KIB), b""), mode)


def digest_of(content: Iterable[bytes], mode: int) -> str:
    digest = hashlib.sha256(b"x" if mode & stat.S_IXUSR else b"-")
    for piece in content:
        digest.update(piece)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def write_notes(notes: Iterable[Note]) -> Iterator[bytes]:
    text = ""
    for name, time, digest, link, real_name in notes:
        fields = [from_word(name, "a name"), time, digest, link and from_word(link, "a link")]
        fields += [from_word(real_name, "a name")] if real_name else []
        text += json.dumps(fields, separators=(",", ":")) + "\n"
        is_last = name == ORIGIN or crc32(os.fsencode(name)) % _NOTES_PER_HEADER == 0
        if is_last or len(text) > _LARGEST_HEADER:
            yield tarfile.TarInfo.create_pax_global_header({"comment": _MARK + text})
            text = ""
    if text:
        yield tarfile.TarInfo.create_pax_global_header({"comment": _MARK + text})


def parse_notes(comment: str) -> Iterator[Note]:
    """Damage raises `ValueError`. Another writer's comment holds no notes."""
    for line in comment.splitlines()[1:] if comment.startswith(_MARK) else ():
        try:
            fields = json.loads(line)
        except RecursionError:
            fields = None
        match fields:
            case [str(name), int(time), str() | None as digest, str() | None as link, *more] if (
                abs(time) < 2**80
            ):
                real_name = to_local(more[0]) if more and isinstance(more[0], str) else None
                yield Note(to_local(name), time, digest, link and to_local(link), real_name)
            case _:
                raise ValueError("a note about a file is malformed")
