"""The caller's filters and ignore rules hold for every commit that comes back."""

import subprocess

import pytest

from farhand import RequestRefused
from tests.workspaces.changes_support import (
    all_objects,
    commit,
    encrypting,
    git,
    repository,
    snapshot,
    synced,
    write,
)

pytestmark = pytest.mark.slow

# As with openssl or age, its result differs each time.
SALTED = "sh -c 'echo $$; base64'", "sed 1d | base64 -d"


def git_crypt(folder):
    git(folder, "crypt", "init")
    write(folder, {".gitattributes": "*.key filter=git-crypt diff=git-crypt\n"})


def lfs(folder):
    git(folder, "lfs", "install", "--local"), git(folder, "lfs", "track", "*.key")


FILTERS = {
    "git-crypt": git_crypt,
    "lfs": lfs,
    "rot13": encrypting,
    "salted": lambda folder: encrypting(folder, *SALTED),
}


def filtered(tmp_path, kind="rot13"):
    FILTERS[kind](here := repository(tmp_path / "here", {"public": "open\n"}))
    commit(write(here, {"a.key": "PLAIN a\n", "b.key": "PLAIN b\n", "c.key": "PLAIN c\n"}), "Keys")
    return here


def shown(here, name):
    return git(here, "cat-file", "--filters", name)


@pytest.mark.parametrize("kind", FILTERS)
def test_every_commit_is_filtered_and_no_plain_text_is_stored(fleet, tmp_path, kind):
    here = filtered(tmp_path, kind)
    space, there = synced(fleet, write(here, {"c.key": "PLAIN mine\n"}))
    git(there, "mv", "b.key", "moved.key")
    write(there, {"a.key": "PLAIN 1\n", "gone.key": "PLAIN gone\n", "copy.key": "open\n"})
    commit(there, "One", who="Agent"), git(there, "checkout", "-b", "side")
    commit(write(there, {"sub/side.key": "PLAIN side\n"}), "Side"), git(there, "checkout", "main")
    (there / "gone.key").unlink(), commit(write(there, {"a.key": "PLAIN 2\n"}), "Two")
    git(there, "merge", "side", "-m", "Merge")
    write(there, {"a.key": "PLAIN 3\n"})

    before = all_objects(here)
    with pytest.raises(RequestRefused, match="checked out"):
        space.apply(here, branch="main")
    assert all_objects(here) == before
    space.apply(here, branch="fix")
    assert b"PLAIN" not in all_objects(here)
    assert git(here, "rev-parse", "fix:copy.key") != git(here, "rev-parse", "fix:public")
    assert [shown(here, f"fix~{back}:a.key") for back in (0, 1, 3)] == [f"PLAIN {n}" for n in "321"]
    assert git(here, "log", "-1", "--format=%an %s", "fix~3") == "Agent One"
    tip = git(here, "rev-parse", "fix")
    assert (space.apply(here, branch="fix"), git(here, "rev-parse", "fix")) == ([], tip)
    git(here, "fsck", "--strict"), git(here, "checkout", "-f", "fix")
    assert snapshot(here) == snapshot(there)


def test_attributes_that_a_job_adds_count_and_it_cannot_take_a_filter_off(fleet, tmp_path):
    here = filtered(tmp_path)
    space, there = synced(fleet, here)
    rules = (here / ".gitattributes").read_text()
    commit(write(there, {".gitattributes": rules + "x filter=hide\n", "x": "PLAIN x"}), "Add")
    write(there, {"sub/.gitattributes": "y filter=hide\n", "sub/y": "PLAIN y"})
    space.apply(here, branch="fix")
    assert git(here, "show", "fix:x", "fix:sub/y") == "CYNVA kCYNVA l"
    commit(write(there, {".gitattributes": "", "a.key": "PLAIN 1"}), "Take it off")
    with pytest.raises(RequestRefused, match=r"takes your filter off: 'a\.key'"):
        space.apply(here, branch="other")
    assert b"PLAIN" not in all_objects(here)


def test_filter_that_fails_or_is_locked_refuses(fleet, tmp_path):
    here = filtered(tmp_path, "git-crypt")
    space, there = synced(fleet, here)
    commit(write(there, {"a.key": "PLAIN 1"}), "One")
    git(here, "crypt", "lock")
    with pytest.raises(RequestRefused, match="has not set up the filter git-crypt"):
        space.apply(here, branch="fix")
    git(here, "config", "filter.git-crypt.clean", "false")
    with pytest.raises(RequestRefused, match=r"filter git-crypt failed for: 'a\.key'"):
        space.apply(here, branch="fix")
    assert b"PLAIN" not in all_objects(here)


@pytest.mark.parametrize("kind", ["git-crypt", "lfs"])
def test_job_that_sets_up_the_filter_itself(fleet, tmp_path, kind):
    here = filtered(tmp_path, kind)
    space, there = synced(fleet, here)
    name = "new.key" if kind == "lfs" else "a.key"  # Synced files keep LFS's stand-in.
    commit(write(there, {name: "PLAIN before\n"}), "Before")
    if kind == "lfs":
        git(there, "lfs", "install", "--local")
    else:
        subprocess.run(["cp", "-r", here / ".git/git-crypt", there / ".git"], check=True)
        git(
            there, "config", "filter.git-crypt.clean", git(here, "config", "filter.git-crypt.clean")
        )
    for text in ("PLAIN 1\n", "PLAIN 2\n"):
        git(write(there, {name: text}), "commit", "-m", "Edit", name)
    assert "PLAIN" not in git(there, "cat-file", "blob", f"HEAD:{name}")
    space.apply(here, branch="fix")
    versions = [shown(here, f"fix~{back}:{name}") for back in range(3)]
    assert versions == ["PLAIN 2", "PLAIN 1", "PLAIN before"]
    assert b"PLAIN" not in all_objects(here)


@pytest.mark.parametrize(
    "move", ["git mv a.key a.txt; git commit -qm M", "mv a.key a.txt; git add ."]
)
@pytest.mark.parametrize("then", ["", "; git commit -qm Later --allow-empty"])
def test_file_that_is_moved_out_of_its_filters_reach_is_refused(fleet, tmp_path, move, then):
    here = filtered(tmp_path, "git-crypt")
    space, _ = synced(fleet, here)
    space.run(move + then, check=True)
    with pytest.raises(RequestRefused, match=r"no filter.*'a\.txt'"):
        space.apply(here, branch="fix")
    assert b"PLAIN" not in all_objects(here)


def test_stored_form_that_a_job_checks_out_is_never_filtered_twice(fleet, tmp_path):
    here = filtered(tmp_path, "git-crypt")
    git(here, "branch", "topic"), commit(write(here, {"a.key": "PLAIN main\n"}), "Later")
    git(here, "checkout", "topic")
    space, there = synced(fleet, here)
    git(there, "checkout", "main", "--", "a.key")
    space.apply(here, branch="fix")
    assert shown(here, "fix:a.key") == "PLAIN main"
    assert (space.apply(here), space.apply(here)) == (["a.key"], [])
    assert (here / "a.key").read_text() == "PLAIN main\n"


def test_repository_that_a_job_begins_in_a_subfolder(fleet, tmp_path):
    here = filtered(tmp_path)
    commit(write(here, {".gitignore": ".env\n*.o\n", "app/a.key": "PLAIN app"}), "App")
    write(here, {"app/.env": "IGNORED"})
    space = fleet.workspace(tmp_path.name, sync=here / "app", include=".env")
    space.run(
        """set -e; git init -q; echo PLAIN > a.key; echo IGNORED > built.o; git add -A
        git -c user.name=A -c user.email=a@example.com commit -qm Begin""",
        check=True,
    )
    assert space.apply(branch="fix") == ["a.key"]
    assert b"PLAIN" not in all_objects(here)
    assert b"IGNORED" not in all_objects(here)


def test_ignored_and_hidden_files_stay_off_the_branch(fleet, tmp_path, caplog):
    here = repository(tmp_path / "here", {"a": "1", "conf": "", ".gitignore": ".env\n"})
    git(here, "update-index", "--skip-worktree", "conf")
    write(here, {".env": "IGNORED", "conf": "IGNORED"})
    space = fleet.workspace(tmp_path.name, sync=here, include=".env")
    space.run("echo 2 | tee a -a .env conf; echo IGNORED > later", check=True)
    write(here, {".git/info/exclude": "later\n"})
    assert space.apply(branch="fix") == ["a"]
    assert b"IGNORED" not in all_objects(here)
    assert "also has changes to '.env', 'conf', 'later'" in caplog.text
    assert space.apply() == [".env", "a", "conf", "later"]
