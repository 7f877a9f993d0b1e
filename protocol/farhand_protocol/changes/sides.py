"""Decides which side changed a file. A sync, an apply and a job's collected files all ask here."""

from enum import Enum, auto
from typing import TypeVar

T = TypeVar("T")


class Changed(Enum):
    NEITHER = auto()  # Or both did, with the same result.
    CALLER = auto()
    REMOTE = auto()  # The workspace, or the job.
    BOTH = auto()


def who_changed(base: T, caller: T, remote: T) -> Changed:
    """Takes three versions of one file, in any form that can be compared.

    `base` is the last version that both sides had. That is the one that was synced, unless the
    caller's file is as an apply left it: then it is the remote version that the apply merged.
    """
    if caller == remote:
        return Changed.NEITHER
    if remote == base:
        return Changed.CALLER
    return Changed.REMOTE if caller == base else Changed.BOTH
