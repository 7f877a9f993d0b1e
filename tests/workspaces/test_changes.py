"""`diff`, and `apply` into a folder."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryFile

import pytest

from farhand import FarhandError, InvalidInput, RequestRefused
from farhand.aio.workspaces.changes.merging import plan_merge
from farhand.aio.workspaces.changes.receiving import check_export, read_blobs
from farhand.aio.workspaces.changes.writing import write_all
from farhand_protocol.changes.export import FILE, LINK, Change, Export, Version
from farhand_protocol.changes.git import scratch_git
from tests.support.cluster import also_sandboxed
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

ODD = 'a "b"\n\\ é \udcff*'
NEW = Version.of(FILE, b"new")


def test_every_kind_of_change_comes_back_as_a_patch_and_by_apply(fleet, tmp_path):
    files = {"text": LINES, "gone/x": "x", "binary": b"\0\1", "tool": "", "file": "f", "dir/a": "a"}
    files |= {ODD: "odd\n", "crlf": "a\r\nb\r\n", ".gitattributes": "* text=auto -diff\n"}
    here = repository(tmp_path / "here", files | {"tracked.log": "1"})
    write(here, {".gitignore": "*.log\n", "dirty": "mine"})
    space, there = synced(fleet, here)
    assert space.diff() == b""
    edit(there / "text", "line 3\n", "three\n")
    shutil.rmtree(there / "gone"), shutil.rmtree(there / "dir"), (there / "file").unlink()
    write(there, {"binary": b"\0\2", ODD: "even\n", "crlf": "a\r\nc\r\n", "file/in": "", "dir": ""})
    write(there, {"tracked.log": "2", "forced.log": "3", "ignored.log": "4"})
    (there / "tool").chmod(0o755), (there / "link").symlink_to("text")
    repository(there / "nested", {"n": "n", ".gitignore": "o\n", "o": "ignored"})
    git(there, "add", "-f", "forced.log", "text")
    git(there, "commit", "-qm", "Some")
    wanted = snapshot(there)
    del wanted["ignored.log"], wanted["nested/o"]
    indexes = [(each / ".git/index").read_bytes() for each in (here, there)]

    copy = shutil.copytree(here, tmp_path / "copy", ignore=shutil.ignore_patterns(".git"))
    git(copy, "apply", input=(patch := space.diff()))
    assert snapshot(copy) == wanted
    assert b"+three" in patch
    before = snapshot(here)
    changed = space.apply(here / "dir")
    assert snapshot(here) == wanted
    assert changed == sorted(k for k in before | wanted if before.get(k) != wanted.get(k))
    assert not (here / "gone").exists()
    assert space.apply(here) == []
    assert indexes == [(each / ".git/index").read_bytes() for each in (here, there)]


@pytest.mark.slow
def test_verbs_on_a_workspace_that_was_never_synced(fleet, cli, tmp_path):
    space, there = synced(fleet, None)
    write(there, {"a/x": "1\n", "b": "2\n", ".gitignore": "out\n", "out": ""})
    assert cli("diff", space.name, "--stat", "a").stdout.startswith(b" a/x | 1 +\n 1 file changed")
    assert "+2\n" in json.loads(cli("diff", space.name, "--json").stdout)["diff"]
    # A repository that only happens to lie around the folder does not draw the files to its top.
    here = repository(tmp_path / "home", {"sub/keep": ""}) / "sub"
    done = cli("apply", space.name, "--json", cwd=here)
    assert json.loads(done.stdout)["changed"] == [".gitignore", "a/x", "b"]
    assert (here / "a/x").read_text() == "1\n"
    done = cli("apply", space.name, cwd=here, env={"PATH": "/nowhere"})
    assert (done.returncode, b"git is needed on this machine" in done.stderr) == (125, True)
    with pytest.raises(InvalidInput, match="leaves the workspace"):
        space.diff(["a/../../b"])
    with pytest.raises(InvalidInput, match="not a directory"):
        space.apply(tmp_path / "missing")


@pytest.mark.slow
@also_sandboxed
def test_what_a_job_changes_comes_back_as_a_patch_a_branch_and_by_apply(fleet, tmp_path, key):
    here = repository(tmp_path / "here", {"text": LINES, "gone": "x", ODD: "odd"})
    space = fleet.workspace(key, sync=here)
    space.run(
        """set -e; git rm -q gone; git -c user.name=A -c user.email=a@example.com commit -qm Fix
        sed -i 's/line 3$/three/' text; echo even > a*; ln -s text link""",
        check=True,
    )
    write(here, {"mine": "new"})
    space.sync()
    assert b"+three" in space.diff()
    space.apply(here, branch="fix")
    assert "Fix" in git(here, "log", "--format=%s", "fix").splitlines()
    assert space.apply(here) == [ODD, "gone", "link", "text"]
    assert snapshot(here) == snapshot(Path(space.status().path))


def test_no_edit_is_lost_silently(fleet, tmp_path):
    names = ["merges", "overlaps", "deleted-here", "deleted-there", "folder/a"]
    here = repository(tmp_path / "here", dict.fromkeys(names, LINES) | {"binary": b"\0"})
    space, there = synced(fleet, here)
    shutil.rmtree(there / "folder"), (there / "deleted-there").unlink()
    write(there, dict.fromkeys(["secret", "untracked", "folder", "linked/x", "fine"], "theirs"))
    for name in ("merges", "overlaps", "deleted-here"):
        edit(there / name, "line 1\n", "theirs\n")
    write(there, {"binary": b"\0theirs"})
    edit(here / "merges", "line 18\n", "ours\n")
    commit(here, "Move on")
    (
        edit(here / "overlaps", "line 1\n", "ours\n"),
        edit(here / "deleted-there", "line 1\n", "ours\n"),
    )
    write(here, dict.fromkeys(["secret", "untracked", "folder/b"], "ours") | {"binary": b"\0ours"})
    write(here, {".git/info/exclude": "secret\n"})
    (here / "deleted-here").unlink()
    (outside := tmp_path / "outside").mkdir(), (here / "linked").symlink_to(outside)

    before = snapshot(here)
    with pytest.raises(RequestRefused) as refused:
        space.apply(here)
    conflicts = "binary deleted-here deleted-there folder/b linked overlaps secret untracked"
    assert f"in: {', '.join(map(repr, conflicts.split()))} (" in str(refused.value)
    assert (snapshot(here), snapshot(outside)) == (before, {})

    git(here, "checkout", "."), git(here, "clean", "-qfdx")
    space.apply(here)
    both = LINES.replace("line 1\n", "theirs\n").replace("line 18\n", "ours\n")
    assert (here / "merges").read_text() == both


def test_workspace_can_go_on_after_an_apply(fleet, tmp_path):
    here = write(tmp_path / "here", {"a": LINES, "b": LINES})
    (here / "a").chmod(0o600)
    space, there = synced(fleet, here)
    edit(here / "a", "line 18\n", "ours\n")
    edit(there / "a", "line 1\n", "first\n"), write(there, {"b": "first", "c": "first"})
    assert space.apply(here) == ["a", "b", "c"]
    edit(there / "a", "first", "second"), write(there, {"b": LINES}), (there / "c").unlink()
    assert space.apply(here) == ["a", "b", "c"]
    merged = LINES.replace("line 1\n", "second\n").replace("line 18\n", "ours\n").encode()
    assert snapshot(here) == {"a": (merged, False), "b": (LINES.encode(), False)}
    assert (here / "a").stat().st_mode & 0o777 == 0o600
    write(here, {"a": LINES})  # What the caller has thrown away can be had again.
    assert space.apply(here) == ["a"]


def test_workspace_can_take_back_an_applied_edit_in_a_file_that_was_edited_since(fleet, tmp_path):
    space, there = synced(fleet, here := write(tmp_path / "here", {"a": LINES}))
    edit(there / "a", "line 1\n", "mistake\n"), space.apply(here)
    edit(here / "a", "line 18\n", "ours\n"), write(there, {"a": LINES})
    assert space.apply(here) == ["a"]
    assert (here / "a").read_text() == LINES.replace("line 18\n", "ours\n")


@pytest.mark.slow
def test_without_a_repository_only_the_synced_folder_or_a_copy_is_written(fleet, tmp_path):
    here = write(tmp_path / "here", {"a": "1", "b": "1", "sub/a": "1", "sub/b": "1"})
    space, there = synced(fleet, here)
    write(there, {"new": "2"})
    copy = shutil.copytree(here, tmp_path / "copy")
    for wrong in (copy / "sub", tmp_path, repository(tmp_path / "unrelated", {"a": "1"})):
        before = snapshot(tmp_path)
        with pytest.raises(RequestRefused, match="is not the folder that was synced"):
            space.apply(wrong)
        assert snapshot(tmp_path) == before
    (empty := tmp_path / "empty").mkdir()
    assert space.apply(here / "sub") == space.apply(copy) == space.apply(empty) == ["new"]
    assert snapshot(here) == snapshot(copy) == snapshot(there)


@pytest.mark.slow
def test_diff_of_a_path_that_matches_nothing_says_so(fleet, cli, tmp_path):
    here = write(tmp_path / "here", {"same/a": "1", "gone/a": "1", ".gitignore": "out\n"})
    space, there = synced(fleet, here)
    shutil.rmtree(write(there, {"new/b.py": "2", "out": ""}) / "gone")
    assert space.diff(["same", "./same/a", "s*/a", "same/"]) == b""
    assert space.diff(["gone", "*.py"]) == space.diff([".", ":!absent"]) == space.diff() != b""
    done = cli("diff", space.name, "new", "s2")
    assert (done.returncode, done.stdout) == (125, b"")
    assert b"the path 's2' matches nothing" in done.stderr
    with pytest.raises(RequestRefused, match="since it is ignored"):
        space.diff("out")


def test_submodule_comes_back_into_its_folder_but_not_onto_a_branch(fleet, tmp_path):
    library = repository(tmp_path / "library", {"code": "1", ".gitignore": "*.o\n"})
    here = repository(tmp_path / "here", {"top": "1"})
    git(here, "-c", "protocol.file.allow=always", "submodule", "add", library, "lib")
    commit(here, "Add the library")
    space, there = synced(fleet, here)
    write(there, {"top": "2", "lib/code": "2", "lib/new": "2", "lib/built.o": ""})
    with pytest.raises(RequestRefused, match="inside a submodule: 'lib/code', 'lib/new'"):
        space.apply(here, branch="fix")
    assert space.apply(here / "lib") == ["lib/code", "lib/new", "top"]
    assert (here / "top").read_text() == "2"


@pytest.mark.slow
def test_nothing_that_a_workspace_configures_is_run(fleet, tmp_path):
    here = repository(tmp_path / "here", {"a": "1"})
    space, there = synced(fleet, here)
    write(there, {"a": "2", ".gitattributes": "* filter=x diff=x merge=x\n"})
    commit(there, "Change"), write(there, {"a": "3"})
    for setting in ("core.fsmonitor", "filter.x.clean", "diff.x.textconv", "diff.external"):
        git(there, "config", setting, f"touch {tmp_path}/ran #")
    assert b"+3" in space.diff()
    assert space.apply(here, branch="fix") == space.apply(here) == [".gitattributes", "a"]
    assert not (tmp_path / "ran").exists()
    write(there, {"git~1/config": ""})
    with pytest.raises(RequestRefused, match=r"into \.git: 'git~1/config'"):
        space.apply(here)


def export_of(*changes, prefix=b""):
    return Export("id", list(changes), prefix, None, False)


@pytest.mark.parametrize(
    "path",
    [
        *(
            "../x",
            "/x",
            "a//b",
            "",
            "a/./b",
            "a\0",
            ".git/config",
            "a/.GiT",
            ".git. /x",
            ".g\u200cit/x",
        ),
        *("GIT~1/x", "a\\.git\\x", ".git::$INDEX_ALLOCATION/x"),
    ],
)
def test_path_that_leaves_the_folder_is_refused(path):
    with pytest.raises(RequestRefused, match="lead out"):
        check_export(export_of(Change(path.encode(), None, NEW)))
    with pytest.raises(RequestRefused, match="lead out"):
        check_export(export_of(prefix=path.encode() + b"/"))


def test_file_below_a_new_link_is_refused():
    link = Change(b"a", None, Version.of(LINK, b".."))
    with pytest.raises(RequestRefused, match="no possible folder"):
        check_export(export_of(link, Change(b"a/x", None, NEW)))


def test_blobs_are_checked():
    export = export_of(Change(b"a", None, NEW))
    with scratch_git("here") as source:
        source("hash-object", "-w", "--stdin", stdin=b"new")
        good = source("pack-objects", "--stdout", stdin=f"{NEW.blob}\n".encode())
        empty = source("pack-objects", "--stdout")
    cases = [(good[:-1], 9, "index-pack"), (empty, 9, "lacks"), (good, 2, "FARHAND_MAX_COLLECT")]
    for data, limit, cause in cases:
        with scratch_git("here") as scratch, TemporaryFile() as pack:
            pack.write(data), pack.seek(0)
            with pytest.raises(FarhandError, match=cause):
                read_blobs(scratch, pack, export, limit)


@pytest.mark.parametrize("late", ["z-edited", "z-made"])
def test_edit_during_an_apply_undoes_it(tmp_path, late):
    write(tmp_path, {"a": "old", "dir/x": "old", "z-edited": "old"})
    old = Version.of(FILE, b"old")
    changes = [Change(b"a", old, None), Change(b"a/in", None, NEW), Change(b"dir", None, NEW)]
    changes += [Change(b"dir/x", old, None), Change(b"z-edited", old, NEW)]
    with scratch_git("here") as scratch:
        changes.append(Change(b"z-made", None, NEW))
        plan = plan_merge(scratch, tmp_path, changes, {NEW.blob: b"new"})
    before = snapshot(write(tmp_path, {late: "meanwhile"}))
    with pytest.raises(RequestRefused, match=late):
        write_all(tmp_path, plan.writes)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_worker_without_git_says_so(cluster):
    cluster.worker(env={"PATH": "/nowhere"})
    with pytest.raises(RequestRefused, match="git is needed on the worker"):
        cluster.fleet.workspace("w").diff()
    for verb in ("diff", "apply"):  # A mistyped name makes no workspace.
        assert cluster.cli(verb, "mistyped", cwd=cluster.folder).returncode == 125
    assert [each.name for each in cluster.fleet.workspaces()] == ["w"]
