"""`farhand store set` and `show`, and the local cluster's own store."""

import json
import os
import shutil
import stat

import pytest

from farhand import InvalidInput, RequestRefused, StoreFailed
from tests.objects.helpers import wait_until_empty
from tests.support.cluster import Cli, Cluster
from tests.support.s3 import TestStore
from tests.support.waiting import until


@pytest.fixture
def tree(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(os.urandom(300_000))
    return tree


def store_check(fleet):
    return next((it.level, it.message) for it in fleet.doctor() if it.name == "store")


def test_set_and_show(cluster, disks):
    shown = json.loads(cluster.cli("store", "show", "--json").stdout)
    assert shown == {"url": None, "chunks": 0, "size": 0, "problem": None}
    assert store_check(cluster.fleet)[0] == "ok"
    url = (disks / "a b").as_uri()
    assert json.loads(cluster.cli("store", "set", url + "/", "--json").stdout)["url"] == url
    assert url.encode() in cluster.cli("store", "show").stdout
    assert store_check(cluster.fleet) == ("ok", f"{url} works from this machine, and holds 0 bytes")
    assert [each.name for each in disks.rglob("*") if each.is_file()] == ["marker"]


@pytest.mark.parametrize(
    "url",
    [
        *("", "/tmp/x", "file://relative/x", "file:///a%00b", "gs://bucket", "s3://", None),
        *("s3://key:hunter2@bucket/x", "s3://key:hun/ter2@bucket", "s3://bucket/?secret=hunter2"),
        *("s3://bucket/../x", "s3://bucket/a b", "file:///\ud800"),
    ],
)
def test_bad_url_is_refused_without_being_repeated(fleet, url):
    with pytest.raises(InvalidInput) as refusal:
        fleet.set_store(url)
    assert "ter2" not in str(refusal.value)


def test_place_that_cannot_be_written_is_refused(cluster, tmp_path):
    (tmp_path / "file").touch()
    for path, cause in [("file", "Not a directory"), ("not/mounted", "No such file")]:
        with pytest.raises(StoreFailed, match=cause):
            cluster.fleet.set_store((tmp_path / path).as_uri())
    assert cluster.fleet.store().url is None


@pytest.mark.slow
def test_wrong_or_missing_credentials_are_named(cluster, s3_server):
    env, command = s3_server.variables(), ("store", "set", "s3://farhand/denied")
    wrong = cluster.cli(*command, env=env | {"AWS_SECRET_ACCESS_KEY": "hunter2"})
    assert (wrong.returncode, len(wrong.stderr.splitlines())) == (125, 1)
    assert b"SignatureDoesNotMatch" in wrong.stderr
    # If obstore did look for an instance's role, it would ask only the test's own server.
    bare = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"), s3_server.url)
    assert b"has no AWS_ACCESS_KEY_ID" in cluster.cli(*command, env=bare).stderr
    assert cluster.cli(*command, env=env).returncode == 0
    assert s3_server.secret not in str(cluster.redis.hgetall("farhand:store"))


@pytest.mark.slow
def test_own_variables_come_first_and_no_job_inherits_them(cluster, s3_server, tree):
    env = {f"FARHAND_{name}": value for name, value in s3_server.variables().items()}
    env |= s3_server.variables(f"{s3_server.url}/wrong") | {"AWS_ACCESS_KEY_ID": "job"}
    env["AWS_SECRET_ACCESS_KEY"] = "job"
    assert cluster.cli("store", "set", "s3://farhand/own", env=env).stderr == b""
    cluster.worker(env=env)
    done = cluster.cli("run", "--sync", tree, "env", env=env)
    assert (done.returncode, s3_server.secret.encode() in done.stdout) == (0, False)


def test_folder_that_is_not_shared_is_found_out(cluster, folder_store, disks, tree):
    (disks / "store").rename(disks / "elsewhere")
    (disks / "store").mkdir()
    with pytest.raises(StoreFailed, match="is not the fleet's store"):
        cluster.fleet.submit("true", sync=tree)
    assert list((disks / "store").iterdir()) == []
    assert store_check(cluster.fleet)[0] == "error"


def test_objects_get_the_mode_of_the_folder(cluster, disks, tree):
    (folder := disks / "store").mkdir()
    folder.chmod(0o2770)
    cluster.fleet.set_store(folder.as_uri())
    assert cluster.cli("submit", "--sync", tree, "true", umask=0o077).returncode == 0
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.rglob("*")} == {0o2770, 0o660}


def test_changing_the_url_strands_nothing(cluster, folder_store, disks, tree):
    fleet, old, new = cluster.fleet, disks / "store", disks / "new"
    job = fleet.submit("wc -c <data", sync=tree)
    with pytest.raises(RequestRefused, match="copy all of it"):
        fleet.set_store(new.as_uri())
    shutil.copytree(old, new)
    (new / next(iter(folder_store.chunks()))).unlink()
    with pytest.raises(RequestRefused, match="lacks 1 of the chunks"):
        fleet.set_store(new.as_uri())
    shutil.copytree(old, new, dirs_exist_ok=True)
    fleet.set_store(new.as_uri())
    shutil.rmtree(old)
    cluster.worker()
    assert job.wait().stdout == b"300000\n"
    job.remove()
    wait_until_empty(cluster, TestStore.in_folder(new))
    assert fleet.set_store(old.as_uri()).url == old.as_uri()


def test_lost_store_can_be_given_up(cluster, folder_store, disks, tree):
    cluster.fleet.submit("true", sync=tree, queue="other")
    shutil.rmtree(disks / "store")
    with pytest.raises(RequestRefused, match="--force"):
        cluster.fleet.set_store(folder_store.url)
    assert cluster.cli("store", "set", "--force", folder_store.url).returncode == 0
    cluster.worker()
    assert cluster.fleet.run("wc -c <data", sync=tree).stdout == b"300000\n"


def test_two_fleets_on_one_url_leave_each_other_alone(cluster, any_store, tmp_path, tree):
    (tmp_path / "second").mkdir()
    with Cluster(tmp_path / "second") as second:
        second.fleet.set_store(any_store.url)
        waiting = second.fleet.submit("wc -c <data", sync=tree)
        theirs = any_store.chunks()
        cluster.worker()
        job = cluster.fleet.submit("true", sync=tree)
        job.wait()
        job.remove()
        until(lambda: any_store.chunks() == theirs)
        second.worker()
        assert waiting.wait().stdout == b"300000\n"


@pytest.mark.slow
def test_local_cluster_has_a_private_store_that_follows_its_home(cluster, disks, tree):
    def cli(home, *arguments):
        return Cli(cluster, FARHAND_HOME=str(disks / home))(*arguments)

    for home in ("old", "new"):
        cluster.callback(cli, home, "local", "stop")
    job = cli("old", "submit", "--delay=1h", "--sync", tree, "wc", "-c", "data").stdout.strip()
    assert cli("old", "local", "stop").returncode == 0
    (disks / "old").rename(disks / "new")
    folder = disks / "new/cluster/store"
    assert json.loads(cli("new", "store", "show", "--json").stdout)["url"] == folder.as_uri()
    assert {each.stat().st_mode & 0o077 for each in (folder, *folder.rglob("*"))} == {0}
    assert [cli("new", verb, job).returncode for verb in ("kill", "retry")] == [0, 0]
    assert cli("new", "attach", job).stdout == b"300000 data\n"

    cli("new", "local", "stop")
    shutil.rmtree(folder)
    done = cli("new", "run", "--sync", tree, "wc", "-c", "data")
    assert (done.stdout, b"it has a new one" in done.stderr) == (b"300000 data\n", True)
    for each in json.loads(cli("new", "ps", "-a", "--json").stdout):
        assert cli("new", "rm", each["id"]).returncode == 0
    cli("new", "local", "stop")
    assert [each.name for each in folder.rglob("*") if each.is_file()] == ["marker"]

    cli("new", "store", "set", (disks / "chosen").as_uri())
    cli("new", "local", "stop")
    assert b"/chosen" in cli("new", "store", "show").stdout
