"""Leaves workspaces with work that nobody has applied, and prints the patch of each.

`saved` goes to the worker of the queue `gone`. The argument names an image.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from farhand import Client

COMMIT = "git -c user.name=ann -c user.email=ann@example.com commit -q"
WORK = f"echo new > committed; git add committed; {COMMIT} -m work; echo edit >> data"

for name in ("edited", "saved", "plain"):
    Path(name).mkdir()
    Path(name, "data").write_text("synced\n")
for name in ("edited", "saved"):
    Path(name, ".gitignore").write_text("*.log\n")
    subprocess.run(f"git init -q; git add .; {COMMIT} -m first", shell=True, cwd=name, check=True)

with Client() as fleet:
    edited = fleet.workspace("edited", sync="edited", setup="echo set up > a.log", env={"A": "b"})
    edited.run(WORK, check=True)
    edited.session("resident", json.loads(os.environ["AGENT"])).ask("hello")
    fork = edited.fork("fork")
    fork.write("forked", "only here\n")

    plain = fleet.workspace("plain", sync="plain")
    plain.run("echo edit >> data", check=True)

    saved = fleet.workspace("saved", sync="saved", queue="gone", move_after="1s")
    saved.run(WORK, check=True)
    saved.checkpoint()

    boxed = fleet.workspace("boxed", image=sys.argv[1])
    boxed.run("echo over > /written; echo in > file; echo home > ~/file", check=True)

    edited.submit("cat data", name="in-workspace", delay="1s", after_any="queued")
    print(json.dumps({each.name: each.diff().decode() for each in (edited, fork, plain, saved)}))
