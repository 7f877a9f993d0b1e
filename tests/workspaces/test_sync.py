"""Syncing a folder into a workspace, for the first time and again."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from farhand import FarhandError, InvalidInput
from tests.support.namespaces import in_namespace, needs

LONG_AGO = 10**18


@pytest.fixture
def here(tmp_path):
    return write(tmp_path / "here", {"a": "1", "b": "1", "dir/c": "1"})


@pytest.fixture
def space(fleet, here):
    yield (space := fleet.workspace(uuid.uuid4().hex, sync=here))
    space.remove(force=True)


@pytest.fixture
def there(space):
    return Path(space.status().path)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def test_only_the_callers_changes_arrive_and_the_workers_stay(space, here, there):
    untouched = (there / "a").stat()
    assert untouched.st_mtime_ns == (here / "a").stat().st_mtime_ns
    write(there, {"made": "x", "b": "worker"})
    odd = os.fsdecode(b"sp ace\n\xff")
    write(here, {odd: "2", "tool": ""})
    (here / "tool").chmod(0o750)
    (here / "a").touch(), (here / "b").touch(), (here / "empty").mkdir()
    (here / "link").symlink_to("/nowhere")
    shutil.rmtree(here / "dir")
    space.sync()
    assert contents(there) == {"a": b"1", "b": b"worker", "made": b"x", odd: b"2", "tool": b""}
    assert (there / "a").stat().st_ctime_ns == untouched.st_ctime_ns
    assert (there / "tool").stat().st_mode & 0o777 == 0o750
    assert os.readlink(there / "link") == "/nowhere"
    assert [path.name for path in there.iterdir() if path.is_dir()] == ["empty"]


def test_no_edit_is_lost_silently_by_a_sync(space, here, there):
    write(here, {"a": "caller", "dir/c": "caller", "both": "caller", "fine": "2", "x/y": "2"})
    (here / "b").unlink()
    write(there, {"a": "worker", "b": "worker", "both/inner": "worker", "x": "worker"})
    (there / "dir/c").unlink()
    before = contents(there), contents(there.parent / "baseline")
    with pytest.raises(FarhandError, match="both sides changed 'a', 'b', 'both', 'dir/c', 'x';"):
        space.sync()
    assert (contents(there), contents(there.parent / "baseline")) == before
    space.sync(force=True)
    assert contents(there) == contents(here)


def test_same_change_on_both_sides_is_no_conflict(space, here, there):
    for root in (here, there):
        (root / "a").unlink(), (root / "b").unlink()
        write(root, {"a/inner": "2", "dir/c": "2", "new": "2"})
    space.sync()
    write(here, {"dir/c": "3"})
    space.sync()
    assert contents(there) == contents(here)


def test_sync_goes_on_from_what_was_applied(space, here, there):
    write(here, {"a": "1\n2\n3\n4\n"})
    space.sync()
    write(here, {"a": "caller\n2\n3\n4\n"})
    write(there, {"a": "1\n2\n3\nworker\n", "b": "2"})
    (there / "dir/c").unlink()
    space.apply(here)
    write(there, {"b": "3", "dir/c": "again"})
    space.sync()
    assert contents(there) == {"a": b"caller\n2\n3\nworker\n", "b": b"3", "dir/c": b"again"}


def test_file_and_folder_change_places_unless_the_worker_put_something_there(space, here, there):
    (here / "a").unlink(), shutil.rmtree(here / "dir")
    write(here, {"a/inner": "2", "dir": "2"})
    write(there, {"dir/made": "x"})
    with pytest.raises(FarhandError, match="changed 'dir';"):
        space.sync()
    (there / "dir/made").unlink()
    space.sync()
    assert contents(there) == contents(here)


def test_nothing_is_written_through_a_link(space, here, there, tmp_path):
    shutil.move(there / "dir", outside := tmp_path / "outside")
    (there / "dir").symlink_to(outside)
    (there / "a").unlink(), (there / "a").symlink_to(outside / "c")
    write(here, {"dir/c": "2", "dir/new": "2", "a": "2"})
    with pytest.raises(FarhandError, match="changed 'a', 'dir', 'dir/c';"):
        space.sync()
    space.sync(force=True)
    assert (contents(outside), contents(there)) == ({"c": b"1"}, contents(here))


def test_edit_that_keeps_size_and_time_is_seen(space, here, there):
    found = (here / "a").stat()
    write(here, {"a": "2"})
    os.utime(here / "a", ns=(found.st_atime_ns, found.st_mtime_ns))
    space.sync()
    assert (there / "a").read_text() == "2"
    assert (there / "a").stat().st_mtime_ns > found.st_mtime_ns


def test_file_keeps_its_time_unless_something_was_built_since(space, here, there):
    os.utime(write(here, {"old": ""}) / "old", ns=(LONG_AGO, LONG_AGO))
    space.sync()
    assert (there / "old").stat().st_mtime_ns == LONG_AGO
    write(here, {"a": "2"})
    write(there, {"built": "from the first a"})
    space.sync()
    assert (there / "a").stat().st_mtime_ns > (there / "built").stat().st_mtime_ns


def test_excluded_file_is_neither_sent_nor_deleted(fleet, space, here, there):
    write(here, {"a": "2", "b": "2"})
    done = fleet.run("cat a b dir/c", workspace=space.name, sync=here, exclude=["a", "dir"])
    assert done.stdout == b"121"


def test_limit_counts_only_what_is_sent_and_past_it_nothing_changes(cli, space, here, there):
    (here / "large").write_bytes(os.urandom(50_000))
    write(here, {"a": "2"})
    run = ("run", "-w", space.name, "--sync", str(here), "cat", "a")
    refused = cli(*run, env={"FARHAND_MAX_SYNC": "10k"})
    assert b"FARHAND_MAX_SYNC" in refused.stderr
    assert contents(there) == {"a": b"1", "b": b"1", "dir/c": b"1"}
    space.sync()
    assert cli(*run, env={"FARHAND_MAX_SYNC": "10k"}).stdout == b"2"


@needs()
def test_full_disk_changes_nothing(cluster, here, tmp_path):
    (data := tmp_path / "data").mkdir()
    small_disk = in_namespace(f"mount -t tmpfs -o size=2m tmpfs {data}")
    cluster.worker("--data", str(data), prefix=small_disk)
    space = cluster.fleet.workspace("w", sync=here)
    write(here, {"a": "2", "large": "x" * 3_000_000})
    with pytest.raises(FarhandError, match="No space left"):
        space.sync()
    left = space.run("ls -I index .. .; cat a").stdout
    assert left.split() == b".: a b dir ..: baseline files 1".split()
    (here / "large").unlink()
    space.sync()
    assert space.read("a") == b"2"


@pytest.mark.slow
def test_worker_needs_git_only_for_a_repository(cluster, here):
    cluster.worker(env={"PATH": "/nowhere"})
    space = cluster.fleet.workspace("w", sync=here)
    subprocess.run(["git", "init", "-q", here], check=True)
    with pytest.raises(FarhandError, match="has no git on PATH"):
        space.sync()


def test_batch_makes_its_workspace_on_first_use(cli, fleet, here):
    name = uuid.uuid4().hex
    done = cli("map", "-w", name, "--sync", str(here), "cat", stdin=None, input=b"dir/c\n")
    assert (done.returncode, done.stdout.strip()[-1:]) == (0, b"1")
    assert fleet.run("cat a", workspace=name).stdout == b"1"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"git_depth": 5}, "needs the top folder of a repository"),
        ({"git_depth": -1, "workspace": "unmade"}, "0 or more, or all"),
        ({"timeout": "soon", "workspace": "unmade"}, "soon"),
        ({"sync": "/no/such/folder", "workspace": "unmade"}, "not a directory"),
    ],
)
def test_refused_job_leaves_no_workspace(fleet, here, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        fleet.run("true", **{"sync": here} | options)
    assert "unmade" not in [each.name for each in fleet.workspaces()]
