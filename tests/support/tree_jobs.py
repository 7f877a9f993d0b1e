"""Jobs that run `random_trees`, also in a sandbox or in an image."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import random_trees
from tests.support.images import (
    ENV,
    PROGRAMS,
    accounts,
    build_layout,
    entry,
    folder_entry,
    link_entry,
)
from tests.support.waiting import TIMEOUT

_PYTHON = os.path.realpath(sys.executable)
_LIBRARY = sysconfig.get_path("stdlib")
PYTHON_FOLDERS = [_LIBRARY if sys.base_prefix == "/usr" else sys.base_prefix]


def tree_command(roots, seed, count, **options):
    order = {"roots": roots, "seed": seed, "count": count, **options}
    return [_PYTHON, "-ISBc", Path(random_trees.__file__).read_text(), repr(order)]


def read_trees(job):
    """What the job saw before its changes, and after them."""
    result = job.wait(timeout=2 * TIMEOUT)
    assert result.state == "succeeded", (result.status.message, result.stderr[-2000:])
    return ast.literal_eval(result.stdout.decode())


def build_image(folder):
    """It has a tree in /data, and runs this Python if PYTHON_FOLDERS are mounted."""
    programs = [_PYTHON, *Path(_LIBRARY).glob("lib-dynload/zlib*")]
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    needed = {_PYTHON.replace("/usr/bin/", "/bin/"), *re.findall(r"(/\S+) \(0x", listed)}
    extra = [
        entry(it, Path(it).read_bytes(), 0o755) for it in sorted(needed) if not _is_mounted(it)
    ]
    extra += [*accounts(), folder_entry("/data")]
    for name in ("a", "a/a", "a/b", "a/b/c", "b", "b/a", "build"):
        extra += [folder_entry(f"/data/{name}"), entry(f"/data/{name}/d", name.encode())]
    extra += [link_entry("/data/c", "a"), entry("/home/agent/a", b"from the image")]
    env = ENV | {"HOME": "/home/agent"}  # This Python may be mounted in /root.
    return build_layout(folder / "image", programs=(*PROGRAMS, "mv"), env=env, extra=extra)


def _is_mounted(path):
    return Path(path).is_relative_to(PYTHON_FOLDERS[0])
