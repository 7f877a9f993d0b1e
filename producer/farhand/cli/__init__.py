"""The `farhand` command. A verb imports what it needs only when it runs."""

import gc
import os
import sys
from typing import NoReturn

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> NoReturn:
    # Most of a short command's time goes to imports, whose objects all live to its end.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _open_standard_descriptors()
    from farhand.cli.root import run_verb

    status = run_verb()
    gc.freeze()
    sys.exit(status)


def _open_standard_descriptors() -> None:
    """With one of them closed, a socket would take its number and get a job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
