"""Works out, three-way, what each of the caller's files must become. It changes none of them."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand.aio.workspaces.changes.receiving import parents, refusal
from farhand.aio.workspaces.changes.writing import Write
from farhand_protocol.changes.export import EXECUTABLE, FILE, LINK, Change, Receipt, Version
from farhand_protocol.changes.git import Git
from farhand_protocol.changes.sides import Changed, who_changed
from farhand_protocol.changes.transaction import look_at


class Plan(NamedTuple):
    writes: list[Write]
    receipts: dict[bytes, Receipt]


class _Conflict(Exception):
    pass


def plan_merge(
    scratch: Git,
    folder: Path,
    changes: list[Change],
    blobs: Mapping[str, bytes],
    plain: Mapping[tuple[bytes, str], bytes] = {},
) -> Plan:
    """`plain` has the content to use in place of a blob at a path."""
    blobs = {**blobs, **{Version.of(FILE, data).blob: data for data in plain.values()}}
    root = os.path.join(bytes(folder), b"")
    plan, conflicts = Plan([], {}), []
    for sent in changes:
        change = _with_plain_forms(sent, plain)
        found = None if _file_above(root, change.path) else look_at(root + change.path)
        if found and stat.S_ISDIR(found.st_mode):
            found = None
        try:
            ours, data = _read(root + change.path, found)
            base = _find_base(scratch, change, ours, data, blobs)
            match who_changed(base, ours, change.new):
                case Changed.REMOTE:
                    result, data = change.new, blobs[change.new.blob] if change.new else b""
                case Changed.BOTH:
                    result, data = _merge(scratch, base, ours, data, change.new, blobs)
                case _:
                    continue
        except _Conflict:
            conflicts.append(change.path)
            continue
        if result != ours:
            plan.writes.append(Write(change.path, found, result.mode if result else None, data))
            plan.receipts[change.path] = Receipt(sent.new, result)
    deleted = {each.path for each in plan.writes if each.mode is None}
    for write in plan.writes:
        if write.mode is not None:
            conflicts += (each for each in _in_the_way(root, write.path) if each not in deleted)
    if conflicts:
        raise refusal(
            "the workspace's changes conflict with yours in",
            conflicts,
            "move yours aside, or use --branch and merge with git",
        )
    return plan


def _with_plain_forms(change: Change, plain: Mapping[tuple[bytes, str], bytes]) -> Change:
    def convert(version: Version | None) -> Version | None:
        if version and (data := plain.get((change.path, version.blob))) is not None:
            return Version.of(version.mode, data)
        return version

    receipts = tuple(Receipt(convert(each.merged), each.result) for each in change.receipts)
    return Change(change.path, change.old, convert(change.new), receipts)


def _find_base(
    scratch: Git, change: Change, ours: Version | None, data: bytes, blobs: Mapping[str, bytes]
) -> Version | None:
    """The last version of the workspace's that the caller's file has taken in."""
    for receipt in change.receipts:
        if receipt.result == ours:
            return receipt.merged
    # The caller has edited the file since. It holds a version if merging that again adds nothing.
    for receipt in change.receipts if ours != change.old else ():
        with suppress(_Conflict):
            if _merge(scratch, change.old, ours, data, receipt.merged, blobs)[0] == ours:
                return receipt.merged
    return change.old


def _merge(
    scratch: Git,
    base: Version | None,
    ours: Version | None,
    our_data: bytes,
    theirs: Version | None,
    blobs: Mapping[str, bytes],
) -> tuple[Version | None, bytes]:
    if not (base and ours and theirs) or LINK in (base.mode, ours.mode, theirs.mode):
        raise _Conflict
    if theirs.blob in (base.blob, ours.blob):
        data = our_data
    elif ours.blob == base.blob:
        data = blobs[theirs.blob]
    else:
        for name, text in (
            ("ours", our_data),
            ("base", blobs[base.blob]),
            ("theirs", blobs[theirs.blob]),
        ):
            (scratch.folder / name).write_bytes(text)
        done = scratch.run("merge-file", "--stdout", "ours", "base", "theirs")
        if done.returncode:  # The lines overlap, or the file is binary.
            raise _Conflict
        data = done.stdout
    return Version.of(theirs.mode if ours.mode == base.mode else ours.mode, data), data


def _read(path: bytes, found: os.stat_result | None) -> tuple[Version | None, bytes]:
    if found is None:
        return None, b""
    if stat.S_ISLNK(found.st_mode):
        mode, data = LINK, os.readlink(path)
    elif stat.S_ISREG(found.st_mode):
        with open(path, "rb") as file:
            mode, data = EXECUTABLE if found.st_mode & stat.S_IXUSR else FILE, file.read()
    else:
        raise _Conflict
    return Version.of(mode, data), data


def _file_above(root: bytes, path: bytes) -> bytes | None:
    """The file or link that stands where the path needs a folder."""
    for parent in parents(path):
        if (found := look_at(root + parent)) and not stat.S_ISDIR(found.st_mode):
            return parent
    return None


def _in_the_way(root: bytes, path: bytes) -> Iterator[bytes]:
    if above := _file_above(root, path):
        yield above
    elif _is_folder(root + path):
        folders = [path]
        while folders:
            folder = folders.pop()
            for name in os.listdir(root + folder):
                if _is_folder(root + (inner := folder + b"/" + name)):
                    folders.append(inner)
                else:
                    yield inner


def _is_folder(path: bytes) -> bool:
    return (found := look_at(path)) is not None and stat.S_ISDIR(found.st_mode)
