"""The user that jobs run as, when it is not the worker's own."""

import os
import pwd
from typing import NamedTuple

from farhand_protocol.model.errors import InvalidInput
from farhand_worker.keeper.spawn import rights_of


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    variables: dict[str, str]


def find_account(user: str) -> Account:
    """`user` is a name or a uid."""
    try:
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, ValueError, OverflowError):
        raise InvalidInput(f"--run-as: there is no user {user!r:.60}") from None
    if os.geteuid() != 0:
        raise InvalidInput("--run-as: only a worker that runs as root can change user")
    if entry.pw_uid == 0:
        raise InvalidInput("--run-as: root could signal the worker and read its password")
    name = entry.pw_name
    variables = {"HOME": entry.pw_dir, "USER": name, "LOGNAME": name, "SHELL": entry.pw_shell}
    return Account(entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid), variables)


def check_access(account: Account, folder: str) -> None:
    """Call before any thread starts: it changes the user of the whole process for a moment."""
    with rights_of((account.uid, account.gid, account.groups)):
        is_open = os.access(folder, os.X_OK, effective_ids=True)
    if not is_open:
        raise InvalidInput(f"--run-as: that user may not enter the --workdir {folder!r}")
