"""What the tests of snapshots, forks, checkpoints and moves share."""

import signal
import subprocess

from tests.support.waiting import until

# What `pip install -e .` leaves: a program and an import path that name the folder in full.
EDITABLE = """mkdir -p .venv; printf '#!/bin/sh\\ncat %s/code\\n' "$PWD" > .venv/test
    chmod +x .venv/test; echo "$FARHAND_WORKER" >> .venv/set-ups"""


def make_repository(folder):
    folder.mkdir()
    script = """git init -q; git config user.name Ann; git config user.email ann@example.com
        printf '.venv\\nruns\\n' > .gitignore; echo good > code; echo x > doomed
        git add .; git commit -qm first"""
    subprocess.run(script, shell=True, cwd=folder, check=True)
    return folder


def said(space, command):
    return space.run(command, text=True, check=True).stdout


def drain(worker):
    worker.signal(signal.SIGTERM)
    assert worker.process.wait() == 0


def await_only(cluster, *names):
    until(lambda: sorted(each.name for each in cluster.fleet.workers()) == list(names))


def saved_keys(cluster):
    kinds = "checkpoint", "layer", "archive", "chunk", "snapshot", "pins"
    return [key for key in cluster.stored_keys() if key.split(":")[1].startswith(kinds)]
