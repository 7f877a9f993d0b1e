"""All the connections of a forward share one relay, and the forward outlives it."""

import os
import signal
import socket
import struct
import sys
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest

from farhand import FarhandError
from farhand_protocol.connection.multiplexing import WINDOW, Stream
from tests.support.cluster import also_sandboxed
from tests.support.waiting import read_each, until, wait_for_output
from tests.workspaces.forward_support import dial, read_all, relays, serving

GREETS = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(server.getsockname()[1], flush=True)
peers = []
while True:
    peers.append(server.accept()[0])
    peers[-1].sendall(b"!")
"""


def echo(peer):
    with suppress(ConnectionError):
        while piece := peer.recv(1 << 16):
            peer.sendall(piece)


def echoes(peer, data=b"x"):
    peer.sendall(data)
    return peer.recv(len(data), socket.MSG_WAITALL) == data


def test_many_connections_take_one_job_and_one_process(cluster):
    worker, fleet = cluster.worker(), cluster.fleet
    fleet.workspace("w")
    with serving(echo) as port, fleet.forward(port, workspace="w") as local, ExitStack() as stack:
        peers = [stack.enter_context(dial(local)) for _ in range(150)]
        for number, peer in enumerate(peers):
            peer.sendall(bytes([number]))
        assert [peer.recv(1)[0] for peer in peers] == list(range(150))
        family = psutil.Process(worker.process.pid).children(recursive=True)
        counts = [
            sum(each.raddr[1:] == (port,) for each in connections)
            for connections in read_each(family, "net_connections").values()
        ]
        assert (list(filter(None, counts)), len(relays(fleet))) == ([150], 1)
    until(lambda: not relays(fleet))


@pytest.mark.slow
def test_connection_that_stalls_both_ways_holds_up_no_other(fleet, key):
    fleet.workspace(key)
    with serving(echo) as port, fleet.forward(port, workspace=key) as local, dial(local) as stalled:
        block, sent = os.urandom(1 << 16), bytearray()
        stalled.settimeout(1)
        with suppress(TimeoutError):
            while len(sent) < 100e6:
                sent += block[: stalled.send(block)]
        assert len(sent) < 100e6
        with dial(local) as other:
            assert echoes(other)
        stalled.settimeout(None)
        stalled.shutdown(socket.SHUT_WR)
        assert read_all(stalled) == sent


def test_callers_reset_reaches_the_server_and_no_other_connection(fleet, key):
    was_reset = threading.Event()

    def talk(peer):
        try:
            while piece := peer.recv(1):
                peer.sendall(piece)
        except ConnectionResetError:
            was_reset.set()

    fleet.workspace(key)
    with serving(talk) as port, fleet.forward(port, workspace=key) as local, dial(local) as other:
        with dial(local) as peer:
            assert echoes(peer)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        until(was_reset.is_set)
        assert echoes(other)


def test_killed_relay_resets_its_connections_and_the_next_starts_another(cluster):
    cluster.worker()
    (fleet := cluster.fleet).workspace("w")
    with serving(echo) as port, fleet.forward(port, workspace="w") as local, dial(local) as peer:
        assert echoes(peer)
        fleet.job(relays(fleet)[0].id).kill()
        with dial(local) as later:
            assert echoes(later)
        with pytest.raises(ConnectionResetError):
            peer.recv(1)


@pytest.mark.slow
@also_sandboxed
def test_forward_outlives_a_stop_of_its_workspace_and_an_idle_time(cluster):
    cluster.worker()
    space = cluster.fleet.workspace("w")

    def serve(port):
        server = space.submit([sys.executable, "-c", GREETS, str(port)])
        return int(wait_for_output(server, rb"(\d+)\n")[1])

    with cluster.fleet.forward(port := serve(0), workspace="w") as local:
        with dial(local) as first:
            assert first.recv(1) == b"!"
            space.stop()
            serve(port)
            with dial(local) as second:
                assert second.recv(1) == b"!"
                space.stop()
        until(lambda: not relays(cluster.fleet))
        serve(port)
        with dial(local) as third:
            assert third.recv(1) == b"!"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["restart", "move", "drain"])
def test_forward_outlives_its_worker(cluster, disks, how):
    first = cluster.worker("--data", disks / "a")
    space = cluster.fleet.workspace("w", move_after=0.1)
    space.write("file", "")
    space.checkpoint()
    with serving(echo) as port, cluster.fleet.forward(port, workspace="w") as local:
        with dial(local) as peer:
            assert echoes(peer)
            first.signal(signal.SIGTERM) if how == "drain" else first.kill()
        if how == "drain":
            assert first.process.wait() == 0
        elif how == "move":
            cluster.end_lease(first)
        cluster.worker("--data", disks / ("a" if how == "restart" else "b"))
        with dial(local) as peer:
            assert echoes(peer)


@pytest.mark.slow
def test_connection_does_not_wait_for_a_dead_workers_lease(cluster, caplog):
    worker = cluster.worker("--lease", "600")
    cluster.fleet.workspace("w")
    with (
        serving(echo) as port,
        cluster.fleet.forward(port, workspace="w") as local,
        dial(local) as first,
    ):
        assert echoes(first)
        worker.kill()
        with dial(local) as second, pytest.raises(ConnectionResetError):
            second.recv(1)
        assert "its worker w1 is not online" in caplog.text
        cluster.end_lease(worker)
        with pytest.raises(ConnectionResetError):
            first.recv(1)


@pytest.mark.parametrize(
    "message", [("data", bytes(WINDOW + 1)), ("data", "text"), ("credit", 1), ("other", None)]
)
def test_message_that_breaks_the_rules_is_refused(message):
    with pytest.raises(FarhandError, match="damaged"):
        Stream(0, print).deliver(*message)
