"""When checkpoints are made, what they cost, and what happens when they cannot be stored."""

import signal
import sys
from pathlib import Path

import pytest

from farhand import Notice, RequestRefused
from tests.support.cluster import Cluster, child
from tests.support.namespaces import in_namespace
from tests.support.waiting import until, wait_for_state
from tests.workspaces.copies_support import EDITABLE, await_only, drain, said, saved_keys

pytestmark = pytest.mark.slow

HASTY = child("hasty_farhand")
LARGE = "mkdir runs; head -c 3M /dev/urandom > runs/model.pt"


def chunk_bytes(cluster):
    return sum(cluster.redis.strlen(key) for key in cluster.stored_keys() if ":chunk:" in key)


def take_over(cluster, start, worker):
    cluster.lose(worker)
    start("b")
    await_only(cluster, "w2")


def test_long_job_is_saved_while_it_runs(cluster, start):
    first = start("a", program=HASTY)
    space = cluster.fleet.workspace("w", move_after=0.1)
    job = space.submit("echo half > result; echo; sleep 300")
    until(lambda: job.status().output_bytes)
    for _ in range(2):  # The first may have begun before the write.
        last = space.status().checkpointed_at
        until(lambda last=last: space.status().checkpointed_at != last)
    take_over(cluster, start, first)
    after = space.submit("cat result")
    assert after.wait().stdout == b"half\n"
    assert [
        "lacks what was written later" in it.message
        for it in after.events()
        if isinstance(it, Notice)
    ] == [True]


def test_write_through_a_mapping_is_saved(cluster, start):
    start("a")
    space = cluster.fleet.workspace("w")
    program = """import mmap, sys
file = open("db", "w+b"); file.truncate(4); view = mmap.mmap(file.fileno(), 4)
for line in sys.stdin: view[:] = line.encode()[:4]; print(flush=True)"""
    job = space.submit([sys.executable, "-c", program], stdin=True)
    for number, text in enumerate(["once", "more"], 1):
        job.write(text + "\n")
        until(lambda number=number: job.status().output_bytes == number)
        assert space.fork(text).read("db") == text.encode()
    job.kill()


def test_all_workspaces_are_saved_when_the_drain_times_out(cluster, start):
    first = start("a", "--drain-timeout", "0")
    spaces = [cluster.fleet.workspace(f"w{number}") for number in range(30)]
    wait_for_state(spaces[0].submit("sleep 300"), "running")
    jobs = [each.submit(f"echo {each.name} > result") for each in spaces]
    assert {each.state for each in cluster.fleet.as_completed(jobs)} == {"succeeded"}
    drain(first)
    start("b")
    assert [said(each, "cat result") for each in spaces] == [f"{it.name}\n" for it in spaces]


def test_cost_follows_the_change_and_layers_do_not_pile_up(cluster, start):
    start("a")
    space = cluster.fleet.workspace("w")
    said(space, "for i in $(seq 300); do head -c 4000 /dev/urandom > $i; done")
    space.checkpoint()
    before = chunk_bytes(cluster)
    for number in range(20):
        space.write("line", f"{number}\n")
        space.checkpoint()
    assert chunk_bytes(cluster) - before < 5000
    assert len([key for key in cluster.stored_keys() if ":layer:" in key]) <= 11
    assert space.fork("fork").read("line") == b"19\n"


def test_committed_file_is_stored_once(cluster, start, project):
    start("a")
    script = "head -c 24M /dev/urandom > large; git add large; git commit -qm large"
    assert cluster.cli.shell(script, cwd=project).returncode == 0
    (space := cluster.fleet.workspace("w", sync=project)).checkpoint()
    assert chunk_bytes(cluster) < 1.25 * (24 << 20)
    look = "git fsck 2>&1; find .git/objects large -type f | sort | xargs sha256sum"
    assert said(space.fork("fork"), look) == said(space, look)


def test_promise_14_a_planned_move_is_whole_whatever_fits_in_redis(cluster, start, project):
    first = start("a", "--max-data", "4M")
    space = cluster.fleet.workspace("w", sync=project, setup=EDITABLE)
    look = "sha256sum runs/model.pt; cat .venv/set-ups; .venv/test"
    before = said(space, f"{LARGE}; {look}")
    space.snapshot("ready")
    start("b", "--max-data", "4M")
    drain(first)
    assert (said(space, look), space.status().missing) == (before, None)
    assert cluster.fleet.run(look, source="ready", text=True).stdout == before
    assert chunk_bytes(cluster) < 1 << 20


def test_promise_14_what_a_dead_machine_took_is_named_and_edits_stay(cluster, start, project):
    first = start("a", "--max-data", "4M")
    setup = f"mkdir out; cp code config.ini; {EDITABLE}"
    space = cluster.fleet.workspace("w", sync=project, setup=setup, move_after=0.1)
    strict = cluster.fleet.workspace("strict", move_after=0.1, require_whole=True)
    said(space, f"{LARGE}; echo mine > config.ini; echo edited > code; rm doomed")
    said(strict, LARGE)
    for each in (space, strict):
        with pytest.raises(RequestRefused, match=r"'runs/model.pt' \(3 MiB\).* Redis has no room"):
            each.checkpoint()
    patch = space.diff()
    take_over(cluster, start, first)
    job = space.submit("cat config.ini; .venv/test; ls")
    assert job.wait().stdout == b"mine\nedited\ncode\nconfig.ini\nout\nruns\n"
    [notice] = [each.message for each in job.events() if isinstance(each, Notice)]
    assert "'runs/model.pt'" in notice
    assert "'runs/model.pt'" in space.checkpoint().message
    assert space.diff() == patch
    assert "is not as it was before its worker died" in strict.run("true").status.message


def test_missing_synced_file_is_never_applied_as_a_deletion(cluster, start, project):
    first = start("a", "--max-data", "4M")
    assert cluster.cli.shell("head -c 3M /dev/urandom > large", cwd=project).returncode == 0
    space = cluster.fleet.workspace("w", sync=project, move_after=0.1)
    space.write("code", "edited\n")
    with pytest.raises(RequestRefused, match="'large'"):
        space.checkpoint()
    take_over(cluster, start, first)
    assert (space.apply(), (project / "large").exists()) == (["code"], True)
    space.sync()
    assert space.read("large") == (project / "large").read_bytes()


def test_checkpoints_leave_room_in_a_small_redis(tmp_path):
    with Cluster(tmp_path, "--maxmemory", "16mb") as cluster:
        cluster.worker()
        until(lambda: cluster.redis.hget("farhand:upkeep", "budget"))
        spaces = [cluster.fleet.workspace(f"w{number}") for number in range(8)]
        for space in spaces:
            said(space, "head -c 2500K /dev/urandom > large")
        until(lambda: not [key for key in cluster.stored_keys() if ":unsaved:" in key])
        assert 0 < chunk_bytes(cluster) < 7 << 20
        assert len(cluster.fleet.run("head -c 1M /dev/urandom").stdout) == 1 << 20
        for space in spaces:
            space.remove(force=True)
        until(lambda: not saved_keys(cluster))


def test_what_did_not_fit_is_stored_once_there_is_a_store(cluster, start, disks):
    start("a", "--max-data", "4M", program=HASTY)
    said(space := cluster.fleet.workspace("w"), LARGE)
    assert space.snapshot("ready").message
    cluster.fleet.set_store((disks / "store").as_uri())
    until(lambda: not (space.status().message or cluster.fleet.snapshots()[0].message))
    until(lambda: not list(disks.glob("a/*/.layers/" + "?" * 64)))


def test_store_that_is_down_delays_a_checkpoint_and_stops_no_job(
    cluster, start, disks, folder_store
):
    start("a", program=HASTY)
    (space := cluster.fleet.workspace("w")).write("file", "first")
    saved_at = space.checkpoint().checkpointed_at
    (disks / "store").rename(disks / "away")
    (disks / "store").touch()
    space.write("file", "second")
    with pytest.raises(RequestRefused, match=r"'file' .* could not be stored"):
        space.checkpoint()
    assert (space.run("cat file").stdout, space.status().checkpointed_at) == (
        b"second",
        saved_at,
    )
    (disks / "store").unlink()
    (disks / "away").rename(disks / "store")
    until(lambda: space.status().message is None)


def test_damaged_store_gives_an_error_and_no_wrong_file(cluster, start, any_store):
    first = start("a")
    said(space := cluster.fleet.workspace("w"), LARGE)
    before = said(space, "sha256sum runs/*")
    space.snapshot("ready")
    drain(first)
    start("b")
    large = [path for path, size in any_store.chunks().items() if size > 100_000]
    chunks = {path: bytes(any_store.objects.get(path).bytes()) for path in large}
    for path, whole in chunks.items():
        any_store.objects.put(path, whole[:50_000] + bytes(8) + whole[50_008:])
    assert "damaged" in cluster.fleet.run("sha256sum runs/*", source="ready").status.message
    assert space.run("sha256sum runs/*").reason == "bad_workspace"
    for path, whole in chunks.items():
        any_store.objects.put(path, whole)
    assert said(space, "sha256sum runs/*") == before


def test_each_copy_that_was_left_with_changes_is_named(cluster, start):
    worker, paths = start("a"), []
    space = cluster.fleet.workspace("w", move_after=0.1)
    for number, disk in enumerate("bc", 2):
        paths.append(Path(space.checkpoint().path))
        cluster.lose(worker)
        (paths[-1] / "unsaved").touch()
        worker = start(disk)
        await_only(cluster, f"w{number}")
        said(space, "true")
    start("a")
    start("b")
    until(lambda: all(str(each) in (space.status().message or "") for each in paths))


def test_worker_whose_disk_is_full_gets_no_workspace(cluster, start, disks):
    (disks / "a").mkdir()
    fill = f"mount -t tmpfs -o size=4m tmpfs {disks}/a; head -c 4000K /dev/zero > {disks}/a/fill"
    start("a", prefix=in_namespace(fill))
    with pytest.raises(RequestRefused, match="the --data disk of w1 is full"):
        cluster.fleet.workspace("w")
    assert any("w1, whose --data disk is full" in each.message for each in cluster.fleet.doctor())
    start("b")
    assert {cluster.fleet.workspace(name).status().worker for name in "xyz"} == {"w2"}


def test_third_signal_ends_a_worker_that_cannot_save(cluster, start):
    proxy = cluster.proxy()
    worker = start("a", url=proxy.url)
    space = cluster.fleet.workspace("w")
    job = space.submit("echo x > file; sleep 300")
    wait_for_state(job, "running")
    proxy.lag_at("add_checkpoint")
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("draining")
    worker.signal(signal.SIGTERM)
    until(lambda: proxy.held and job.status().state.final)
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(30) == 0


def test_workspace_repairs_what_the_store_has_lost(cluster, start, disks, folder_store):
    start("a")
    said(space := cluster.fleet.workspace("w"), LARGE)
    space.checkpoint()
    until(lambda: not list(disks.glob("a/*/.layers/" + "?" * 64)))
    folder_store.objects.delete(max(chunks := folder_store.chunks(), key=chunks.get))
    with pytest.raises(RequestRefused, match="has lost"):
        space.fork("fork")
    assert space.fork("fork").read("runs/model.pt") == space.read("runs/model.pt")


def test_death_right_after_a_checkpoint_and_a_read_loses_nothing(cluster, start):
    first = start("a")
    space = cluster.fleet.workspace("w", move_after=0.1, require_whole=True)
    space.write("file", "x")
    space.checkpoint()
    space.read("file")
    take_over(cluster, start, first)
    assert said(space, "cat file") == "x"


def test_fork_whose_files_another_worker_holds_loses_nothing_by_a_death(cluster, start):
    start("a", "--max-data", "4M", "--slots", "1")
    said(space := cluster.fleet.workspace("w"), LARGE)
    second = start("b", "--max-data", "4M")
    wait_for_state(space.submit("sleep 300"), "running")
    fork = cluster.fleet.workspace("fork", source="w", move_after=0.1, require_whole=True)
    until(lambda: fork.status().message)
    assert fork.status().worker == "w2"
    cluster.lose(second)
    await_only(cluster, "w1")
    assert fork.read("runs/model.pt") == space.read("runs/model.pt")


def test_last_stored_checkpoint_is_restored_if_the_store_never_got_the_latest(
    cluster, start, disks, folder_store
):
    first = start("a")
    (space := cluster.fleet.workspace("w", move_after=0.1)).write("file", "first")
    path = space.checkpoint().path
    (disks / "store").rename(disks / "away")
    space.write("file", "second")
    with pytest.raises(RequestRefused, match="could not be stored"):
        space.checkpoint()
    take_over(cluster, start, first)
    (disks / "away").rename(disks / "store")
    assert (space.read("file"), "never stored" in space.status().missing) == (b"first", True)
    start("a")
    until(lambda: f"set aside in {path}" in space.status().message)


def test_checkpoint_that_redis_rejects_gives_no_snapshot_of_older_files(cluster, start):
    proxy = cluster.proxy()
    start("a", url=proxy.url)
    (space := cluster.fleet.workspace("w")).write("file", "old")
    path = Path(space.checkpoint().path)
    until(lambda: not [key for key in cluster.stored_keys() if ":unsaved:" in key])
    (path / "file").write_text("new")
    proxy.lag_at("add_checkpoint")
    taking = cluster.cli.start("snapshot", "create", "s", "-w", "w")
    until(lambda: proxy.held)
    for upload in cluster.redis.zrange("farhand:uploads", 0, -1):
        cluster.redis.delete(b"farhand:archive:" + upload.partition(b":")[0])  # As if it expired.
    proxy.heal()
    assert (taking.wait(), cluster.fleet.snapshots()) == (125, [])
    assert space.fork("fork").read("file") == b"new"
