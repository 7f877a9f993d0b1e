"""Packs the commits that a workspace lacks.

It asks `git upload-pack` as a fetch would. A bundle cannot be cut off at a depth, and needs a ref.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from farhand_protocol.changes.git import callers_git
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.syncing import History, Repository

_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_DELIMITER, _END = b"0001", b"0000"
_PACK_BAND = b"\1"


def pack_commits(
    folder: str, repository: Repository, wanted: History, pack: IO[bytes]
) -> list[str]:
    """Return the commits at which the history is cut off."""
    if not all(map(_OBJECT_ID.fullmatch, wanted.tips + wanted.shallow)):
        raise InvalidInput("the workspace's list of its commits is damaged")
    command = ["command=fetch", f"object-format={repository.object_format}"]
    arguments = [f"want {repository.head}", f"deepen {wanted.depth}", "ofs-delta", "no-progress"]
    arguments += [f"shallow {commit}" for commit in wanted.shallow]
    arguments += [f"have {commit}" for commit in wanted.tips]
    request = _packets(command) + _DELIMITER + _packets([*arguments, "done"]) + _END
    shallow = []
    with tempfile.TemporaryFile() as answer:
        callers_git(folder).using(GIT_PROTOCOL="version=2")(
            "upload-pack", "--stateless-rpc", ".", stdin=request, stdout=answer
        )
        answer.seek(0)
        for packet in _read_packets(answer):
            if packet.startswith(_PACK_BAND):
                pack.write(packet[1:])
            elif packet.startswith(b"shallow "):
                shallow.append(packet.split()[1].decode())
    return shallow


def pack_tags(folder: str, tags: Iterable[tuple[str, str]], pack: IO[bytes]) -> None:
    """Only the tags' own objects: the workspace has what they lead to."""
    revisions = "".join(f"{tag}\n^{target}\n" for tag, target in tags).encode()
    callers_git(folder)(
        "pack-objects", "--quiet", "--revs", "--stdout", stdin=revisions, stdout=pack
    )


def _packets(lines: list[str]) -> bytes:
    return "".join(f"{len(line) + 5:04x}{line}\n" for line in lines).encode()


def _read_packets(stream: IO[bytes]) -> Iterator[bytes]:
    while length := stream.read(4):
        yield stream.read(max(int(length, 16) - 4, 0))
