"""Carries the owners and special modes of a workspace's files, which an archive does not hold."""

import json
import os
import stat
from contextlib import suppress
from pathlib import PurePath

from farhand_protocol.archive.copying import replacing
from farhand_protocol.archive.packing import Member
from farhand_worker.workspaces.home import Home


def record_owners(home: Home, members: list[Member]) -> Member:
    """Lists what unpacking would not restore as it is. Returns the file with that list."""
    found = {it.name: it.found for it in members if it.name.partition("/")[0] == home.files.name}
    # Git lists no folders, so those of a repository are not among the members.
    folders = set(map(os.path.dirname, found)) - {""}
    for name in {str(it) for each in folders for it in PurePath(each, "_").parents[:-1]}:
        with suppress(FileNotFoundError):
            found[name] = os.lstat(home.root / name)
    unusual = {
        name: (it.st_uid, it.st_gid, stat.S_IMODE(it.st_mode))
        for name, it in found.items()
        if not _is_usual(it)
    }
    text = json.dumps(unusual, sort_keys=True).encode()
    if not home.owners.exists() or home.owners.read_bytes() != text:  # Its time is in the digest.
        with replacing(str(home.owners), 0o644) as file:
            file.write(text)
    return Member(home.owners.name, str(home.owners), home.owners.lstat())


def restore_owners(home: Home) -> None:
    for name, (uid, gid, mode) in json.loads(home.owners.read_bytes()).items():
        with suppress(FileNotFoundError):  # It was deleted while the checkpoint was made.
            os.chown(path := home.root / name, uid, gid, follow_symlinks=False)
            if not path.is_symlink():
                path.chmod(mode)


def _is_usual(found: os.stat_result) -> bool:
    mode = stat.S_IMODE(found.st_mode)
    has_usual_mode = mode == 0o755 if stat.S_ISDIR(found.st_mode) else mode <= 0o777
    return has_usual_mode and (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid())
