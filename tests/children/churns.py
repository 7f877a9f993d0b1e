"""Makes and deletes temporary files, folders, links and repositories in a folder, for ever."""

import itertools
import os
import shutil
import sys
from pathlib import Path

os.chdir(sys.argv[1])
print("armed", flush=True)
for turn in itertools.count():
    names = [Path(f"tmp{turn % 3}-{number}") for number in range(20)]
    for number, name in enumerate(names, turn):
        if number % 4 == 0:
            for part in ("objects", "refs"):
                (name / ".git" / part).mkdir(parents=True)
            (name / ".git/HEAD").write_text("ref: refs/heads/main\n")
            (name / "file").write_text("nested")
        elif number % 4 == 1:
            (name / "deep").mkdir(parents=True)
            (name / "deep/file").write_text("temporary")
        elif number % 4 == 2:
            name.symlink_to("nowhere")
        else:
            name.write_bytes(bytes(50_000))
    for name in names:
        shutil.rmtree(name) if name.is_dir() else name.unlink()
