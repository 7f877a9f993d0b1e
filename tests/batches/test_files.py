import io
import os
import random
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
import zstandard

from farhand import FarhandError, InvalidInput, Notice, RedisFull, RequestRefused
from farhand_protocol.archive.chunks import cut
from farhand_protocol.archive.unpacking import unpack
from tests.support.cluster import also_sandboxed, gate
from tests.support.waiting import until, wait_for_output, wait_for_state

MIB = 1 << 20
LISTING = "find . ! -type d | LC_ALL=C sort"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


def shipped(fleet, folder):
    result = fleet.run(LISTING, sync=folder, text=True, check=True)
    return [line.removeprefix("./") for line in result.stdout.splitlines()]


def files_in(folder):
    found = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def stored_chunks(cluster):
    return {key: cluster.redis.strlen(key) for key in cluster.redis.scan_iter("farhand:chunk:*")}


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path / "tree", {"a.txt": "a", "sub/b.txt": "b"})


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


class TestSync:
    def test_repository_ships_what_is_tracked_or_unignored(self, fleet, tree):
        write(tree, {".gitignore": "*.log\nbuild/\n", "kept.log": "", "deleted": "", "moved/x": ""})
        git(tree, "init")
        git(tree, "add", "-f", ".")
        (tree / "deleted").unlink()
        (tree / "moved").rename(tree.parent / "outside")
        (tree / "moved").symlink_to(tree.parent / "outside")
        write(tree, {"new": "", "secret.log": "", "sub/c.log": "", "build/out": ""})
        write(tree, {"nested/.gitignore": "hidden", "nested/hidden": "", "nested/n": ""})
        git(tree / "nested", "init")
        assert shipped(fleet, tree) == [
            *(".gitignore", "a.txt", "kept.log", "moved", "nested/.gitignore", "nested/n"),
            *("new", "sub/b.txt"),
        ]
        assert shipped(fleet, tree / "sub") == ["b.txt"]
        assert shipped(fleet, tree / "build") == ["out"]
        write(tree, {"conf/.gitignore": "key", "conf/key": ""})
        assert shipped(fleet, tree / "conf") == [".gitignore"]
        (tree / "sub").chmod(0o700)
        assert fleet.run("stat -c %a sub", sync=tree).stdout == b"700\n"

    def test_submodule_ships_by_its_own_rules(self, fleet, tree, tmp_path):
        library = write(tmp_path / "library", {"code": "", ".gitignore": "*.o"})
        git(library, "init")
        git(library, "add", ".")
        git(library, "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "m")
        git(tree, "init")
        for name in ("vendor/used", "vendor/unused"):
            git(tree, "-c", "protocol.file.allow=always", "submodule", "add", library, name)
        git(tree, "submodule", "deinit", "--force", "vendor/unused")
        write(tree / "vendor/used", {"new": "", "built.o": ""})
        assert shipped(fleet, tree) == [
            *(".gitmodules", "a.txt", "sub/b.txt"),
            *("vendor/used/.gitignore", "vendor/used/code", "vendor/used/new"),
        ]

    def test_broken_repository_ships_nothing(self, fleet, tree):
        write(tree, {".git": "gitdir: /nowhere"})
        with pytest.raises(InvalidInput, match="git ls-files failed"):
            fleet.submit("true", sync=tree)

    def test_modes_links_and_odd_names_arrive(self, fleet, tree):
        odd = os.fsdecode(b"-a\n$(x) \xff") + "é" * 100
        write(tree, {"run.sh": "#!/bin/sh\necho ran", odd: "odd"})
        (tree / "run.sh").chmod(0o750)
        (tree / "a.txt").chmod(0o404)
        (tree / "empty").mkdir(0o700)
        (tree / "dangling").symlink_to("/no/such")
        (tree / "link").symlink_to("sub")
        os.mkfifo(tree / "fifo")
        command = "./run.sh; stat -c %a run.sh a.txt empty; readlink dangling; cat link/* ./-a*"
        result = fleet.run(command + "; test ! -e fifo", sync=tree, check=True)
        assert result.stdout == b"ran\n750\n404\n700\n/no/such\nbodd"
        assert fleet.run("cat b.txt", sync=tree, cwd="sub").stdout == b"b"

    def test_each_job_has_a_copy_of_its_own_that_goes_with_it(self, fleet, tree):
        command = "echo x >> a.txt; cat a.txt >&2; pwd; chmod -R a-w ."
        results = list(fleet.as_completed(fleet.map([command] * 4, sync=tree), text=True))
        assert {result.stderr for result in results} == {"ax\n"}
        folders = {result.stdout.strip() for result in results}
        assert (len(folders), any(map(os.path.exists, folders))) == (4, False)

    def test_dead_worker_leaves_no_files(self, cluster, tree, scratch):
        worker = cluster.worker(env={"TMPDIR": str(scratch)})
        wait_for_output(cluster.fleet.submit("echo up; sleep 300", sync=tree), b"up")
        assert os.listdir(scratch)
        worker.process.kill()
        until(lambda: not os.listdir(scratch), "the files to go")

    @pytest.mark.slow
    def test_files_of_a_worker_that_died_with_its_keepers_are_swept(self, cluster, tree, scratch):
        cluster.worker("-q", "live", env={"TMPDIR": str(scratch)})
        cluster.fleet.run("true", sync=tree, queue="live", check=True)
        [in_use] = scratch.iterdir()
        abandoned, just_made = (write(scratch / f"farhand-files-{n}", {"f": ""}) for n in "ab")
        for folder in (in_use, abandoned):
            os.utime(folder, (0, 0))
        worker = cluster.worker(env={"TMPDIR": str(scratch)})
        cluster.fleet.run("true", sync=tree, check=True)
        worker.process.terminate()
        assert worker.process.wait() == 0  # By then its sweep has ended.
        assert [each.exists() for each in (in_use, just_made, abandoned)] == [True, True, False]

    @pytest.mark.slow
    def test_edit_uploads_little_and_a_repeat_nothing(self, cluster, tree):
        lines = [noise(20, n).hex().encode() + b"\n" for n in range(200_000)]
        write(tree, {"big": b"".join(lines)} | {f"src/{n}": noise(5000, n) for n in range(300)})
        cluster.fleet.map(["true"] * 8, sync=tree)
        first = stored_chunks(cluster)
        cluster.fleet.submit("true", sync=tree)
        assert stored_chunks(cluster) == first
        for path in tree.rglob("*"):
            path.touch()
        cluster.fleet.submit("true", sync=tree)
        assert sum(stored_chunks(cluster).values()) - sum(first.values()) < 10_000
        write(tree, {"big": b"".join([*lines[:9], b"one more line\n", *lines[9:]])})
        cluster.fleet.submit("true", sync=tree)
        added = sum(stored_chunks(cluster).values()) - sum(first.values())
        assert 0 < added < sum(first.values()) / 10

    @pytest.mark.parametrize(
        "data", [b"", b"\n" * 3 * MIB, bytes(3 * MIB), noise(3 * MIB)], ids=len
    )
    def test_chunks_are_bounded_and_make_up_the_stream(self, data):
        chunks = list(cut([data[:5], data[5:]]))
        assert b"".join(chunks) == data
        assert all(0 < len(chunk) <= MIB for chunk in chunks)

    def test_cache_is_bounded(self, cluster, tree, scratch):
        cluster.worker("--cache", "1M", env={"TMPDIR": str(scratch)})
        for seed in range(3):
            write(tree, {"big": noise(2 * MIB, seed)})
            assert cluster.fleet.run(["cat", "big"], sync=tree).stdout == noise(2 * MIB, seed)
        assert sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file()) <= MIB

    def test_too_large_a_tree_is_refused_before_upload(self, cluster, tree):
        write(tree, {"video.bin": noise(2 * MIB)})
        done = cluster.cli("run", "--sync", tree, "true", env={"FARHAND_MAX_SYNC": "1M"})
        assert done.returncode == 125
        assert b"(FARHAND_MAX_SYNC); the largest are 'video.bin' (2 MiB), " in done.stderr
        os.truncate(tree / "a.txt", 100 << 30)
        with pytest.raises(InvalidInput, match=r"'a.txt' \(100 GiB\)"):
            cluster.fleet.submit("true", sync=tree)
        assert cluster.stored_keys() == []

    def test_tree_that_redis_has_no_room_for_is_refused_and_dropped(self, cluster, tree):
        cluster.worker("--max-data", "1M")
        until(lambda: cluster.redis.exists("farhand:upkeep"))
        with pytest.raises(RedisFull, match="--max-data"):
            cluster.fleet.submit("true", sync=write(tree, {"big": noise(3 * MIB)}))
        assert (stored_chunks(cluster), cluster.redis.get("farhand:usage")) == ({}, b"0")

    def test_retry_uses_the_same_tree_and_files_go_with_their_last_job(self, cluster, tree):
        cluster.worker()
        jobs = cluster.fleet.map(["cat a.txt"] * 2, sync=tree, collect="sub")
        list(cluster.fleet.as_completed(jobs))
        jobs[0].remove()
        write(tree, {"a.txt": "changed"})
        assert len(list(cluster.redis.scan_iter("farhand:archive:*"))) == 2
        jobs[1].retry()
        assert jobs[1].wait().stdout == b"a"
        jobs[1].remove()
        assert cluster.redis.get("farhand:usage") == b"0"
        assert not [key for key in cluster.stored_keys() if "chunk" in key or "archive" in key]

    def test_upload_that_no_job_takes_expires(self, cluster, tree):
        cluster.worker()
        cluster.fleet.map([], sync=tree)
        [upload] = cluster.redis.zrange("farhand:uploads", 0, -1)
        cluster.redis.zadd("farhand:uploads", {upload: 0})
        until(lambda: not stored_chunks(cluster))

    def test_lost_tree_fails_the_job(self, cluster, tree):
        job = cluster.fleet.submit("true", sync=tree)
        cluster.redis.delete(*stored_chunks(cluster))
        cluster.worker()
        assert job.wait().reason == "sync_failed"

    @pytest.mark.slow
    def test_kill_does_not_wait_for_the_unpacking(self, cluster, tree, scratch):
        os.truncate(tree / "a.txt", 600 * MIB)
        job = cluster.fleet.submit("sleep 300", sync=tree)
        cluster.worker(env={"TMPDIR": str(scratch)})
        wait_for_state(job, "running")
        assert job.kill().state == "killed"
        assert not list(scratch.glob("*/job-*"))

    @pytest.mark.parametrize("options", [{"cwd": "/tmp"}, {"cwd": "../x"}, {"collect": "/etc/*"}])
    def test_paths_that_lead_out_are_refused(self, cluster, tree, options):
        with pytest.raises(InvalidInput, match="inside"):
            cluster.fleet.submit("true", sync=tree, **options)
        assert cluster.stored_keys() == []


class TestCollect:
    @pytest.mark.parametrize(("ending", "status"), [("true", 0), ("exit 3", 3), ("sleep 300", 124)])
    def test_files_come_back_however_the_job_ends(self, cli, tree, tmp_path, ending, status):
        options = ("--sync", tree, "--collect", "*.txt", "--out", tmp_path / "out")
        limit = ("--timeout", "0.5") if status == 124 else ()
        assert cli("run", *options, *limit, "-c", ending).returncode == status
        assert files_in(tmp_path / "out") == {"a.txt": "a"}

    @pytest.mark.parametrize(
        ("pattern", "names"),
        [
            ("*.txt", {"a.txt"}),
            ("**/*.txt", {"a.txt", "sub/b.txt", "sub/deep/c.txt"}),
            ("./sub/", {"sub/b.txt", "sub/deep/c.txt", "sub/.d"}),
            (".*", {".e.txt"}),
            ("[x]", {"[x]"}),
        ],
    )
    def test_patterns(self, fleet, tree, tmp_path, pattern, names):
        write(tree, dict.fromkeys(["sub/deep/c.txt", "sub/.d", ".e.txt", "[x]"], ""))
        fleet.run("true", sync=tree, collect=pattern, out=tmp_path / "out", check=True)
        assert files_in(tmp_path / "out").keys() == names

    @also_sandboxed
    def test_job_with_a_terminal_collects_too(self, fleet, tree):
        assert fleet.run("true", sync=tree, collect="*", tty=True).status.collected == 2

    @also_sandboxed
    def test_get_later(self, fleet, cli, tmp_path):
        job = fleet.submit(f"{gate(tmp_path / 'go')}; echo r > r", cwd=tmp_path, collect="r")
        with pytest.raises(RequestRefused, match="has not ended"):
            job.get(tmp_path / "out")
        (tmp_path / "go").touch()
        assert job.wait().status.collected == 1
        assert cli("get", job.id, "--out", "out", cwd=tmp_path).stdout == b"out/r\n"
        assert files_in(tmp_path / "out") == {"r": "r\n"}

    def test_nothing_outside_is_read(self, fleet, tree, tmp_path):
        write(tmp_path, {"outside/secret": "secret"})
        links = f"ln -s {tmp_path}/outside d; ln -s d/secret f; ln -s a.txt inside; mkfifo p"
        job = fleet.submit(links, sync=tree, collect=["*", "d/*"])
        assert job.wait().state == "succeeded"
        job.get(tmp_path / "out")
        assert files_in(tmp_path / "out") == {"a.txt": "a", "inside": "a", "sub/b.txt": "b"}
        notices = " ".join(each.message for each in job.events() if isinstance(each, Notice))
        assert all(name in notices for name in ("'f'", "'p'", "no file matches 'd/*'"))

    def test_directory_that_links_out_of_the_tree_is_not_read(self, fleet, tree, tmp_path):
        (tree / "out").symlink_to(write(tmp_path / "outside", {"secret": ""}))
        assert fleet.run("true", sync=tree, cwd="out", collect="*").reason == "collect_failed"

    def test_nothing_outside_is_written(self, fleet, tree, tmp_path):
        outside = write(tmp_path / "outside", {"precious": "mine"})
        (out := tmp_path / "out").mkdir()
        (out / "a.txt").symlink_to(outside / "precious")
        (out / "sub").symlink_to(outside)
        with pytest.raises(FarhandError, match="'sub' is a link or a file"):
            fleet.run("true", sync=tree, collect="*", out=out)
        assert (files_in(outside), (out / "a.txt").read_text()) == ({"precious": "mine"}, "a")

    @pytest.mark.parametrize("exact", [False, True])
    @pytest.mark.parametrize("names", [["../x"], ["{}/x"], ["a/../../x"], ["link", "link/x"]])
    def test_forged_archive_stays_inside(self, tmp_path, names, exact):
        with tarfile.open(fileobj=(raw := io.BytesIO()), mode="w") as tar:
            for name in names:
                member = tarfile.TarInfo(name.format(tmp_path))
                if name == "link":
                    member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
                tar.addfile(member)
        with pytest.raises(FarhandError):
            unpack(io.BytesIO(zstandard.compress(raw.getvalue())), tmp_path / "out", exact=exact)
        assert os.listdir(tmp_path) == ["out"]

    def test_too_much_fails_the_job_and_names_the_files(self, cli, tree, tmp_path):
        options = ("--sync", tree, "--collect", "big", "-c", "head -c 2M /dev/urandom > big")
        done = cli("run", *options, env={"FARHAND_MAX_COLLECT": "1M"}, cwd=tmp_path)
        assert (done.returncode, b"the largest are 'big' (2 MiB)" in done.stderr) == (125, True)

    @pytest.mark.slow
    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
    def test_files_are_the_jobs_users_and_it_collects_no_others(self, cluster, tree, tmp_path):
        cluster.worker("--run-as", "nobody", "--workdir", "/")
        result = cluster.fleet.run("stat -c %U sub/b.txt; touch new", sync=tree, collect="new")
        assert (result.stdout, result.status.collected) == (b"nobody\n", 1)
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            (write(Path(folder), {"roots": "", "open": ""}) / "roots").chmod(0o600)
            assert cluster.fleet.run("true", cwd=folder, collect="*").status.collected == 1
