"""Only a call that says what a workspace is to be makes one. Each belongs to whoever made it."""

import asyncio
import json

import pytest

from farhand import AsyncClient, InvalidInput, RequestRefused
from farhand_protocol.keys import KEY
from tests.support.cluster import Cluster, child


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    with Cluster(folder, password="s3cret-pw", restricted=True) as cluster:
        cluster.worker("-q", "default", "-q", "other")
        cluster.fleet.workspace("s1", sandbox=True)
        yield cluster


def everything(fleet):
    return (
        [each.name for each in fleet.workspaces()],
        [each.id for each in fleet.jobs()],
        [each.key for each in fleet.sessions()],
        fleet.limits(),
    )


@pytest.mark.parametrize(
    "words",
    [
        ["run", "-w", "s11", "true"],
        ["run", "-w", "s11", "--secret", "KEY", "--limit", "api=1", "true"],
        ["submit", "-w", "s11", "true"],
        ["map", "-w", "s11", "--shards", "3", "true"],
        ["map", "-w", "s{item}", "true"],
        ["session", "ask", "k", "-w", "s11", "hi", "--", *child("fake_claude")],
        ["shell", "k", "-w", "s11", "true"],
        ["exec", "-w", "s11", "true"],
        ["workspace", "create", "new", "--from", "s11"],
    ],
    ids=lambda words: " ".join(words[:5]),
)
def test_a_mistyped_name_is_refused_with_the_nearest(fleet, cli, words):
    before = everything(fleet)
    done = cli(*words, stdin=None, input=b"1\n11\n1\n" if "s{item}" in words else b"")
    assert (done.returncode, done.stderr.count(b"Did you mean 's1'?")) == (125, 1), done.stderr
    advice = b"`farhand snapshot ls`" if "--from" in words else b"`farhand workspace create s11`"
    assert advice in done.stderr
    assert everything(fleet) == before


def test_both_clients_refuse_it_with_the_nearest(shared, fleet):
    async def run():
        async with AsyncClient(shared.url) as client:
            await client.run("true", workspace="S1")

    for call in (lambda: fleet.submit("true", workspace="S1"), lambda: asyncio.run(run())):
        with pytest.raises(InvalidInput, match=r"no such workspace: S1 .*Did you mean 's1'\?"):
            call()


def test_a_removed_one_is_not_made_again_by_a_handle_or_a_session(fleet, key):
    space = fleet.workspace(key)
    space.shell(key).run("true")
    space.remove()
    for use in (space.run, space.submit, space.shell(key).run, fleet.shell(key).run):
        with pytest.raises(InvalidInput, match="no such workspace"):
            use("true")


def test_sync_or_a_sandbox_option_makes_one(fleet, key, tmp_path):
    (tmp_path / "note").write_text("synced")
    assert fleet.run("cat note", workspace=f"{key}-a", sync=tmp_path).stdout == b"synced"
    assert fleet.run("pwd", workspace=f"{key}-b", allow_hosts="a.test").stdout == b"/workspace\n"
    with fleet.batch(["pwd"], ["c", "d"], workspace=key + "-{item}", sandbox=True) as batch:
        assert [each.stdout for each in batch.results()] == [b"/workspace\n"] * 2
    assert sum(each.name.startswith(key) for each in fleet.workspaces()) == 4


def test_a_job_for_another_queue_is_refused(fleet, key):
    before = everything(fleet)
    with pytest.raises(RequestRefused, match="in the queue default; leave out -q other"):
        fleet.submit("true", workspace="s1", queue="other")
    assert everything(fleet) == before
    space = fleet.workspace(key, queue="other")
    for asked in (None, "other"):
        assert space.run("true", queue=asked).status.queue == "other"


def test_each_way_of_making_one_records_its_owner(fleet, cli, key, tmp_path):
    for words in (
        ["workspace", "create", f"{key}-1"],
        ["workspace", "create", f"{key}-2", "--from", "s1"],
        ["run", "-w", f"{key}-3", "--sync", str(tmp_path), "true"],
        ["run", "-w", f"{key}-4", "--sandbox", "true"],
    ):
        cli(*words, env={"FARHAND_USER": "ann"}, check=True)
    hers = [f"{key}-{number}" for number in "1234"]
    assert [each.name for each in fleet.workspaces(user="ann")] == hers
    listed = json.loads(cli("workspace", "ls", "--user", "ann", "--json").stdout)
    assert [(each["name"], each["user"]) for each in listed] == [(name, "ann") for name in hers]
    assert b" ann " in cli("workspace", "ls").stdout


def test_another_users_is_removed_only_by_force(fleet, cli, key):
    cli("workspace", "create", key, env={"FARHAND_USER": "bob"}, check=True)
    refused = cli("workspace", "rm", key)
    assert (refused.returncode, b"belongs to bob" in refused.stderr) == (125, True)
    assert fleet.workspace(key).status().user == "bob"
    cli("workspace", "rm", "--force", key, check=True)
    assert fleet.workspaces(user="bob") == []


def test_one_without_an_owner_is_open_to_every_user(shared, fleet, key, tmp_path, monkeypatch):
    fleet.workspace(key, sync=tmp_path, setup="true")
    shared.redis.hdel(KEY["workspace"] + key, "user", "setups")
    monkeypatch.setenv("FARHAND_USER", "eve")
    space = fleet.workspace(key, sync=tmp_path, setup="true")
    assert (space.run("true").returncode, space.status().user) == (0, None)
    space.remove()
