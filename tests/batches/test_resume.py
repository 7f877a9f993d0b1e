"""`map --resume` runs only what is missing, and never passes old results off as new ones."""

import os
import re
import subprocess
import sys

import pytest

from farhand import InvalidInput
from tests.support.cluster import gate
from tests.support.waiting import until


def run(fleet, command, items, **options):
    """Return each job's id and output."""
    with fleet.batch(command, items, resume=True, **options) as batch:
        return [(each.id, each.stdout) for each in batch.results(keep_order=True, text=True)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"env": {"MODEL": "s3cret"}}, "-e MODEL"),
        ({"env": {}}, "-e MODEL"),
        ({"env": {"MODEL": "a", "NEW": "s3cret"}, "timeout": 9}, "-e NEW, --timeout"),
        ({"cwd": "/"}, "the directory (--cwd)"),
        ({"collect": "r-{}"}, "--collect"),
        ({"image": "alpine"}, "--image"),
        ({"queue": "other"}, "-q"),
        ({"on": {"gpu": "a100"}}, "--on"),
        ({"gpus": 1, "cpus": 1}, "--cpus, --gpus"),
    ],
)
def test_changed_option_is_refused_by_name(fleet, key, change, named):
    options = {"tags": {"batch": key}, "env": {"MODEL": "a"}, "cpus": 0.25}
    run(fleet, "test {} = good", ["good", "bad"], **options)
    before = fleet.jobs(tags={"batch": key})
    with pytest.raises(InvalidInput, match=re.escape(f"this has changed: {named}. ")) as refusal:
        run(fleet, "test {} = good", ["good", "bad"], **options | change)
    assert "--allow-changes" in str(refusal.value)
    assert "s3cret" not in str(refusal.value)
    assert fleet.jobs(tags={"batch": key}) == before


def test_options_that_only_schedule_may_change(fleet, key):
    options = {"tags": {"batch": key}, "memory": "100M"}
    first = run(fleet, "echo", ["a"], **options)
    options |= {"concurrency": 1, "priority": 3, "retries": 2, "name": "n"}
    assert run(fleet, "echo", ["b", "a"], **options)[1:] == first


def test_changed_file_of_variables_is_refused(fleet, key, tmp_path):
    options = {"tags": {"batch": key}, "env_file": tmp_path / "env"}
    (tmp_path / "env").write_text("A=1\n")
    first = run(fleet, "echo $A", ["x"], **options)
    (tmp_path / "env").write_text("# The same.\nA=1\n")
    assert run(fleet, "echo $A", ["x"], **options) == first
    (tmp_path / "env").write_text("A=2\n")
    with pytest.raises(InvalidInput, match="changed: -e A"):
        run(fleet, "echo $A", ["x"], **options)


@pytest.mark.parametrize("in_workspace", [False, True])
def test_changed_tree_is_refused_until_that_is_allowed(fleet, key, tmp_path, in_workspace):
    options = {"tags": {"batch": key}, "sync": tmp_path, "workspace": key if in_workspace else None}
    (tmp_path / "a").write_text("old")
    first = run(fleet, "cat", ["a", "b"], **options)
    os.utime(tmp_path / "a", (1, 1))
    assert run(fleet, "cat", ["a", "b"], **options)[0] == first[0]
    (tmp_path / "a").write_text("new")
    (tmp_path / "b").write_text("fixed")
    with pytest.raises(InvalidInput, match=r"the files of --sync \(last written: (a, b|b, a)\)"):
        run(fleet, "cat", ["a", "b"], **options)
    if in_workspace:
        assert fleet.run("cat a", workspace=key).stdout == b"old"
    kept, (_, again) = run(fleet, "cat", ["a", "b"], allow_changes=True, **options)
    assert (kept, again) == (first[0], "fixed")


@pytest.mark.parametrize("out", [".", "results"])
def test_own_results_in_the_tree_are_no_change(cli, key, tmp_path, out):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/input").write_text("one")
    options = "--resume", "--tag", f"batch={key}", "--sync", ".", "--junit", "report.xml"
    options += "--out", out, "--collect", "r-{}", "-c", "echo $FARHAND_JOB_ID | tee r-{}"
    first, second = (cli("map", "-k", *options, ":::", "a", "b", cwd=tmp_path) for _ in "12")
    assert (second.returncode, second.stdout) == (0, first.stdout), second.stderr
    assert (tmp_path / out / "2/r-b").read_bytes() == first.stdout.splitlines(True)[1]
    (tmp_path / "1/input").write_text("two")
    refused = cli("map", *options, ":::", "a", "b", cwd=tmp_path)
    assert (refused.returncode, b"1/input" in refused.stderr) == (125, True)


def test_spare_failure_of_an_item_is_removed_but_not_another_items(cli, fleet, key, tmp_path):
    text, tags = f"ls {tmp_path}/{{}}", {"batch": key}
    for items in (["a"], ["a", "other"]):
        with fleet.batch(text, items, tags=tags) as batch:
            list(batch.results())
    (tmp_path / "a").touch()
    done = cli("map", "--resume", "--tag", f"batch={key}", "-c", text, input=b"a", stdin=None)
    assert done.returncode == 0
    jobs = sorted((job.item, job.state) for job in fleet.jobs(tags=tags))
    assert jobs == [("a", "succeeded"), ("other", "failed")]
    cli.shell(re.search(r"to drop them: (.*)", done.stderr.decode())[1])
    assert cli("wait", "--tag", f"batch={key}").returncode == 0


def test_failure_that_a_killed_client_still_holds_is_replaced(cli, fleet, key, tmp_path):
    text = f"{gate(tmp_path / 'go')}; seq 5000; ls {tmp_path}/{{}}"
    arguments, tags = ("--resume", "--tag", f"batch={key}", "-c", text, ":::", "a"), {"batch": key}
    first = cli.start("map", *arguments)
    until(lambda: fleet.jobs(tags=tags, states=["running"]))
    first.kill()
    first.wait()
    (tmp_path / "go").touch()
    until(lambda: fleet.jobs(tags=tags, states=["failed"]))
    (tmp_path / "a").touch()
    assert cli("map", *arguments).returncode == 0
    assert [job.state for job in fleet.jobs(tags=tags)] == ["succeeded"]


def test_resume_after_sigkill_runs_only_what_is_missing(cluster, tmp_path):
    cluster.worker()
    fleet, tags, ran = cluster.fleet, {"batch": "nightly"}, tmp_path / "ran"
    wait = gate(tmp_path / "open")
    text = f"echo {{}} | tee -a {ran}; case {{}} in slow) {wait};; bad) ls {tmp_path}/open;; esac"
    arguments = "map", "-k", "-j", "1", "--tag", "batch=nightly", "--resume", "-c", text, ":::"
    first = cluster.cli.start(*arguments, "ok", "bad", "slow", "late")
    until(lambda: ran.exists() and "slow" in ran.read_text())
    first.kill()
    first.wait()
    items = ["new", "late", "slow", "ok", "ok", "bad"]
    with fleet.batch(text, [(i,) for i in items], tags=tags, resume=True, concurrency=1) as batch:
        assert [job["item"] for job in batch.commands()] == ["new", "ok", "bad"]
        assert len(fleet.jobs(tags=tags, states=["running", "queued"])) == 1
        (tmp_path / "open").touch()
        results = list(batch.results(keep_order=True, text=True))
    assert [each.stdout.split()[0] for each in results] == items
    assert sorted(ran.read_text().split()) == sorted([*items, "bad"])
    assert [job.state for job in fleet.jobs(tags=tags)] == ["succeeded"] * 6


def test_resume_takes_over_a_long_batch_that_was_not_all_queued(cluster, monkeypatch):
    monkeypatch.setattr("farhand.aio.batch._WINDOW", 250)
    fleet, tags, items = cluster.fleet, {"batch": "long"}, list(map(str, range(300)))
    with fleet.batch("true", items, tags=tags) as batch:
        batch._twin._is_detached = True  # It leaves its jobs as a killed client does.
    assert len(fleet.jobs(tags=tags)) == 251
    with fleet.batch("true", items, tags=tags, resume=True) as batch:
        batch.detach()
    jobs = fleet.jobs(tags=tags)
    assert sorted((job.shard, job.state) for job in jobs) == [(n, "queued") for n in range(1, 301)]


def test_resume_tells_equal_items_apart_by_number(fleet):
    text, tags = ": {}; echo $FARHAND_SHARD; [ $FARHAND_SHARD != $BAD ]", {"batch": "equal-items"}
    for bad in ("1", "none"):
        options = {"env": {"BAD": bad}, "resume": True, "allow_changes": True}
        with fleet.batch(text, ["x"] * 3, tags=tags, **options) as batch:
            queued = [job["shard"] for job in batch.commands()]
            results = list(batch.results(keep_order=True, text=True))
    assert queued == [1]
    assert [(each.stdout, each.returncode) for each in results] == [(f"{n}\n", 0) for n in "123"]


def test_dependant_of_a_long_resumed_batch_ignores_the_earlier_failures(cluster, monkeypatch):
    monkeypatch.setattr("farhand.aio.batch._WINDOW", 250)
    fleet, tags, items = cluster.fleet, {"batch": "long"}, list(map(str, range(300)))
    with fleet.batch("true", items, tags=tags):
        pass  # Its jobs are killed, the last among them.
    with fleet.batch("true", items, tags=tags, resume=True) as batch:
        assert batch.submitted < batch.total
        assert not fleet.jobs(tags=tags, states=["killed"])
        dependant = fleet.submit("true", after="batch=long")
        assert dependant.status().state == "waiting"


def test_client_that_dies_between_two_pages_leaves_no_success(cluster):
    cluster.worker()
    fleet = cluster.fleet
    program = (
        "import os, sys, farhand.aio.batch_pages as pages; from farhand import Client\n"
        "pages.PAGE = 2; pages.BatchPages._remove_replaced = lambda *_: os._exit(9)\n"
        "Client(sys.argv[1]).batch('true', shards=5).__enter__()"
    )
    env = os.environ | {"FARHAND_HOLD_TIMEOUT": "1"}
    assert subprocess.run([sys.executable, "-c", program, cluster.url], env=env).returncode == 9
    tags = fleet.jobs()[0].tags
    assert fleet.submit("true", after=f"batch={tags['batch']}").wait().state == "skipped"
    with fleet.batch("true", shards=5, tags=tags, resume=True) as batch:
        assert [job["shard"] for job in batch.commands()] == [3, 4, 5]
        assert len(list(batch.results())) == 5
    assert [job.state for job in fleet.jobs(tags=tags)] == ["succeeded"] * 5


def test_pages_keep_the_order_of_the_items(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("farhand.aio.batch_pages.PAGE", 2)
    with fleet.batch(f"echo {{}} >> {tmp_path}/ran", shards=7, concurrency=1) as batch:
        assert len(list(batch.results())) == 7
    assert (tmp_path / "ran").read_text().split() == list("1234567")


def test_tree_that_was_not_recorded_counts_as_changed(cluster, tmp_path):
    cluster.worker()
    (tree := tmp_path / "tree").mkdir()
    options = {"tags": {"batch": "old"}, "sync": tree}
    run(cluster.fleet, "echo", ["a"], **options)
    [job] = cluster.fleet.jobs(tags={"batch": "old"})
    assert cluster.redis.hdel(f"farhand:job:{job.id}", "tree_digest")
    with pytest.raises(InvalidInput, match="which were not recorded"):
        run(cluster.fleet, "echo", ["a"], **options)
