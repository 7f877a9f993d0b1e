"""A job cannot learn its worker's Redis password, even if they have the same user."""

import os
import pwd
import secrets
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

from farhand.local import cluster as local
from farhand.local.home import Home
from tests.support.cluster import Cluster, child
from tests.support.namespaces import AS_TESTER, in_namespace, needs, open_python_to_all
from tests.support.waiting import read_each

pytestmark = needs()

SECRET = secrets.token_hex(8)
PASSWORD = f"{SECRET}/+"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.redis.config_set("requirepass", PASSWORD)
        cluster.address = f"127.0.0.1:{cluster.server.port}"
        cluster.url = f"redis://:{quote(PASSWORD, safe='')}@{cluster.address}"
        cluster.fleet = cluster.client()
        yield cluster


@pytest.fixture
def data():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def unprivileged():
    return in_namespace(open_python_to_all()) + AS_TESTER


def places_with(text, cluster, worker):
    command = child("searches_worker", str(worker.process.pid), text[::-1])
    return set(cluster.fleet.run(command, text=True, check=True).stdout.split())


@pytest.mark.parametrize("way", ["variable", "flag", "option in a flag", "flag and no variables"])
def test_it_is_nowhere_in_proc(cluster, way):
    url = cluster.url
    if way == "option in a flag":
        url = f"redis://{cluster.address}?password={quote(PASSWORD, safe='')}"
    options = [] if way == "variable" else ["--url", url]
    prefix = unprivileged() + ["env", "-i"] * (way == "flag and no variables")
    worker = cluster.worker(*options, "--label", "still=shown", prefix=prefix)
    assert places_with(SECRET, cluster, worker) == set()
    assert "cmdline" in places_with("still=shown", cluster, worker)


def test_variables_that_hold_it_are_not_passed_on(cluster):
    env = {"REDIS_PASSWORD": PASSWORD, "BROKER": f"{cluster.url}/1", "OTHER": "redis://:harmless@x"}
    env["REDIS_ARGS"] = f"--requirepass {PASSWORD} --save 1"
    worker = cluster.worker(prefix=unprivileged(), env=env)
    assert places_with(SECRET, cluster, worker) == set()
    assert places_with("harmless", cluster, worker) == {"environ", "mem"}
    assert SECRET not in cluster.fleet.run(["env"], text=True).stdout
    assert "jobs do not get the variable REDIS_PASSWORD" in worker.log


def test_jobs_keep_the_users_name_if_that_is_the_password(cluster):
    cluster.worker(env={"USER": PASSWORD, "COPY": PASSWORD})
    assert cluster.fleet.run('echo "$USER,$COPY"', text=True).stdout == f"{PASSWORD},\n"


def test_unprivileged_worker_still_has_terminals_sandboxes_and_diagnosis(cluster, data):
    data.chmod(0o777)
    cluster.worker("--data", data, prefix=unprivileged(), env={"LC_ALL": "", "LANG": "C"})
    fleet = cluster.fleet
    assert fleet.run("tty", tty=True, sandbox=True, check=True).stdout.startswith(b"/dev/pts/")
    assert fleet.run("printenv LC_CTYPE").stdout == b""
    assert fleet.submit(["cat"], stdin=True).interact(wait=30).reason == "input"


def test_local_cluster_is_not_given_a_fleets_url(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("FARHAND_URL", cluster.url)
    cluster.callback(local.stop, home := Home(tmp_path / "home"))
    local.start(home)
    supervisor = psutil.Process(home.read_facts()["pid"])
    family = [supervisor, *supervisor.children(recursive=True)]
    for part in ("environ", "cmdline"):
        found = read_each(family, part)
        assert supervisor in found
        assert SECRET not in repr(found)


@pytest.mark.slow
def test_run_as_takes_over_the_data_of_a_worker_that_had_the_jobs_user(cluster, data):
    nobody, fleet = pwd.getpwnam("nobody"), cluster.fleet
    os.chown(data, nobody.pw_uid, nobody.pw_gid)
    data.chmod(0o755)
    become = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    earlier = cluster.worker("--data", data, prefix=in_namespace(open_python_to_all()) + become)
    spaces = [
        fleet.workspace(name, setup="echo old > note; git init -q; echo note > .gitignore", **more)
        for name, more in [("plain", {}), ("boxed", {"sandbox": True})]
    ]
    earlier.process.terminate()
    assert earlier.process.wait() == 0
    cluster.worker("--data", data, "--run-as", "nobody", "--workdir", "/")
    for space in spaces:
        assert space.run("echo new >> note; cat note", check=True).stdout == b"old\nnew\n"
    [disk] = data.iterdir()
    for folder in (data, disk, disk / ".sandboxes"):
        assert fleet.run(["test", "-w", str(folder)]).returncode == 1
