"""Retention forgets a workspace that is unused, and never one that has changes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.cluster import also_sandboxed
from tests.support.images import build_layout
from tests.support.waiting import until
from tests.workspaces.changes_support import repository

WORK = {
    "edited": "echo new > file",
    "stashed": "echo new > file; git stash",
    "staged": "echo new > file; git add file; echo old > file",
    "branched": "git checkout -b other; git commit --allow-empty -m mine; git checkout main",
    "awaited": "true",
    "ignored": "echo model > built",
    "built": "cat built",
}


@pytest.mark.slow
@also_sandboxed
def test_only_a_workspace_without_changes_or_jobs_is_forgotten(cluster, tmp_path, disks):
    folder = repository(tmp_path / "repository", {"file": "old\n", ".gitignore": "built\n"})
    data, fleet = ("--data", disks), cluster.fleet
    first = cluster.worker(*data)
    who = {"GIT_AUTHOR_NAME": "A", "GIT_COMMITTER_NAME": "A", "EMAIL": "a@example.com"}

    def create(name):
        space = fleet.workspace(name, sync=folder, env=who, idle_expiry=0.1, setup="echo > built")
        space.run(f"set -e; {WORK[name]}", check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(create, WORK))
    fleet.map(["true"] * 201, queue="unserved")  # More than one page of jobs comes first.
    fleet.submit("true", workspace="awaited", delay=300)
    fleet.workspace("empty", idle_expiry=0.1)
    built = Path(fleet.workspace("built").status().path)
    first.kill()
    cluster.worker(*data, "--keep", "1")

    def names():
        return {each.name for each in fleet.workspaces()}

    until(lambda: not ({"built", "empty"} & names() or built.exists()))
    # This one belongs to a later round, so by its end all the others have been judged.
    fleet.workspace("last", idle_expiry=0.1)
    until(lambda: "last" not in names())
    assert names() == WORK.keys() - {"built"}


@pytest.mark.slow
def test_write_over_an_image_keeps_a_workspace(cluster, disks):
    image, fleet = build_layout(disks / "layout"), cluster.fleet
    first = cluster.worker("--data", disks / "data")
    for name, command in (("written", "echo x > /etc/own"), ("read", "cat /etc/image-marker")):
        fleet.workspace(name, image=image, idle_expiry=0.1).run(command, check=True)
    cluster.lose(first)
    cluster.worker("--data", disks / "data", "--keep", "1")
    until(lambda: len(fleet.workspaces()) < 2)
    fleet.workspace("last", idle_expiry=0.1)
    until(lambda: len(fleet.workspaces()) < 2)
    assert [each.name for each in fleet.workspaces()] == ["written"]
