"""Stands in for the caller's filters, whose programs and keys stay on the caller's machine.

History holds a filtered file as git stores it (encrypted, or as a pointer), while the file itself
arrives as it is on disk. Refs record each such pair of blobs, and a filter looks them up. Content
that it does not know passes unchanged, and the caller's real filter gets it when it comes back.

A stand-in has the real filter's name. So a job that sets the real one up, as `git-crypt unlock`
does, replaces the stand-in, and what it pushes is encrypted.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Set

from farhand_protocol.changes.git import Git
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.checkout.refs import Value
from farhand_protocol.model.syncing import Commits

_LOOK_UP = (
    b"id=$(git hash-object -w --stdin) && "
    b'git cat-file blob "$(git rev-parse -q --verify refs/farhand/%s/$id || echo $id)"'
)
# The worker's account may have a `filter.lfs.process`, which would outweigh a stand-in's `clean`.
_RENAMED = {"lfs": "farhand"}

_CLEAN, _SMUDGE = b"refs/farhand/clean/", b"refs/farhand/smudge/"


def settings(names: Iterable[str]) -> dict[str, bytes]:
    found = {}
    for name in set(names):
        for way in ("clean", "smudge"):
            found[f"filter.{_RENAMED.get(name, name)}.{way}"] = _LOOK_UP % way.encode()
        if name in _RENAMED:  # The worker's own would fail, since it has none of the content.
            found |= {f"filter.{name}.process": b"", f"filter.{name}.required": b""}
    return found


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


def attributes(commits: Commits, names: Mapping[bytes, str], refs: Mapping[bytes, Value]) -> bytes:
    """A stand-in must get a file's bytes as they are on disk, or it would not recognise them."""
    rules = []
    for path, blob in sorted(commits.stored.items()):
        if _SMUDGE + blob.encode() in refs:
            pattern = _quoted(b"/" + re.sub(rb"[\\*?\[]", rb"\\\g<0>", path))
            name = os.fsencode(_RENAMED.get(names[path], names[path]))
            rules.append(
                b"%s filter=%s -text -ident !eol !working-tree-encoding\n" % (pattern, name)
            )
    return b"".join(rules)


def _quoted(text: bytes) -> bytes:
    return b'"%s"' % re.sub(rb'[\0-\x1f"\\]', lambda it: b"\\%03o" % it[0][0], text)
