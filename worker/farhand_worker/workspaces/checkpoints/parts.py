"""The folders that together are a workspace, as a helper sees them, and their names in a layer."""

import os
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from farhand_worker.keeper import syscalls

# The workspace's own folder has no name in a layer. Of its entries only these are saved.
ROOT = "root"
SAVED = frozenset({"files", "baseline", "applied", "setup", "conversations", "scripts"})
# A sandbox adds its HOME, its /tmp, and what has been written over its image.
OF_SANDBOX = HOME, TMP, UPPER = "home", "tmp", "upper"
OPAQUE = "user.overlay.opaque"  # Such a folder of `upper` hides the one below it.
_KEPT_ATTRIBUTES = "user.", "security.capability", "system.posix_acl_"


class Part(NamedTuple):
    path: str
    # For a fork on an overlay: the folder that has all that differs from its base.
    changed: str | None = None
    # For `upper`: what the fork's source had written, and the image.
    lower: str | None = None
    image: str | None = None


class Parts:
    def __init__(self, order: dict[str, Any]) -> None:
        shown: dict[str, str] = order["shown"]
        self.root = Part(order["home"], shown.get(f"changed-{ROOT}"))
        self.of_sandbox = {
            name: Part(shown[name], shown.get(f"changed-{name}"))
            for name in OF_SANDBOX
            if name in shown
        }
        if UPPER in shown:
            self.of_sandbox[UPPER] = Part(shown[UPPER], None, shown.get("lower"), order["image"])
        # Otherwise it has one user, who is recorded as 0 so that any other can take its place.
        self.has_users: bool = order["has_users"] or os.geteuid() == 0
        self.own_ids = os.geteuid(), os.getegid()  # From before `open_own_files` makes them 0.

    def locate(self, name: str) -> tuple[Part, str] | None:
        """The part that a layer's name lies in, and its name there. None if this has no such."""
        top, _, below = name.partition("/")
        if top in SAVED:
            return self.root, name
        return (self.of_sandbox[top], below) if top in self.of_sandbox else None


def is_opaque(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, OPAQUE, follow_symlinks=False) == b"y"
    return False


def read_attributes(file: str | int) -> dict[str, bytes]:
    """Without those in which overlayfs keeps its own records."""
    found = {}
    with suppress(OSError, AttributeError):  # Its file system, or its Python, has none.
        for name in os.listxattr(file):
            if name.startswith(_KEPT_ATTRIBUTES) and not name.startswith("user.overlay."):
                found[name] = os.getxattr(file, name)
    return found


@cache
def open_own_files() -> bool:
    """Let this process read its user's files whatever their modes. Returns whether it can.

    It is tried in a child first, since a failure half-way cannot be undone.
    """
    if os.geteuid() == 0:
        return False
    if not (child := os.fork()):
        try:
            syscalls.become_sole_user(0, 0)
        except (OSError, AttributeError):  # Only Linux has these calls.
            os._exit(1)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        return False
    syscalls.become_sole_user(0, 0)
    return True
