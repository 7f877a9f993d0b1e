"""`apply --branch`, on repositories as people have them."""

import json
from pathlib import Path

import pytest

from farhand import FarhandError, InvalidInput, RequestRefused
from tests.workspaces.changes_support import (
    LINES,
    commit,
    edit,
    git,
    repository,
    snapshot,
    synced,
    write,
)


def log(folder, revisions):
    """Each commit's subject and files, oldest first."""
    text = git(folder, "log", "--reverse", "--name-only", "--format=%x00%s", revisions)
    commits = [each.strip().split("\n") for each in text.split("\0")[1:]]
    return [(subject.split()[0], *filter(None, names)) for subject, *names in commits]


@pytest.mark.slow
def test_branch_keeps_the_commits_and_follows_the_workspace(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "1", "b": "1", "dirty": "1"})
    write(here, {"dirty": "mine", "untracked": "mine"})
    space, there = synced(fleet, here)
    git(write(there, {"a": "2"}), "commit", "-qm", "Fix", "a", who="Agent")
    write(there, {"b": "2"})
    before = snapshot(here), (here / ".git/index").read_bytes()

    assert space.apply(here, branch="fix") == ["a", "b"]
    assert log(here, "main..fix") == [("Fix", "a"), ("Uncommitted", "b")]
    assert git(here, "rev-parse", "fix^") == git(there, "rev-parse", "HEAD")
    first = git(here, "rev-parse", "fix")
    assert (space.apply(here, branch="fix"), git(here, "rev-parse", "fix")) == ([], first)
    assert before == (snapshot(here), (here / ".git/index").read_bytes())

    git(write(there, {"b": "3"}), "commit", "-qm", "More", "b", who="Agent")
    git(here, "worktree", "add", other := tmp_path / "other", "fix")
    with pytest.raises(RequestRefused, match="is checked out"):
        space.apply(here, branch="fix")
    git(other, "checkout", "--detach")
    assert space.apply(here, branch="fix") == ["b"]
    assert git(here, "rev-parse", "fix^1", "fix^2").split() == [
        first,
        git(there, "rev-parse", "HEAD"),
    ]

    git(other, "checkout", "fix"), commit(write(other, {"c": ""}), "Mine")
    git(other, "checkout", "--detach"), write(there, {"b": "4"})
    with pytest.raises(RequestRefused, match="commits that would be lost"):
        space.apply(here, branch="fix")
    assert git(here, "log", "-1", "--format=%s", "fix") == "Mine"
    for name in ("-f", "a..b", "", "HEAD"):
        with pytest.raises(InvalidInput, match=r"not a valid name|is empty"):
            space.apply(here, branch=name)


@pytest.mark.slow
def test_callers_uncommitted_changes_are_not_passed_off_as_the_agents(fleet, tmp_path, monkeypatch):
    here = repository(tmp_path / "here", {"a": LINES, "b": "1", "c": "1"})
    edit(here / "a", "line 1\n", "mine\n"), write(here, {"b": "mine", "untracked": "mine"})
    space, there = synced(fleet, here)
    git(write(there, {"c": "2"}), "commit", "-qm", "One", "c", who="Agent")
    edit(there / "a", "line 2\n", "theirs\n")
    git(there, "commit", "-qam", "Two", who="Agent")
    space.apply(here, branch="fix")
    assert log(here, "main..fix") == [("Your", "a", "b"), ("One", "c"), ("Two", "a")]
    assert "+mine" not in git(here, "diff", "fix~2", "fix")
    assert git(here, "log", "-2", "--format=%an", "fix").split() == ["Agent", "Agent"]
    assert git(here, "rev-parse", "fix^{tree}") == git(there, "rev-parse", "HEAD^{tree}")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2001-01-01T00:00:00Z")
    assert space.apply(here, branch="fix") == []
    git(here, "fsck", "--strict")


@pytest.mark.slow
def test_detached_linked_worktree_of_a_shallow_clone(fleet, tmp_path):
    origin = repository(tmp_path / "origin", {"a": "0"})
    head = commit(write(origin, {"a": "1"}), "Second")
    git(tmp_path, "clone", "--depth=1", origin.as_uri(), "clone")
    git(tmp_path / "clone", "worktree", "add", "--detach", here := tmp_path / "here")
    space, there = synced(fleet, here)
    tip = commit(write(there, {"a": "2"}), "Fix")
    assert space.apply(here, branch="fix") == space.apply(here) == ["a"]
    assert git(here, "rev-parse", "fix", "HEAD").split() == [tip, head]
    with pytest.raises(RequestRefused, match="lacks the commit"):
        space.apply(repository(tmp_path / "other", {"a": "other"}), branch="fix")
    with pytest.raises(RequestRefused, match="needs a git repository"):
        space.apply(write(tmp_path / "plain", {"a": "1"}), branch="fix")


@pytest.mark.slow
def test_repository_without_a_commit(fleet, tmp_path):
    git(here := write(tmp_path / "here", {"a": "1", "sub/b": "1"}), "init", "-qb", "main")
    space, there = synced(fleet, here)
    commit(write(there, {"a": "2"}), "Start")
    with pytest.raises(RequestRefused, match="is checked out"):
        space.apply(here, branch="main")
    assert space.apply(here, branch="fix") == space.apply(here / "sub") == ["a"]
    assert log(here, "fix") == [("Your", "a", "sub/b"), ("Start", "a")]


def test_synced_subfolder(fleet, tmp_path, caplog):
    here = repository(tmp_path / "here", {"top": "1", "app/a": "1", "app/b": "1", "docs/x": ""})
    space, there = synced(fleet, here / "app")
    write(here, {".gitignore": "*.o\n"}), write(there, {"a": "2", "built.o": ""})
    assert space.apply(here, branch="plain") == space.apply(here / "docs") == ["a"]
    assert log(here, "main..plain") == [("Uncommitted", "app/a")]
    assert git(here, "diff", "plain") == ""
    assert "ignores them: 'built.o'" in caplog.text

    (there / "built.o").unlink(), repository(there, {}), write(there, {"b": "2"})
    assert space.apply(here, branch="fix") == ["a", "b"]
    assert log(here, "main..fix") == [("First", "app/a"), ("Uncommitted", "app/b")]


def test_line_ends_and_lfs_pointers(fleet, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n".format
    files = {"text": LINES, "same": LINES, "big": pointer("1" * 64), "kept": "a\r\n"}
    origin = repository(tmp_path / "origin", files | {".gitattributes": "big filter=lfs -text\n"})
    git(tmp_path, "clone", "-c", "core.autocrlf=true", origin, here := tmp_path / "here")
    space, there = synced(fleet, here)
    edit(there / "text", "line 1\r\n", "theirs\r\n")
    write(there, {"big": pointer("2" * 64), "kept": "a\r\nb\r\n"})
    edit(here / "text", "line 18\r\n", "ours\r\n")
    assert space.apply(here, branch="fix") == space.apply(here) == ["big", "kept", "text"]
    assert log(here, "main..fix") == [("Uncommitted", "big", "kept", "text")]
    assert git(here, "diff", "--shortstat", "main", "fix").endswith(
        "3 insertions(+), 2 deletions(-)"
    )
    both = LINES.replace("line 1\n", "theirs\n").replace("line 18\n", "ours\n")
    assert (here / "text").read_bytes() == both.replace("\n", "\r\n").encode()


def test_callers_own_filter_makes_the_blobs_of_a_branch(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "ONE", ".gitattributes": "a filter=upper\n"})
    git(here, "config", "filter.upper.clean", "tr a-z A-Z")
    space, there = synced(fleet, write(here, {"a": "one"}))
    write(there, {"a": "two"})
    space.apply(here, branch="fix")
    assert (log(here, "main..fix"), git(here, "show", "fix:a")) == ([("Uncommitted", "a")], "TWO")


def test_commit_that_holds_dot_git_is_refused(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "1"})
    space, there = synced(fleet, here)
    empty = git(there, "mktree", input=b"")
    listing = f"{git(there, 'ls-tree', 'HEAD')}\n040000 tree {empty}\t.Git\n"
    tree = git(there, "mktree", input=listing.encode())
    git(there, "update-ref", "HEAD", git(there, "commit-tree", "-p", "HEAD", "-m", "Bad", tree))
    with pytest.raises(FarhandError, match="hasDotgit"):
        space.apply(here, branch="fix")
    assert git(here, "branch", "--list", "fix") == ""


@pytest.mark.slow
def test_odd_changes_in_a_sha256_repository_that_is_synced_again(fleet, tmp_path):
    odd = '-a "b"\n\udcff'
    here = write(tmp_path / "here", {odd: "1", "file": "1", "dir/a": "1", "tool": ""})
    git(here, "init", "-qb", "main", "--object-format=sha256"), commit(here, "First")
    space, there = synced(fleet, here)
    commit(write(here, {"later": ""}), "Second"), space.sync()
    (there / "file").unlink(), commit(write(there, {"file/in": "2"}), "Fix")
    (there / "dir/a").unlink(), (there / "dir").rmdir(), (there / "dir").symlink_to("file")
    write(there, {odd: "2"}), (there / "tool").chmod(0o755)
    space.apply(here, branch="fix")
    assert git(here, "rev-parse", "fix~2") == git(here, "rev-parse", "main")
    git(here, "checkout", "fix")
    assert snapshot(here) == snapshot(there)


@pytest.mark.slow
def test_other_branches_and_stashes_are_named_and_can_be_fetched(fleet, cli, tmp_path):
    here = repository(tmp_path / "here", {"a": "1", "b": "1"})
    space, there = synced(fleet, here)
    git(there, "checkout", "-b", "feature")
    feature = commit(write(there, {"a": "2"}), "Feature")
    git(there, "checkout", "--orphan", "pages"), git(there, "rm", "-rf", ".")
    pages = commit(write(there, {"index": ""}), "Pages")
    git(there, "checkout", "main"), git(write(there, {"b": "2", "new": "2"}), "stash", "-u")

    def apply(*options):
        return cli("apply", space.name, *options, cwd=here)

    for options in ((), ("--branch", "fix"), ("--branch", "fix")):
        said = apply(*options).stderr.decode()
        assert "commits on 'feature', 'pages', 'stash@{0}'" in said
        assert "every change" not in said
    write(there, {"b": "uncommitted"})
    report = json.loads(apply("--branch", "feature", "--json").stdout)
    assert (report["changed"], report["not_fetched"]) == (["a"], ["pages", "stash@{0}"])
    assert space.apply(here, branch="site", source="pages") == ["index"]
    assert git(here, "rev-parse", "feature", "site").split() == [feature, pages]
    assert b"changes to 'b'" in apply("--branch", "kept", "--from", "stash@{0}").stderr
    assert apply("--branch", "fix").stderr == b""
    git(here, "stash", "apply", "kept")
    assert [(here / name).read_text() for name in ("b", "new")] == ["2", "2"]
    with pytest.raises(RequestRefused, match="no branch, tag or stash 'featur'; --from takes 'fea"):
        space.apply(here, branch="x", source="featur")
    with pytest.raises(InvalidInput, match="give --branch too"):
        space.apply(here, source="feature")


@pytest.mark.slow
def test_commits_that_do_not_stand_on_the_synced_one_keep_their_ids(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "1", "b": "1"})
    commit(write(here, {"a": "2"}), "Second")
    space, there = synced(fleet, here)
    git(write(there, {"a": "3"}), "commit", "--amend", "-am", "Amended")
    space.apply(here, branch="fix")
    assert git(here, "rev-parse", "fix") == git(there, "rev-parse", "HEAD")


@pytest.mark.slow
def test_partial_clone_with_an_excluded_file_and_a_merge_of_main(fleet, tmp_path):
    origin = repository(tmp_path / "origin", {"a": "1", "key": "1"})
    git(origin, "config", "uploadpack.allowFilter", "true"), git(origin, "branch", "topic")
    main = commit(write(origin, {"b": "1"}), "Later")
    here = tmp_path / "here"
    git(tmp_path, "clone", "--filter=blob:none", "-b", "topic", origin.as_uri(), here)
    space = fleet.workspace(tmp_path.name, sync=here, exclude="key")
    there = Path(space.status().path)
    commit(write(there, {"a": "2"}), "Fix"), git(there, "merge", "origin/main", "-m", "Merge")
    assert space.apply(branch="fix") == ["a", "b"]
    assert git(here, "rev-parse", "fix", "fix^2").split() == [git(there, "rev-parse", "HEAD"), main]
    git(here, "fsck"), space.remove()


@pytest.mark.parametrize("sandbox", [False, True])
def test_work_in_worktrees_and_nested_repositories_is_not_removed(fleet, tmp_path, sandbox):
    here = repository(tmp_path / "here", {"a": "1", ".gitignore": ".trees/\n"})
    space = fleet.workspace(tmp_path.name, sync=here, sandbox=sandbox)
    commit_all = "git add .; git -c user.name=n -c user.email=n@n commit -qm work"
    space.run(
        "git worktree add -q .trees/x; git worktree add -q .trees/clean; echo 2 > .trees/x/a; "
        f"git init -q -b main deep/lib; cd deep/lib; mkdir d; touch d/l; {commit_all}; "
        f"git checkout -qb other; touch w; {commit_all}; git checkout -q main",
        check=True,
    )
    space.apply()
    with pytest.raises(RequestRefused, match=r"repository '\.trees/x', 'deep/lib' \("):
        space.remove()
    space.run("git -C .trees/x checkout a; git -C deep/lib branch -D other", check=True)
    space.remove()


def test_folder_that_ignores_all_of_itself_is_refused(fleet, tmp_path):
    write(tmp_path, {".gitignore": "*\n", "p.whl": ""})
    with pytest.raises(InvalidInput, match="add --include"):
        fleet.run("ls", sync=tmp_path)
    assert fleet.run("ls", sync=tmp_path, include="*").stdout == b"p.whl\n"


def test_ignore_rules_above_a_synced_subfolder_hold_for_diff(fleet, tmp_path):
    here = repository(tmp_path / "here", {"app/a": "1", ".gitignore": "*.o\n/app/out\n"})
    space, there = synced(fleet, here / "app")
    write(there, {"built.o": "", "out/x": ""})
    assert space.diff() == b""
