"""A store that is down, slow, full or damaged gives an error or a retry, never a wrong file."""

import os
import threading

import pytest
import zstandard

from farhand_protocol.keys import KEY
from tests.objects.helpers import move_output_now, wait_until_empty
from tests.support.cluster import gate
from tests.support.s3 import TestStore
from tests.support.waiting import until, wait_for_state


@pytest.fixture
def tree(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(os.urandom(1 << 20))
    return tree


@pytest.fixture
def impatient(cluster, s3_server, monkeypatch):
    place = TestStore.in_bucket(s3_server, cluster)
    return place.attach(cluster, monkeypatch, FARHAND_STORE_TIMEOUT="3s")


DAMAGES = {
    "flipped": lambda frame: frame[:-99] + bytes([frame[-99] ^ 1]) + frame[-98:],
    "cut": lambda frame: frame[:-1],
    "longer": lambda frame: frame + zstandard.compress(b"more"),
    "empty": lambda _: b"",
    "another": lambda frame: zstandard.compress(zstandard.decompress(frame)[::-1]),
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_chunk_is_named_and_sending_it_again_repairs_it(cluster, any_store, tree, damage):
    job = cluster.fleet.submit("cat data", sync=tree)
    chunks = any_store.chunks()
    name, objects = max(chunks, key=chunks.get), any_store.objects
    if DAMAGES[damage]:
        objects.put(name, DAMAGES[damage](bytes(objects.get(name).bytes())))
    else:
        objects.delete(name)
    cluster.worker()
    result = job.wait()
    assert (result.reason, result.stdout) == ("sync_failed", b"")
    assert name in result.status.message
    assert cluster.fleet.run("cat data", sync=tree).stdout == (tree / "data").read_bytes()


def test_damaged_collected_files_and_output_are_not_delivered(cluster, folder_store, tmp_path):
    cluster.worker()
    job = cluster.fleet.submit("seq 9999 | tee out", collect=["out"])
    move_output_now(cluster, job)
    for name in folder_store.chunks():
        folder_store.objects.put(name, zstandard.compress(b"wrong"))
    for command in (("get", job.id, "--out", tmp_path / "got"), ("logs", job.id)):
        done = cluster.cli(*command)
        assert (done.returncode, done.stdout, b"has damaged" in done.stderr) == (125, b"", True)
    assert not (tmp_path / "got/out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "lag"])
def test_outage_fails_uploads_and_running_jobs_go_on(cluster, impatient, tree, tmp_path, fault):
    fleet = cluster.fleet
    cluster.worker()
    doomed = fleet.submit("true", sync=tree)
    doomed.wait()
    running = fleet.submit(f"{gate(tmp_path / 'go')}; seq 9999 | tee out", collect=["out"])
    wait_for_state(running, "running")
    getattr(impatient.proxy, fault)()
    doomed.remove()
    refused = cluster.cli("submit", "--sync", tree, "true")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (125, 1)
    assert f"the store {impatient.url}: ".encode() in refused.stderr
    assert not cluster.redis.exists(KEY["uploads"])
    assert fleet.run("echo plain").stdout == b"plain\n"
    (tmp_path / "go").touch()
    result = running.wait()
    assert (result.reason, result.stdout[-5:]) == ("collect_failed", b"9999\n")
    until(lambda: fleet.store().problem)

    impatient.proxy.heal()
    assert cluster.cli("get", running.id, "--out", tmp_path / "got").returncode == 0
    assert (tmp_path / "got/out").read_bytes() == result.stdout
    move_output_now(cluster, running)
    running.remove()
    until(lambda: not impatient.chunks() and not fleet.store().problem)


@pytest.mark.slow
def test_stalled_download_holds_up_no_job_with_a_cached_tree(cluster, s3_store, tree, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "data").write_text("other")
    stalled = cluster.fleet.submit("cat data", sync=other, delay="1h")
    stalled.kill()
    cluster.worker()
    assert cluster.fleet.submit("true", sync=tree).wait().returncode == 0
    s3_store.proxy.lag()
    stalled.retry()
    wait_for_state(stalled, "running")
    assert cluster.fleet.run("true", sync=tree).returncode == 0
    s3_store.proxy.heal()
    assert stalled.wait().stdout == b"other"


@pytest.mark.slow
def test_short_outage_is_waited_out(cluster, s3_store, tree):
    cluster.worker()
    s3_store.proxy.cut()
    threading.Timer(1, s3_store.proxy.heal).start()
    assert cluster.fleet.run("cat data", sync=tree).stdout == (tree / "data").read_bytes()


@pytest.mark.slow
def test_slow_store_is_waited_for_while_it_answers(cluster, impatient, tree):
    (tree / "data").write_bytes(os.urandom(40 << 20))
    cluster.worker()
    impatient.proxy.delay = 0.1
    job = cluster.fleet.submit("wc -c <data", sync=tree)
    assert int(job.wait().stdout) == 40 << 20
    job.remove()
    wait_until_empty(cluster, impatient)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_full_folder_is_named_and_the_upload_is_given_back(cluster, disks, tree):
    (tree / "data").write_bytes(os.urandom(8 << 20))
    script = f"""mount -t tmpfs -o size=2m tmpfs {disks} && farhand store set {disks.as_uri()} &&
        farhand submit --sync {tree} true"""
    done = cluster.cli.shell(f"unshare --mount sh -c '{script}'")
    assert (done.returncode, len(done.stderr.splitlines())) == (125, 1)
    assert b"No space left on device" in done.stderr
    assert not cluster.redis.exists(KEY["uploads"], KEY["objects"], KEY["chunks"])


@pytest.mark.slow
@pytest.mark.parametrize("sandboxed", [True], indirect=True)
def test_sandboxed_job_gets_no_credentials(cluster, s3_store, s3_server, tree):
    cluster.worker()
    command = "env; cat /proc/[0-9]*/environ; wc -c <data >out"
    result = cluster.fleet.run(command, sync=tree, collect=["out"])
    assert (result.returncode, b"FARHAND_JOB_ID" in result.stdout) == (0, True)
    assert s3_server.secret.encode() not in result.stdout
