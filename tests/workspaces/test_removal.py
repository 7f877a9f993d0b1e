"""Without `force`, removing a workspace loses no work."""

import asyncio
import json
import shutil

import pytest

from farhand import AsyncClient, RequestRefused
from farhand.aio.workspaces import unapplied
from tests.support.cluster import also_sandboxed, gate
from tests.support.waiting import until, wait_for_output
from tests.workspaces.changes_support import repository

WHO = {"GIT_AUTHOR_NAME": "A", "GIT_COMMITTER_NAME": "A", "EMAIL": "a@example.com"}


@pytest.fixture
def folder(tmp_path):
    return repository(tmp_path / "repository", {"file": "old\n", ".gitignore": "built\n"})


def names(fleet):
    return {each.name for each in fleet.workspaces()}


@pytest.mark.parametrize(
    ("work", "named"),
    [
        ("echo new > file", "changes to 'file'"),
        ("git commit -q --allow-empty -m mine", "1 commit"),
        ("git switch -qc other; git commit -q --allow-empty -m mine; git switch -q main", "other"),
        ("echo new > file; git stash -q", "stash"),
    ],
)
def test_work_is_named_and_nothing_is_ended(fleet, key, folder, work, named):
    space = fleet.workspace(key, sync=folder, env=WHO)
    space.run(f"set -e; {work}", check=True)
    job = space.submit("echo armed; sleep 300")
    wait_for_output(job, b"armed")
    with pytest.raises(RequestRefused, match=f"{named}.*`farhand workspace rm --force {key}`"):
        space.remove()
    assert job.status().state == "running"
    space.remove(force=True)
    assert (job.status().state, key in names(fleet)) == ("killed", False)


@also_sandboxed
@pytest.mark.parametrize("branch", [None, "fix"])
def test_work_that_was_applied_is_none(fleet, key, folder, branch):
    space = fleet.workspace(key, sync=folder, env=WHO)
    space.run("echo new > file; git commit -qam mine; touch more built", check=True)
    space.apply(branch=branch)
    space.remove()
    assert key not in names(fleet)


def test_rm_goes_on_after_a_refusal_and_counts_files_that_were_never_synced(fleet, cli, key):
    fleet.workspace(key).write("model.pt", "weights")
    fleet.workspace(f"{key}-2").run("true")
    done = cli("workspace", "rm", key, f"{key}-2", "--json")
    assert (done.returncode, b"'model.pt'" in done.stderr) == (125, True)
    assert [each["name"] for each in json.loads(done.stdout)] == [f"{key}-2"]
    cli("workspace", "rm", "--force", key, check=True)
    assert not {key, f"{key}-2"} & names(fleet)


@pytest.mark.parametrize("in_background", [False, True])
def test_what_is_written_while_it_stops_is_kept(fleet, key, tmp_path, in_background):
    space, armed = fleet.workspace(key), tmp_path / "armed"
    text = f"trap 'echo last > saved; exit' TERM; touch {armed}; sleep 300 & wait"
    job = space.submit(f"({text}) & {gate(armed)}" if in_background else text)
    job.wait() if in_background else until(armed.exists)
    with pytest.raises(RequestRefused, match=r"was stopped, and now has work.*'saved'"):
        space.remove()
    assert space.read("saved") == b"last\n"


def test_what_another_client_writes_after_the_last_look_is_kept(shared, key, monkeypatch):
    look, looks = unapplied.unapplied_work, []

    async def remove():
        async def look_and_write(*arguments):
            looks.append(await look(*arguments))
            if len(looks) == 2:
                await space.write("late", "")
            return looks[-1]

        monkeypatch.setattr(unapplied, "unapplied_work", look_and_write)
        async with AsyncClient(shared.url) as fleet:
            space = await fleet.workspace(key, setup="true")
            await space.remove()

    with pytest.raises(RequestRefused, match="'late'"):
        asyncio.run(remove())


def test_a_failed_one_has_work_only_if_somebody_went_in(fleet, key):
    for name in (key, f"{key}-2"):
        with pytest.raises(RequestRefused):
            fleet.workspace(name, setup="echo half > built; exit 1")
    fleet.workspace(key).remove()
    (entered := fleet.workspace(f"{key}-2")).write("fix", "by hand")
    with pytest.raises(RequestRefused, match="'fix'"):
        entered.remove()


def test_one_whose_folder_has_gone_needs_force(fleet, key):
    (space := fleet.workspace(key)).write("file", "")
    shutil.rmtree(space.status().path)
    with pytest.raises(RequestRefused, match=r"cannot be checked .*has no folder"):
        space.remove()
    space.remove(force=True)


@pytest.mark.slow
def test_one_whose_worker_is_away_needs_force_unless_it_was_never_used(cluster, disks):
    worker, fleet = cluster.worker("--data", disks), cluster.fleet
    used, unused = fleet.workspace("used"), fleet.workspace("unused")
    used.run("true")
    cluster.lose(worker)
    until(lambda: used.status().state == "unreachable")
    with pytest.raises(RequestRefused, match=r"cannot be checked .*worker w1 is not online"):
        used.remove()
    unused.remove(), used.remove(force=True)
    assert names(fleet) == set()


@pytest.mark.slow
def test_changes_that_a_move_left_behind_are_work(cluster, disks, folder):
    def start(data):
        return cluster.worker("--data", disks / data)

    first, fleet = start("a"), cluster.fleet
    saved, unsaved = (fleet.workspace(name, sync=folder, move_after=0.1) for name in "su")
    saved.checkpoint(), unsaved.checkpoint()
    job = unsaved.submit("echo new > file; echo armed; sleep 300")
    wait_for_output(job, b"armed")
    cluster.lose(first)
    job.wait()
    start("b")
    for space in (saved, unsaved):
        assert space.run("cat file").stdout == b"old\n"
    saved.remove()
    with pytest.raises(RequestRefused, match="moved before its latest changes were saved"):
        unsaved.remove()
    start("a")
    until(lambda: unsaved.status().message)
    with pytest.raises(RequestRefused, match="has set aside in"):
        unsaved.remove()
