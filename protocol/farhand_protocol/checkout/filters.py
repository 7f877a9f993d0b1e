"""Stands in for the caller's filters, whose programs and keys stay on the caller's machine.

History holds a filtered file as git stores it (encrypted, or as a pointer), while the file itself
arrives as it is on disk. Refs record each such pair of blobs, and a filter looks them up. Content
that it does not know passes unchanged, and the caller's real filter gets it when it comes back.
"""

import os
import re
from collections.abc import Callable, Mapping, Set

from farhand_protocol.changes.git import Git
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.checkout.refs import Value
from farhand_protocol.model.syncing import Commits

_LOOK_UP = (
    b"id=$(git hash-object -w --stdin) && "
    b'git cat-file blob "$(git rev-parse -q --verify refs/farhand/%s/$id || echo $id)"'
)
SETTINGS = {f"filter.farhand.{way}": _LOOK_UP % way.encode() for way in ("clean", "smudge")}

_CLEAN, _SMUDGE = b"refs/farhand/clean/", b"refs/farhand/smudge/"


def record_pairs(
    git: Git,
    commits: Commits,
    refs: Mapping[bytes, bytes],
    arrived: Set[bytes],
    find: Callable[[bytes], bytes],
    changes: Transaction,
) -> dict[bytes, Value]:
    """Store the files' contents, and return their refs. `find` gives a synced file's path."""
    stored, paths = [], []
    for name, blob in commits.stored.items():
        if name in commits.smudged:
            with open(path := changes.draft(), "xb") as file:
                file.write(commits.smudged[name])
        elif name in arrived or _SMUDGE + blob.encode() not in refs:
            path = find(name)
        else:
            continue
        if not os.path.islink(path):
            stored.append(blob.encode())
            paths.append(_quoted(path) + b"\n")
    if not paths:
        return {}
    plain = git("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=b"".join(paths)).split()
    pairs = [(one, other) for one, other in zip(stored, plain, strict=True) if one != other]
    updates: dict[bytes, Value] = {_SMUDGE + one: other for one, other in pairs}
    return updates | {_CLEAN + other: one for one, other in pairs}


def attributes(commits: Commits, refs: Mapping[bytes, Value]) -> bytes:
    """No filter of the worker's may run: what its Git LFS took in would never come back."""
    names = [name for name, blob in commits.stored.items() if _SMUDGE + blob.encode() in refs]
    patterns = (_quoted(b"/" + re.sub(rb"[\\*?\[]", rb"\\\g<0>", name)) for name in sorted(names))
    rule = b" filter=farhand -text -ident !eol !working-tree-encoding\n"
    return b"* -filter\n" + b"".join(pattern + rule for pattern in patterns)


def _quoted(text: bytes) -> bytes:
    return b'"%s"' % re.sub(rb'[\0-\x1f"\\]', lambda it: b"\\%03o" % it[0][0], text)
