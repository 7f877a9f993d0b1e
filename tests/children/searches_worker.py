"""Prints which of the /proc files of its worker and that one's descendants hold a text.

Arguments: the worker's pid, and the text backwards, so that passing it puts it nowhere.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def memory(folder):
    with (folder / "mem").open("rb", buffering=0) as file:
        for line in (folder / "maps").read_text().splitlines():
            addresses, rights = line.split()[:2]
            start, end = (int(each, 16) for each in addresses.split("-"))
            if rights.startswith("rw"):
                with suppress(OSError):
                    yield os.pread(file.fileno(), end - start, start)


worker, text = psutil.Process(int(sys.argv[1])), sys.argv[2][::-1].encode()
for process in (worker, *worker.children(recursive=True)):
    if process.pid != os.getpid():
        folder = Path(f"/proc/{process.pid}")
        for name in ("cmdline", "environ", "mem"):
            with suppress(OSError):
                parts = memory(folder) if name == "mem" else [(folder / name).read_bytes()]
                if any(text in part for part in parts):
                    print(name)
