"""TLS, ACLs, Sentinel, another user, and a wrong clock."""

import json
import os
import pwd
import re
import shlex
import tempfile
from pathlib import Path

import pytest
import trustme

import farhand_protocol
from tests.support.acl import documented_acl
from tests.support.cluster import Cluster, child, gate
from tests.support.sentinel import watched_pair
from tests.support.servers import Sentinel, free_port
from tests.support.waiting import processes_of, until, wait_for_output, wait_for_processes

ROOT = Path(__file__).parents[2]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")


@pytest.mark.slow
def test_tls_with_client_certificates(tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pem = tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    options = ["--tls-port", str(port), "--tls-ca-cert-file", ca]
    with Cluster(tmp_path, *options, "--tls-cert-file", pem, "--tls-key-file", pem) as cluster:
        bare = f"rediss://localhost:{port}"
        url = f"{bare}?ssl_ca_certs={ca}&ssl_certfile={pem}&ssl_keyfile={pem}"
        cluster.worker(url=url)
        run = cluster.cli("--url", url, "run", "head", "-c", "20M", "/dev/zero")
        assert (run.returncode, len(run.stdout), run.stderr) == (0, 20 << 20, b"")
        for wrong, cause in [
            (bare, b"certificate verify failed"),
            (url.replace("localhost", "127.0.0.1"), b"certificate is not valid for '127.0.0.1'"),
            (f"{bare}?ssl_ca_certs={ca}", b"cannot reach"),
            (f"{bare}?ssl_ca_certs=/no/such", b"ssl_ca_certs cannot be read: '/no/such'"),
            (f"redis://127.0.0.1:{port}", b"cannot reach"),
        ]:
            refused = cluster.cli("--url", wrong, "ps")
            assert (refused.returncode, len(refused.stderr.splitlines())) == (125, 1)
            assert cause in refused.stderr


def test_documented_acl_is_exactly_what_the_code_calls(shared):
    folder = Path(farhand_protocol.__file__).parent
    files = [it for kind in ("lua", "py") for it in folder.rglob(f"*.{kind}")]
    source = "".join(each.read_text() for each in files if each.name != "own_server.py")
    words = {each.lower() for each in re.findall(r"""['"]([A-Z]+)['"]""", source)}
    commands = {name.partition("|")[0] for name in shared.redis.command()}
    granted = {word[1:].split("|")[0] for word in documented_acl() if word.startswith("+")}
    # redis-py sends the first two. The manual gives the others as optional, or everyone has them.
    assert granted - {"select", "client"} == words & commands - {"config", "script", "hello"}


@pytest.mark.slow
def test_documented_acl_is_enough(cluster):
    cluster.redis.execute_command(*documented_acl())
    url = f"redis://farhand:PASSWORD@127.0.0.1:{cluster.server.port}/3?client_name=ours"
    worker = cluster.worker("--keep", "3s", "--heartbeat", "0.1", url=url)
    fleet = cluster.client(url)
    options = {"name": "n", "tags": {"a": "b"}, "on": {"worker": "w1"}, "idempotency_key": "k"}
    assert fleet.run("seq 99999; false", retries=1, max_output="1k", **options).returncode == 1
    job = fleet.submit(child("reports_signals"), front=True, delay=0.1, queue_timeout="1h")
    wait_for_output(job, b"armed")
    job.send_signal("USR1")
    job.kill()
    job.retry()
    job.kill()
    assert next(job.events(tail=1)).attempt == 2
    assert fleet.run("wc -c", input=bytes(200_000)).stdout == b"200000\n"
    fleet.job(job.id[:5]).remove()
    until(lambda: not fleet.jobs())
    fleet.drain("w1")
    assert worker.process.wait() == 0
    assert cluster.redis.acl_log() == []
    assert "WARNING" not in worker.log
    assert "error" not in {check.level for check in fleet.doctor()}


def test_missing_right_is_named(cluster):
    cluster.redis.execute_command(*documented_acl(), "-fcall")
    run = cluster.cli("--url", f"redis://farhand:PASSWORD@127.0.0.1:{cluster.server.port}", "ps")
    assert (run.returncode, b"+fcall" in run.stderr) == (125, True)


def test_planned_failover_moves_connections_while_the_old_primary_takes_writes(tmp_path):
    with watched_pair(tmp_path) as (cluster, replica, sentinel):
        fleet = cluster.client(f"redis+sentinel://:pw@127.0.0.1:{sentinel.port}/fleet")
        fleet.submit("true")
        # What a failover does, but nobody ever demotes the old primary.
        replica.redis.execute_command("REPLICAOF", "NO", "ONE")
        sentinel.redis.execute_command("SENTINEL", "REMOVE", "fleet")
        sentinel.redis.execute_command("SENTINEL", "MONITOR", "fleet", "127.0.0.1", replica.port, 1)
        until(lambda: replica.redis.exists("rq:job:" + fleet.submit("true").id))


def test_stale_sentinel_listed_first_is_passed_over(tmp_path):
    with watched_pair(tmp_path) as (cluster, _, sentinel):
        stale = Sentinel(tmp_path / "stale", f"sentinel monitor fleet 127.0.0.1 {free_port()} 2")
        cluster.callback(stale.kill)
        hosts = f"127.0.0.1:{stale.port},127.0.0.1:{sentinel.port}"
        assert cluster.client(f"redis+sentinel://:pw@{hosts}/fleet").jobs() == []


@pytest.mark.slow
def test_jobs_outlive_a_sentinel_failover(tmp_path):
    with watched_pair(tmp_path) as (cluster, replica, sentinel):
        primary = cluster.server
        sentinel.redis.execute_command("ACL", "SETUSER", "asker", "on", ">spw", "+@all")
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
        url = f"redis+sentinel://:pw@{hosts}/fleet?sentinel_username=asker&sentinel_password=spw"

        cluster.worker(url=url)
        fleet = cluster.client(url)
        sleeper = fleet.submit(["sleep", "300"])
        run = cluster.cli.start(
            "--url", url, "run", "-c", f"echo a; {gate(tmp_path / 'go')}; echo b"
        )
        assert run.stdout.readline() == b"a\n"
        written = primary.redis.info()["master_repl_offset"]
        until(lambda: replica.redis.info()["slave_repl_offset"] >= written)
        primary.kill()
        (tmp_path / "go").touch()

        assert (run.stdout.read(), run.wait()) == (b"b\n", 0)
        assert replica.redis.info()["role"] == "master"
        assert sleeper.kill().signal == "SIGTERM"
        assert fleet.run("echo after").stdout == b"after\n"
        for wrong, cause in [
            (url.replace("/fleet", "/other"), b"no such service"),
            (url.replace("=spw", "=hunter2"), b"refused the login"),
            (sentinel.url, b"is a Sentinel"),
        ]:
            refused = cluster.cli("--url", wrong, "ps")
            assert (refused.returncode, cause in refused.stderr) == (125, True)
            assert b"hunter2" not in refused.stderr


@needs_root
def test_run_as_keeps_the_job_away_from_the_worker(tmp_path):
    nobody = pwd.getpwnam("nobody")
    with Cluster(tmp_path, password="s3cret") as cluster, tempfile.TemporaryDirectory() as closed:
        worker = cluster.worker("--run-as", "nobody", "--workdir", "/")
        fleet, pid = cluster.fleet, worker.process.pid
        identity = fleet.run("echo $(id -u) $(id -G) $HOME $USER > /dev/stdout", text=True)
        assert identity.stdout.split() == [*map(str, nobody[2:4]), nobody.pw_dir, "nobody"]
        for forbidden in (f"kill -0 {pid}", "kill -0 $PPID", f"cat /proc/{pid}/environ"):
            assert fleet.run(forbidden).returncode == 1
        assert b"s3cret" not in fleet.run(f"env; cat /proc/{pid}/cmdline").stdout
        Path(closed, "inside").mkdir(0o777)
        assert fleet.run("true", cwd=f"{closed}/inside").reason == "bad_cwd"
        job = fleet.submit("(setsid sleep 300 &); sleep 300; :")
        wait_for_processes(job, "sleep", 2)
        job.kill()
        assert processes_of(job.id) == []
        refused = cluster.cli("worker", "--run-as", "nobody", "--url", cluster.url, cwd="/")
        assert (refused.returncode, b"set FARHAND_URL" in refused.stderr) == (125, True)
        refused = cluster.cli("worker", "--run-as", "nobody", "--workdir", closed)
        assert (refused.returncode, b"may not enter" in refused.stderr) == (125, True)
        assert fleet.run(["no-such-program"], env={"PATH": f"{closed}:/bin"}).returncode == 127


@pytest.mark.slow
@pytest.mark.parametrize("minutes", [-10, 10])
def test_wrong_clock_on_a_worker_has_no_effect(cluster, tmp_path, minutes):
    (tmp_path / "sitecustomize.py").write_text(
        f"import time\nreal = time.time\ntime.time = lambda: real() + {minutes * 60}\n"
        "time.time_ns = lambda: int(time.time() * 1e9)"
    )
    other = cluster.worker("--lease", "3", "-q", "other")
    worker = cluster.worker(
        "--lease", "3", "--log-format", "json", env={"PYTHONPATH": str(tmp_path)}
    )
    status = cluster.fleet.run("sleep 4", timeout=60, retries=1).status
    assert (status.state, status.attempt) == ("succeeded", 1)
    assert 4 <= (status.finished_at - status.submitted_at).total_seconds() < 60
    assert len(cluster.fleet.workers()) == 2
    wrong_time = json.loads(worker.log.splitlines()[0])["time"]
    assert wrong_time[:16] != other.log[:16]


@needs_root
def test_systemd_unit_starts_a_worker_that_can_drain_and_is_not_its_jobs_user(cluster, tmp_path):
    text = (ROOT / "examples/farhand-worker.service").read_text().replace("\\\n", " ")
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)$", text))
    assert (unit["KillMode"], unit.keys() & {"User", "StateDirectory"}) == ("mixed", set())
    assert unit["Delegate"] == "yes"
    here = {"farhand": "nobody", "/var/lib/farhand": "/", "/var/lib/farhand-worker": tmp_path / "d"}
    _, _, *options = (here.get(word, word) for word in shlex.split(unit["ExecStart"]))
    worker = cluster.worker(*options)
    job = cluster.fleet.run(f"id -un; kill -0 {worker.process.pid}")
    assert (job.stdout, job.returncode) == (b"nobody\n", 1)
    worker.process.terminate()
    assert worker.process.wait() == 0


def test_server_with_hello_disabled_works(tmp_path):
    with Cluster(tmp_path, "--rename-command", "HELLO", "") as cluster:
        cluster.worker()
        assert cluster.fleet.run("echo hi").stdout == b"hi\n"
        cluster.redis.execute_command(*documented_acl(), "-info")
        url = f"redis://farhand:PASSWORD@127.0.0.1:{cluster.server.port}"
        refused = cluster.cli("--url", url, "ps")
        assert (refused.returncode, b"neither HELLO nor INFO" in refused.stderr) == (125, True)
