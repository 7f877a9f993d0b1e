"""A file that vanishes, changes or cannot be read does not keep the others from being used."""

import io
import os
import random
import subprocess

import pytest

from farhand import RequestRefused
from farhand_protocol.archive.copying import write_folder
from farhand_protocol.archive.live_folder import pack_live_folder
from farhand_protocol.model.units import MIB
from tests.support.cluster import Cli, child
from tests.support.servers import FARHAND
from tests.support.waiting import wait_for_output
from tests.workspaces.changes_support import repository

ROUNDS = 8
# Root can read every file, unless it gives up these capabilities.
PLAIN = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] * (os.getuid() == 0)


@pytest.fixture
def space(fleet, key):
    yield (space := fleet.workspace(key))
    space.remove(force=True)


def lasting(folder):
    return {it.name: it.read_text() for it in folder.iterdir() if not it.name.startswith("tmp")}


@pytest.mark.slow
def test_cp_leaves_out_what_vanishes(space, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("a", "z"):
        (source / name).write_text(name)
    with subprocess.Popen(child("churns", source), stdout=subprocess.PIPE) as churning:
        try:
            churning.stdout.readline()
            for number in range(ROUNDS):
                space.upload(source, f"up{number}")
                assert space.read(f"up{number}/z") == b"z"
        finally:
            churning.kill()
    space.run("rm -rf up0/tmp*", check=True)
    wait_for_output(job := space.submit(child("churns", "up0")), b"armed")
    for number in range(ROUNDS):
        space.download("up0", copy := tmp_path / f"down{number}")
        assert lasting(copy) == {"a": "a", "z": "z"}
    assert job.status().state == "running"


@pytest.mark.slow
def test_diff_apply_and_the_check_before_removal_leave_out_what_vanishes(fleet, key, tmp_path):
    folder = repository(tmp_path / "repository", {"file": "old\n"})
    space = fleet.workspace(key, sync=folder)
    space.write("file", "new\n")
    wait_for_output(job := space.submit(child("churns", ".")), b"armed")
    for number in range(ROUNDS):
        assert b"-old\n+new\n" in space.diff()
        with pytest.raises(RequestRefused, match="has work that was never applied"):
            space.remove()
        if number == ROUNDS - 1:
            assert "file" in space.apply()
    assert ((folder / "file").read_text(), job.status().state) == ("new\n", "running")
    space.remove(force=True)


def test_cp_names_what_it_cannot_read_after_it_has_copied_the_rest(cluster, tmp_path):
    cluster.worker(program=[*PLAIN, *FARHAND])
    cli = Cli(cluster, [*PLAIN, *FARHAND], FARHAND_URL=cluster.url)
    fill = "mkdir out out/closed; cd out; echo a > a; echo z > z; touch m; chmod 0 m closed"
    subprocess.run(fill, shell=True, cwd=tmp_path, check=True)
    (space := cluster.fleet.workspace("w")).run(fill, check=True)
    for arguments in (("out", "w:up"), ("w:out", "down")):
        done = cli("cp", *arguments, cwd=tmp_path)
        assert done.returncode == 125
        assert b"except 'closed' (Permission denied), 'm' (Permission denied)" in done.stderr
    assert (space.list("up"), lasting(tmp_path / "down")) == (["a", "z"], {"a": "a\n", "z": "z\n"})
    space.run("rmdir out/closed", check=True)
    with pytest.raises(RequestRefused, match=r"out/m.*Permission denied"):
        space.diff()  # A patch without it would pass for all the work.


def test_cp_names_what_it_cannot_write_after_it_has_copied_the_rest(space, tmp_path):
    for name in ("a", "m", "z"):
        (tmp_path / name).write_text(name)
    space.run("mkdir m", check=True)
    with pytest.raises(RequestRefused, match=r"except 'm' \(cannot be written: Is a directory\)"):
        space.upload(f"{tmp_path}/.")
    assert space.list() == ["a", "m", "z"]
    (tmp_path / "z").unlink()
    with pytest.raises(RequestRefused, match=r"except 'm' \(cannot be written"):
        space.download(".", tmp_path)
    assert (tmp_path / "z").read_text() == "z"


@pytest.mark.parametrize("sizes", [[20], [20, 14, 8], [40]], ids=["once", "always", "grows"])
def test_file_whose_size_changes_while_it_is_read(tmp_path, sizes):
    (source := tmp_path / "source").mkdir()
    (source / "m").write_bytes(data := random.Random(1).randbytes(26 * MIB))
    for name in ("a", "z"):
        (source / name).write_text(name)

    class Archive(io.BytesIO):
        """Resizes the file once in each try, when some of it has been written."""

        left, is_due = sizes.copy(), True

        def write(self, piece):
            if self.is_due and self.left and self.tell() > MIB:
                os.truncate(source / "m", self.left.pop(0) * MIB)
                self.is_due = False
            return super().write(piece)

        def truncate(self, size):
            self.is_due = True
            return super().truncate(size)

    missed = pack_live_folder(str(source), archive := Archive())
    copy = tmp_path / "copy"
    assert write_folder(archive, str(copy)) == []
    if len(sizes) > 1:
        assert missed == ["'m' (it keeps changing size)"]
    else:
        assert (missed, (copy / "m").read_bytes() == data[: sizes[0] * MIB]) == ([], True)
        (copy / "m").unlink()
    assert lasting(copy) == {"a": "a", "z": "z"}
