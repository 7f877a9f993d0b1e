"""With this folder on PYTHONPATH, a sync or an apply gets KILL before or after one of its renames.

The file that TEST_KILL_AT names holds `sync` or `apply`, and the number of that moment.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

order = Path(os.environ["TEST_KILL_AT"])
verb, moment = order.read_text().split() if order.exists() else (None, None)
moments = itertools.count()


def maybe_die():
    if next(moments) == int(moment):
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def deadly(rename):
    def call(*paths, **keywords):
        maybe_die(), rename(*paths, **keywords), maybe_die()

    return call


if verb in sys.orig_argv:
    os.rename, os.replace = deadly(os.rename), deadly(os.replace)
