"""`exec` and `forward`."""

import json
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from farhand import FarhandError, InvalidInput, RequestRefused
from tests.support.cluster import Cluster, also_sandboxed
from tests.support.waiting import TIMEOUT, processes_of, read_each, until, wait_for_output
from tests.workspaces.forward_support import dial, read_all, relays, serving

SERVES_NOTE = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer:
        peer.sendall(open("note", "rb").read())
"""


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Its one slot is taken by `job`."""
    folder = tmp_path_factory.mktemp("beside")
    with Cluster(folder, password="s3cret-pw", restricted=True) as cluster:
        cluster.worker("--slots", "1", "--data", str(folder / "data"))
        cluster.fleet.workspace("w").run("echo kept > note", check=True)
        (folder / "tree/sub").mkdir(parents=True)
        (folder / "tree/sub/note").write_text("synced\n")
        cluster.job = cluster.fleet.submit(
            "echo armed; sleep 600", sync=folder / "tree", cwd="sub", env={"A": "1", "B": "1"}
        )
        wait_for_output(cluster.job, b"armed")
        yield cluster


def test_exec_has_the_jobs_folder_and_variables_and_its_own_status(full):
    done = full.cli("exec", full.job.id, "-e", "B=2", "-c", "cat note; echo $A$B; exit 3")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"synced\n12\n", b"")


@also_sandboxed
@pytest.mark.parametrize("in_workspace", [False, True])
def test_exec_and_forward_reach_a_jobs_files_and_server(fleet, cli, tmp_path, key, in_workspace):
    (tmp_path / "note").write_text("synced")
    server = [sys.executable, "-c", SERVES_NOTE]
    with fleet.scope() as scope:
        job = scope.submit(server, sync=tmp_path, workspace=key if in_workspace else None)
        port = int(wait_for_output(job, rb"(\d+)\n")[1])
        done = cli("exec", job.id, "-t", "-c", "cat note; echo changed > note; exit 3")
        assert (done.returncode, done.stdout) == (3, b"synced")
        target = {"workspace": key} if in_workspace else {"job": job}
        with fleet.forward(port, **target) as local, dial(local) as peer:
            assert read_all(peer) == b"changed\n"


def test_exec_takes_input_and_a_terminal(full):
    assert full.cli("exec", "-i", full.job.id, "--", "cat", stdin=None, input=b"x").stdout == b"x"
    assert full.cli("exec", full.job.id, "-t", "test", "-t", "1").returncode == 0


def test_exec_in_a_workspace_and_beside_a_job_there(full):
    assert full.cli("exec", "-w", "w", "cat", "note").stdout == b"kept\n"
    with full.fleet.exec("echo armed; sleep 600", workspace="w") as first:
        wait_for_output(first, b"armed")
        with full.fleet.exec(["cat", "note"], job=first) as second:
            result = second.wait()
    assert (result.stdout, result.status.workspace) == (b"kept\n", "w")
    assert not processes_of(first.id)


def test_exec_beside_a_shells_command(full, tmp_path):
    shell = full.fleet.shell("sh", cwd=tmp_path)
    wait_for_output(turn := shell.submit("echo armed; sleep 600"), b"armed")
    assert full.cli("exec", turn.id, "pwd").stdout.decode().strip() == str(tmp_path)
    shell.close()


def test_signal_reaches_the_command_and_not_the_job(full):
    text = "trap 'exit 7' TERM; echo armed; while :; do sleep 0.02; done"
    process = full.cli.start("exec", full.job.id, "-c", text)
    assert process.stdout.readline() == b"armed\n"
    process.terminate()
    assert process.wait() == 7
    assert full.job.status().state == "running"


def test_refusals_name_the_cause(full):
    queued = full.fleet.submit("true")
    for keywords, error, cause in [
        ({"job": queued}, RequestRefused, r"not running \(queued\)"),
        ({"workspace": "none"}, InvalidInput, "no such workspace"),
        ({}, InvalidInput, "either a job or a workspace"),
    ]:
        with pytest.raises(error, match=cause), full.fleet.exec("true", **keywords):
            pass
        with pytest.raises(error, match=cause), full.fleet.forward(1, **keywords):
            pass
    queued.kill()
    assert b"the command is empty" in full.cli("exec", full.job.id).stderr
    assert b"not PORT or LOCAL:PORT" in full.cli("forward", "-w", "w", "host:80").stderr
    assert b"the port" in full.cli("forward", "-w", "w", "0:70000").stderr


def test_worker_without_a_disk_and_forward_that_ends_with_its_job(cluster, tmp_path):
    (tmp_path / "file").touch()
    cluster.worker("--data", str(tmp_path / "file/data"))
    wait_for_output(job := cluster.fleet.submit("echo armed; sleep 600"), b"armed")
    with serving(lambda peer: peer.sendall(b"hi")) as port:
        process = cluster.cli.start("forward", job.id, f"0:{port}", "--json")
        with dial(json.loads(process.stdout.readline())["local_port"]) as peer:
            assert read_all(peer) == b"hi"
        job.kill()
    assert process.wait() == 0
    assert b"has ended" in process.stderr.read()


@pytest.mark.slow
def test_connections_at_once_with_half_close_leave_nothing(full):
    together = threading.Barrier(3, timeout=TIMEOUT)

    def reverse(peer):
        together.wait()
        peer.sendall(read_all(peer)[::-1])

    def is_reversed(data):
        with dial(local) as peer:
            peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)
            return read_all(peer) == data[::-1]

    with serving(reverse) as port, full.fleet.forward(port, job=full.job) as local:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(is_reversed, [b"", b"short", os.urandom(12_000_000)]))
        until(lambda: not relays(full.fleet))


def test_caller_may_go_on_after_the_server_has_finished(full):
    received = []

    def listen(peer):
        peer.shutdown(socket.SHUT_WR)
        received.append(read_all(peer))

    with serving(listen) as port, full.fleet.forward(port, workspace="w") as local:
        with dial(local) as peer:
            assert read_all(peer) == b""
            peer.sendall(b"late")
        assert until(lambda: received) == [b"late"]


def test_caller_that_does_not_read_stops_the_server_and_nothing_read_is_kept(full):
    sent, blocked = [0], threading.Event()

    def flood(peer):
        peer.settimeout(1)
        with suppress(ConnectionError):
            while True:
                try:
                    sent[0] += peer.send(bytes(1 << 16))
                except TimeoutError:
                    blocked.set()

    with serving(flood) as port, full.fleet.forward(port, workspace="w") as local:
        with dial(local) as peer:
            until(blocked.is_set)
            assert sent[0] < 50e6
            with peer.makefile("rb") as file:
                assert len(file.read(60_000_000)) == 60_000_000
            assert full.redis.info("memory")["used_memory"] < 30e6
        until(lambda: not relays(full.fleet))


def test_reset_is_passed_on(full):
    def reset(peer):
        peer.recv(1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        peer.close()

    with serving(reset) as port, full.fleet.forward(port, workspace="w") as local:
        with dial(local) as peer, pytest.raises(ConnectionResetError):  # noqa: PT012
            peer.sendall(b"x")
            peer.recv(1)
        with (
            pytest.raises(FarhandError, match="already in use"),
            full.fleet.forward(port, workspace="w", local_port=local),
        ):
            pass


def test_port_that_refuses_gets_a_message_and_the_forward_goes_on(full):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        process = full.cli.start("forward", "-w", "w", f"0:{port}", "--json")
        local = json.loads(process.stdout.readline())["local_port"]
        with dial(local) as peer, pytest.raises(ConnectionResetError):
            peer.recv(1)
        assert (
            f"port {port} on its worker: Connection refused" in process.stderr.readline().decode()
        )
        server.listen()
        with dial(local) as peer, server.accept()[0] as other:
            other.sendall(b"x")
            assert peer.recv(1) == b"x"
            process.terminate()
            assert process.wait() == 128 + signal.SIGTERM
    until(lambda: not relays(full.fleet))


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="--run-as needs root")
def test_both_run_as_the_jobs_user(cluster):
    with tempfile.TemporaryDirectory() as data:
        os.chmod(data, 0o711)
        worker = cluster.worker("--run-as", "nobody", "--workdir", "/", "--data", data)
        fleet = cluster.fleet
        wait_for_output(job := fleet.submit("echo armed; sleep 600"), b"armed")
        assert cluster.cli("exec", job.id, "id", "-un").stdout == b"nobody\n"
        with (
            # The relay lives as long as the connection.
            serving(lambda peer: (peer.sendall(b"!"), peer.recv(1))) as port,
            fleet.forward(port, job=job) as local,
            dial(local) as peer,
        ):
            assert peer.recv(1) == b"!"
            family = psutil.Process(worker.process.pid).children(recursive=True)
            [relay] = [
                process
                for process, connections in read_each(family, "net_connections").items()
                if any(each.raddr[1:] == (port,) for each in connections)
            ]
            assert relay.username() == "nobody"
