"""Folders and repositories for the tests of `diff` and `apply`."""

import os
import subprocess
import uuid
from pathlib import Path

LINES = "".join(f"line {number}\n" for number in range(20))
ROT13 = "tr a-zA-Z n-za-mN-ZA-M"


def git(folder, *arguments, input=None, who="Caller", fine=(0,)):
    identity = ["-c", f"user.name={who}", "-c", f"user.email={who}@example.com"]
    command = ["git", "-C", folder, *identity, *arguments]
    done = subprocess.run(command, input=input, capture_output=True)
    assert done.returncode in fine, done.stderr
    return os.fsdecode(done.stdout).strip()


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(content))
    return folder


def edit(path, old, new):
    data = path.read_bytes()
    assert old.encode() in data
    path.write_bytes(data.replace(old.encode(), new.encode()))


def commit(folder, message, who="Caller"):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message, who=who)
    return git(folder, "rev-parse", "HEAD")


def repository(folder, files):
    git(write(folder, files), "init", "-qb", "main")
    commit(folder, "First")
    return folder


def encrypting(folder, clean=ROT13, smudge=ROT13):
    """Gives the repository's `*.key` files the filter `hide`."""
    git(folder, "config", "filter.hide.clean", clean)
    git(folder, "config", "filter.hide.smudge", smudge)
    return write(folder, {".gitattributes": "*.key filter=hide\n"})


def all_objects(folder):
    """The content of all that its object store has, reachable or not."""
    return os.fsencode(git(folder, "cat-file", "--batch-all-objects", "--batch"))


def snapshot(folder):
    """Each link's target, and each file's bytes and whether it is executable."""
    found = {}
    for path in folder.rglob("*"):
        if ".git" not in (name := path.relative_to(folder)).parts:
            if path.is_symlink():
                found[str(name)] = os.readlink(path)
            elif path.is_file():
                found[str(name)] = path.read_bytes(), bool(path.stat().st_mode & 0o100)
    return found


def synced(fleet, folder):
    """A new workspace, and its folder. The worker is on this machine, so a test can edit that."""
    space = fleet.workspace(uuid.uuid4().hex, sync=folder)
    return space, Path(space.status().path)
