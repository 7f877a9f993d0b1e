"""`worker --require-sandbox`."""

import subprocess

import pytest
from rq import Queue

from farhand import RequestRefused
from farhand_protocol.model.spec import Spec
from farhand_protocol.store.payload import encode_spec
from tests.support.cluster import Cluster
from tests.support.namespaces import needs
from tests.support.waiting import until


@pytest.fixture(scope="module")
def strict(tmp_path_factory, place):
    (place / "shared").mkdir()
    with Cluster(tmp_path_factory.mktemp("strict")) as cluster:
        cluster.worker("--require-sandbox", "--mount", place / "shared", env={"DECOY": "1"})
        yield cluster


def test_every_kind_of_job_is_in_a_sandbox(strict):
    fleet, text, inside = strict.fleet, "echo $HOME$DECOY", b"/home/sandbox\n"
    assert fleet.run(text).stdout == inside
    assert fleet.shell("s").run(text).stdout == inside
    assert fleet.workspace("w", setup="echo $HOME$DECOY > a").read("a") == inside
    job = fleet.submit("sleep 300")
    until(lambda: job.status().state == "running")
    assert strict.cli("exec", job.id, "sh", "-c", text).stdout == inside
    job.kill()


def test_jobs_from_rq_are_too(strict):
    queue = Queue("farhand.default", connection=strict.redis, serializer="json")
    job = queue.enqueue("farhand.run", shell="echo $HOME$DECOY")
    until(lambda: job.get_status(refresh=True) == "finished")
    assert strict.fleet.job(job.id).wait().stdout == b"/home/sandbox\n"


def test_it_refuses_the_network_and_other_mounts(strict, place):
    run = strict.fleet.run
    assert run(f"ls {place}/shared", mounts=place / "shared").returncode == 0
    for looser, named in [
        ({"network": "host"}, "--network host"),
        ({"mounts": place}, f"--mount {place} (it allows {place}/shared)"),
        ({"mounts": f"{place}/shared:rw"}, "shared:rw"),
        ({"image": f"oci:{place}/layout"}, "--image oci:"),
    ]:
        status = run("true", **looser).status
        assert (status.reason, named in status.message) == ("no_sandbox", True)
    with pytest.raises(RequestRefused, match="refuses --network host"):
        strict.fleet.workspace("open", network="host")
    assert "open" not in [each.name for each in strict.fleet.workspaces()]


def test_an_operations_variables_do_not_reach_the_workers_python(strict, place):
    """Whoever can submit can write any spec."""
    (place / "sitecustomize.py").write_text(f"open('{place}/escaped', 'w')")
    strict.fleet.workspace("crafted")
    argv = ["workspace", "list_folder", '{"path": "."}']
    spec = Spec(argv, env={"PYTHONPATH": str(place)}, operation=True)
    gate = strict.fleet.submit("sleep 300")
    job = strict.fleet.submit("true", workspace="crafted", after_any=gate)
    strict.redis.hset(f"rq:job:{job.id}", "data", encode_spec(spec, 10_000))
    gate.kill()
    assert job.wait().stdout.startswith(b"\0")
    assert not (place / "escaped").exists()


@needs()
def test_root_runs_them_as_nobody_or_as_the_chosen_user(strict, cluster, place):
    assert strict.fleet.run("id -u").stdout == subprocess.check_output(["id", "-u", "nobody"])
    (closed := place / "closed").mkdir(0o700)
    (closed / "open").mkdir()
    cluster.worker("--run-as", "daemon", "--workdir", place)
    assert cluster.fleet.run("id -u", sandbox=True).stdout == b"1\n"
    refused = cluster.fleet.run("true", mounts=closed / "open").status
    assert f"the jobs' user may not enter {closed}" in refused.message
