"""A job's copy behaves as the caller's folder does, and what comes back is what the job made."""

import os
import shutil
import subprocess

import pytest

from farhand import InvalidInput, Notice, RequestRefused
from farhand.submission.tree import list_members
from farhand_worker.files.matching import select_files
from tests.batches.test_files import MIB, files_in, git, noise, write

LONG_AGO = 1_500_000_000_123_456_789


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path / "tree", {"a.txt": "a", "sub/b.txt": "b"})


def notices(job):
    return " ".join(each.message for each in job.events() if isinstance(each, Notice))


def ended(fleet, command, **options):
    job = fleet.submit(command, **options)
    assert job.wait().state == "succeeded"
    return job


class TestNoEditIsLostSilently:
    def test_each_side_keeps_its_own_changes(self, fleet, tree):
        write(tree, dict.fromkeys(["mine", "jobs", "same", "gone/deleted"], "old"))
        job = ended(fleet, "printf new | tee jobs same made", sync=tree, collect="*")
        write(tree, {"mine": "edited", "same": "new"})
        shutil.rmtree(tree / "gone")
        untouched = (tree / "a.txt").stat()
        for _ in range(2):
            job.get(tree)
            assert files_in(tree) == {"a.txt": "a", "sub/b.txt": "b", "mine": "edited"} | (
                dict.fromkeys(["jobs", "same", "made"], "new")
            )
        assert (tree / "a.txt").stat().st_ino == untouched.st_ino
        assert not (tree / "gone").exists()

    def test_files_that_both_changed_are_refused_by_name(self, fleet, tree, tmp_path):
        write(tree, {"deleted": "old", "mode": "old"})
        command = "printf job | tee a.txt new deleted z; chmod +x mode"
        job = ended(fleet, command, sync=tree, collect="*")
        mine = dict.fromkeys(["a.txt", "new", "mode"], "mine")
        (write(tree, mine) / "deleted").unlink()
        with pytest.raises(RequestRefused, match=r"changed 'a.txt', 'deleted', 'mode', 'new'\. "):
            job.get(tree)
        assert files_in(tree) == mine | {"sub/b.txt": "b", "z": "job"}
        job.get(tmp_path / "other")
        assert files_in(tmp_path / "other")["a.txt"] == "job"

    def test_run_names_the_file_and_fails(self, cli, tree):
        command = f"echo job > a.txt; echo mine > {tree}/a.txt"
        done = cli("run", "--sync", ".", "--collect", "*.txt", "-c", command, cwd=tree)
        assert (done.returncode, b"changed 'a.txt'" in done.stderr) == (125, True)
        assert (tree / "a.txt").read_text() == "mine\n"

    @pytest.mark.slow
    def test_in_the_jobs_directory_of_a_large_tree(self, fleet, tree):
        write(tree, {f"many/{noise(100, n).hex()}": "" for n in range(3000)})
        job = ended(fleet, "true", sync=tree, cwd="sub", collect="*")
        job.get(write(tree / "sub", {"b.txt": "mine"}))
        assert files_in(tree / "sub") == {"b.txt": "mine"}

    def test_old_output_is_replaced(self, fleet, tree):
        write(tree, {"report": "old", "results/report": "old"})
        job = ended(fleet, "printf new > report", sync=tree, exclude="report", collect="report")
        write(tree, {"results/report": "newer"})
        assert [job.get(out)[0].read_text() for out in (tree, tree / "results")] == ["new"] * 2

    def test_retry_replaces_what_the_first_attempt_brought(self, fleet, tree):
        try:
            os.setxattr(tree, "user.test", b"")
        except OSError:
            pytest.skip("no extended attributes")
        job = ended(fleet, "printf $FARHAND_ATTEMPT > a.txt", sync=tree, collect="a.txt")
        job.get(tree)
        job.retry()
        job.wait()
        assert job.get(tree)[0].read_text() == "2"


class TestTimes:
    def test_they_arrive(self, fleet, tree):
        (tree / "link").symlink_to("a.txt")
        for step, name in enumerate(names := ["a.txt", "sub", "link"]):
            os.utime(tree / name, ns=(0, LONG_AGO + step), follow_symlinks=False)
        command = ["stat", "-c", "%.9Y", *names]
        assert fleet.run(command, sync=tree).stdout == subprocess.check_output(command, cwd=tree)

    def test_they_come_back(self, fleet, tree):
        command = "touch -d @1500000000.123456789 a.txt new"
        fleet.run(command, sync=tree, collect="*", out=tree, check=True)
        assert {(tree / name).stat().st_mtime_ns for name in ("a.txt", "new")} == {LONG_AGO}

    def test_touched_tree_is_the_same_job_to_an_idempotency_key(self, cluster, tree):
        first = cluster.fleet.submit("true", sync=tree, idempotency_key="k")
        os.utime(tree / "a.txt", (1, 1))
        assert cluster.fleet.submit("true", sync=tree, idempotency_key="k").id == first.id


class TestLinks:
    def test_those_into_the_tree_point_into_the_copy(self, fleet, tree, tmp_path):
        (tmp_path / "alias").symlink_to(tree)
        targets = [tree / "a.txt", tmp_path / "alias/a.txt", "../../tree/a.txt"]
        for number, target in enumerate(targets):
            (tree / f"sub/{number}").symlink_to(target)
        command = "for n in 0 1 2; do printf $n >> sub/$n; done"
        job = ended(fleet, command, sync=tree, collect="*")
        assert ((tree / "a.txt").read_text(), notices(job)) == ("a", "")
        job.get(tree)
        assert (tree / "a.txt").read_text() == "a012"
        assert (tree / "sub/0").readlink() == targets[0]

    def test_those_that_leave_get_a_notice(self, fleet, tree):
        (tree / "up").symlink_to("../data")
        (tree / "away").symlink_to("/no/such")
        assert "'away' -> '/no/such', 'up' -> '../data'" in notices(ended(fleet, "true", sync=tree))

    def test_collected_ones_are_kept(self, fleet, tree, tmp_path):
        command = "ln -s a.txt file; ln -s sub folder; ln -s none dangling; ln -s $PWD/a.txt sub/up"
        fleet.run(command, sync=tree, collect="*", out=(out := tmp_path / "out"), check=True)
        links = {"file": "a.txt", "folder": "sub", "dangling": "none", "sub/up": "../a.txt"}
        assert {name: os.readlink(out / name) for name in links} == links

    def test_unchanged_one_that_leaves_the_jobs_directory_stays_a_link(self, fleet, tree):
        (tree / "sub/up").symlink_to("../a.txt")
        fleet.run("true", sync=tree, cwd="sub", collect="*", out=tree / "sub", check=True)
        assert os.readlink(tree / "sub/up") == "../a.txt"

    def test_its_spelling_is_kept(self, fleet, tree):
        job = ended(fleet, "ln -s .//a.txt latest", sync=tree, collect="latest")
        job.get(tree), job.get(tree)
        assert os.readlink(tree / "latest") == ".//a.txt"

    def test_one_without_its_file_brings_the_content(self, fleet, tree, tmp_path):
        job = ended(fleet, "ln -s a.txt latest", sync=tree, collect="latest")
        [copy], [link] = job.get(write(tmp_path / "out", {"a.txt": "stale"})), job.get(tree)
        assert (copy.is_symlink(), copy.read_text(), os.readlink(link)) == (False, "a", "a.txt")


class TestChoosingTheTree:
    def test_failing_git_is_an_error(self, tree, tmp_path, monkeypatch):
        git(tree, "init")
        (write(tmp_path, {"bin/git": "#!/bin/sh\nexit 1"}) / "bin/git").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        with pytest.raises(InvalidInput, match="git ls-files failed on this machine: status 1"):
            list_members(str(tree))

    def test_include_and_exclude(self, cli, tree):
        write(tree, dict.fromkeys([".env", "build/a.o", "build/b.o", "build/.x/k.pem", "c.o"], ""))
        git(write(tree, {".gitignore": ".env\nbuild\n*.o"}), "init")
        include = [f"--include={each}" for each in ("{.env,.git}", "build", "!**/b.o", "typo")]
        exclude = ["--exclude=sub", "--exclude=**/*.pem"]
        done = cli("run", "--sync", tree, *include, *exclude, "-c", "find . -type f")
        assert set(done.stdout.split()) == {b"./.env", b"./.gitignore", b"./a.txt", b"./build/a.o"}
        assert b"no file matches 'typo'" in done.stderr

    def test_patterns_need_a_tree_and_stay_in_it(self, cluster, tree):
        with pytest.raises(InvalidInput, match="--sync"):
            cluster.fleet.submit("true", exclude="a")
        with pytest.raises(InvalidInput, match="inside the tree"):
            cluster.fleet.submit("true", sync=tree, include="../a")


class TestPatterns:
    @pytest.fixture
    def select(self, tree):
        names = ["x.xml", "x.log", "skip.log", "1", "2", "3", ".h.log", "sub/d/y.log", "*", "B"]
        write(tree, dict.fromkeys(names, ""))
        return lambda *patterns: {each.name for each in select_files(tree, None, patterns).members}

    @pytest.mark.parametrize(
        "pattern",
        [
            *("*.{xml,log}", "[^a]*", "[!a]*", "{1..2}", "[[:upper:]]", "!(*.log)", "@(1|x.*)"),
            *("\\*", "**/*.log", "*/", "{sub/d,.}/*.log", "**/**/y*", "sub/**", "sub/../?"),
        ],
    )
    def test_as_in_bash(self, select, tree, pattern):
        bash = ["bash", "-O", "globstar", "-O", "extglob", "-c", f"find {pattern} -type f"]
        found = subprocess.check_output(bash, cwd=tree, text=True).split()
        assert select(pattern) == set(map(os.path.normpath, found)) != set()

    def test_exclusion(self, select):
        assert select("!skip.log", "*.log", "sub", "!sub/d") == {"x.log", "sub/b.txt"}

    @pytest.mark.parametrize("name", ["!skip.log", "{1,2}", "a\\b", "@(1)", "[^a]", "{{a,b}}/c"])
    def test_literal_name_still_matches(self, select, tree, name):
        write(tree, {name: ""})
        assert name in select(name)

    def test_item_of_a_batch_is_literal(self, fleet, tree, tmp_path):
        items = ["{a,sub/b}", "@(a)", "\\a", "!a"]
        command = "mkdir -p -- $(dirname {}); touch ./{}.txt"
        with fleet.batch(command, items, sync=tree, collect="{}.{txt,log}") as batch:
            for result in batch.results(out=tmp_path / "out"):
                assert result.files == [tmp_path / f"out/{result.shard}/{result.item}.txt"]

    def test_whole_tree_can_be_named_from_a_folder(self, fleet, tree, tmp_path):
        options = {"sync": tree, "cwd": "sub", "collect": ["../*.txt", "b.txt", "{../..,x}/*"]}
        with fleet.batch("true", shards=1, **options) as batch:
            list(batch.results(out=tmp_path / "out"))
        assert files_in(tmp_path / "out/1") == {"a.txt": "a", "sub/b.txt": "b"}
        with pytest.raises(InvalidInput, match="inside"):
            fleet.submit("true", sync=tree, cwd="sub", collect="../../x")


def test_what_fits_comes_back_and_the_rest_is_named(cli, tree, tmp_path):
    write(tree, {"one": noise(600_000, 1), "two": noise(600_001, 2), "zeros": bytes(2 * MIB)})
    options = ("--sync", tree, "--collect", "*", "--out", tmp_path / "out", "true")
    done = cli("run", *options, env={"FARHAND_MAX_COLLECT": "1M"})
    assert sorted(os.listdir(tmp_path / "out")) == ["a.txt", "one", "sub", "zeros"]
    assert done.returncode == 125
    assert b"4 came back and 1 did not; of those, the largest are 'two' (" in done.stderr
