"""Reading, writing and copying a workspace's files."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand import FarhandError, InvalidInput, RequestRefused
from tests.support.cluster import also_sandboxed
from tests.support.waiting import wait_for_output

MIB = 2**20


@pytest.fixture
def space(fleet, key):
    yield (space := fleet.workspace(key))
    space.remove(force=True)


def test_write_read_and_list(space):
    name = b"a b/-\xff\n"
    space.write(name, "é")
    assert space.read(name) == "é".encode()
    assert space.list("a b") == [os.fsdecode(b"-\xff\n")]
    space.run("touch empty; chmod 750 empty; ln -s empty link", check=True)
    assert space.read("empty") == b""
    space.write("link", b"new")
    assert space.read("link") == b"new"
    assert space.run("stat -c '%a %s' empty").stdout == b"750 3\n"


@pytest.mark.slow
def test_file_larger_than_the_kept_output(space):
    data = random.Random(1).randbytes(20 * MIB)
    space.write("big", data)
    assert space.read("big") == data


def test_job_never_sees_half_a_write(space):
    space.write("file", b"old")
    look = "until [ $(stat -c %s file) != 3 ]; do ls -A | grep -vx file; done; stat -c %s file"
    job = space.submit(look)
    space.write("file", bytes(4 * MIB))
    assert job.wait().stdout == b"%d\n" % (4 * MIB)


@also_sandboxed
@pytest.mark.parametrize("how", ["write", "upload"])
def test_file_that_is_on_its_way_has_no_name_in_the_workspace(space, tmp_path, how):
    (source := tmp_path / "source").write_bytes(data := bytes(8 * MIB))
    job = space.submit("echo armed; until [ -e file ]; do find . -type f -printf '%s\\n'; done")
    wait_for_output(job, b"armed")
    space.write("file", data) if how == "write" else space.upload(source, "file")
    assert set(job.wait().stdout.split()) <= {b"armed", b"%d" % len(data)}


@pytest.mark.parametrize("path", ["/etc/hostname", "..", "a/../../baseline", "nul\0"])
def test_path_that_leaves_is_refused(space, path, tmp_path):
    for call in (
        lambda: space.read(path),
        lambda: space.write(path, b""),
        lambda: space.list(path),
        lambda: space.upload(tmp_path, path),
        lambda: space.download(path, tmp_path),
    ):
        with pytest.raises(InvalidInput):
            call()


def test_link_that_leaves_is_refused(space, tmp_path):
    (tmp_path / "outside").write_text("kept")
    space.run(f"ln -s {tmp_path} folder; ln -s {tmp_path}/outside file", check=True)
    for call in (
        lambda: space.read("folder/outside"),
        lambda: space.read("file"),
        lambda: space.write("file", b""),
        lambda: space.upload(__file__, "folder"),
    ):
        with pytest.raises(RequestRefused, match="leads out of the workspace"):
            call()
    assert [each.read_text() for each in tmp_path.iterdir()] == ["kept"]


def test_what_cannot_be_read_says_why(space):
    space.run("mkfifo pipe", check=True)
    causes = {"missing": "No such file", ".": "is a folder", "pipe": "neither a file"}
    for path, cause in causes.items():
        with pytest.raises(RequestRefused, match=cause):
            space.read(path)


@pytest.mark.slow
def test_folders_are_copied_as_by_cp(space, tmp_path):
    (source := tmp_path / "src" / "empty").mkdir(parents=True)
    (tool := source.with_name("tool")).write_bytes(data := random.Random(2).randbytes(3 * MIB))
    tool.chmod(0o755)
    source.with_name("link").symlink_to("tool")
    space.upload(source.parent, "new")
    space.upload(source.parent, "new")
    assert space.list("new") == ["empty", "link", "src", "tool"]
    (back := tmp_path / "back").mkdir()
    for _ in range(2):
        space.download("new/src/.", back)
    assert sorted(os.listdir(back)) == ["empty", "link", "tool"]
    assert (os.readlink(back / "link"), (back / "tool").read_bytes()) == ("tool", data)
    assert os.access(back / "tool", os.X_OK)


def test_download_writes_through_no_link(space, tmp_path):
    space.run("mkdir -p out/sub; echo new > out/sub/file", check=True)
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("kept")
    (target := tmp_path / "target").mkdir()
    for name in ("out", "sub"):
        (target / name).symlink_to(outside)
    for source in ("out", "out/."):
        with pytest.raises(FarhandError, match="link"):
            space.download(source, target)
    (target / "file").symlink_to(outside / "file")
    space.download("out/sub/file", target)
    assert (target / "file").read_text() == "new\n"
    assert [each.read_text() for each in outside.iterdir()] == ["kept"]


def test_shell_text_of_many_mib(space):
    text = f"wc -c <<'END'\n{'x' * 5 * MIB}\nEND\ncat; exit 3"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda data: space.run(text, input=data), "ab"))
    assert [(each.returncode, each.stdout.split()) for each in results] == [
        (3, [b"%d" % (5 * MIB + 1), letter]) for letter in (b"a", b"b")
    ]
    assert space.run(["ls", "-A", "../scripts"], check=True).stdout == b""
    retried = space.run(f"# {'x' * MIB}\n[ $FARHAND_ATTEMPT = 2 ]", retries=1)
    assert (retried.state, retried.status.attempt) == ("succeeded", 2)


@pytest.mark.slow
@also_sandboxed
def test_cp(space, cli, tmp_path):
    (tmp_path / "a:b").write_text("text")
    done = cli("cp", "./a:b", f"{space.name}:docs/", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["name"] == space.name
    assert cli("cp", f"{space.name}:docs", "copy", cwd=tmp_path).returncode == 0
    assert (tmp_path / "copy/a:b").read_text() == "text"
    assert b"exactly one side" in cli("cp", "a", "b").stderr
    assert b"no such workspace" in cli("cp", "unknown:a", "b").stderr
