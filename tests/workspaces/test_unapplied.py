"""The work that a workspace holds, until `apply` has brought it back."""

import pytest

from farhand import RequestRefused
from farhand.aio.workspaces.unapplied import unapplied_work
from tests.workspaces.changes_support import commit, git, repository, synced, write


def unapplied(space):
    return space._call(lambda each: unapplied_work(each._backend, each.name))


@pytest.mark.slow
def test_files_and_commits_are_named_until_they_are_applied(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "1", "b": "1", ".gitignore": "built\n"})
    git(here, "tag", "-am", "One", "v1")
    space, there = synced(fleet, write(here, {"dirty": "mine"}))
    git(write(there, {"built": ""}), "add", "-A")
    assert unapplied(space) is None
    commit(write(there, {"a": "2"}), "Fix"), (there / "b").unlink()
    named = f"changes to 'a', 'b', and 1 commit (`farhand apply {space.name}`)"
    assert unapplied(space) == named

    with pytest.raises(RequestRefused, match="conflict"):
        space.apply(write(here, {"a": "3"}))
    with pytest.raises(RequestRefused, match="checked out"):
        space.apply(here, branch="main")
    assert unapplied(space) == named
    space.apply(here, branch="fix")
    assert unapplied(space) is None

    write(there, {"b": "1", "c": "new"})
    assert unapplied(space).startswith("changes to 'b', 'c' (")
    space.apply(write(here, {"a": "1"}))
    assert unapplied(space) is None
    commit(here, "Take it"), space.sync()
    assert unapplied(space) is None


@pytest.mark.slow
def test_work_that_the_files_do_not_show_is_named(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "1"})
    space, there = synced(fleet, here)
    for name in ("feature", "pushed", "tagged"):
        git(there, "checkout", "-b", name, "main"), commit(write(there, {"a": name}), name)
    git(there, "update-ref", "refs/remotes/origin/pushed", "pushed")
    git(there, "tag", "-am", "Two", "v2"), git(there, "checkout", "main")
    git(there, "branch", "-D", "tagged"), git(there, "branch", "same")
    for text in "23":
        git(write(there, {"a": text}), "stash")
    git(write(there, {"a": "staged"}), "add", "a"), write(there, {"a": "1"})
    space.apply(here)
    assert unapplied(space) == (
        "commits on 'feature', 'stash@{0}', 'stash@{1}', 'v2'"
        f" (`farhand apply {space.name} --branch NAME --from feature`);"
        " edits of 'a' that are only staged (commit them there)"
    )


@pytest.mark.slow
def test_worker_without_git_still_tells(cluster, tmp_path):
    cluster.worker(env={"PATH": "/nowhere"})
    space, there = synced(cluster.fleet, write(tmp_path / "here", {"sub/a": "1"}))
    assert unapplied(space) is None
    write(there, {"sub/b": ""})
    assert unapplied(space).startswith("changes to 'sub/b' (")
