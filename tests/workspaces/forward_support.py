"""Servers and connections on the loopback, for the tests of `forward`."""

import socket
import socketserver
import threading
from contextlib import contextmanager

from tests.support.waiting import TIMEOUT


@contextmanager
def serving(talk):
    """Gives the port of a server on the loopback that calls `talk` with each connection."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda peer, *_: talk(peer)) as server:
        server.daemon_threads = True
        server.socket.listen(socket.SOMAXCONN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def dial(port):
    return socket.create_connection(("127.0.0.1", port), TIMEOUT)


def read_all(peer):
    with peer.makefile("rb") as file:
        return file.read()


def relays(fleet):
    return [job for job in fleet.jobs() if job.command[:2] == ["workspace", "forward"]]
