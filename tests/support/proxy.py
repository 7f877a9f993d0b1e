"""A loopback TCP proxy that fails in the ways that networks do."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = server.url.replace(f":{server.port}", f":{self.port}")
        self._lock = threading.Lock()
        self._pairs = set()
        self._refusing = self._stalling = False
        self._requests_flow, self._replies_flow = threading.Event(), threading.Event()
        self.lag(requests=False, replies=False)
        self.delay = 0  # Seconds for each reply.
        self._trap = None
        self.round_trips = []  # What each asked.
        self.dropped = threading.Event()
        self._lags_at = None
        self.held = b""  # The request at which `lag_at` began to lag.
        self.late_replies = []  # To that request, and to each replay of it.
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Close every connection, and every new one."""
        self._refusing = True
        for pair in tuple(self._pairs):
            pair.close()

    def stall(self, new_ones_too=False):
        """Forward nothing more on the open connections, but leave them open."""
        self._stalling = new_ones_too
        for pair in tuple(self._pairs):
            pair.stalled = True

    def lag(self, requests=True, replies=True):
        """Hold these back until `heal`, then deliver it, even if its sender has given up."""
        self._requests_flow.clear() if requests else self._requests_flow.set()
        self._replies_flow.clear() if replies else self._replies_flow.set()

    def lag_at(self, name):
        """Begin to lag at the next call of this script or step. It is in flight until `heal`."""
        self.held, self.late_replies = b"", []
        self._lags_at = f"\r\n{name}\r\n".encode()

    def heal(self):
        self._lags_at = None
        self._refusing = self._stalling = False
        self.lag(requests=False, replies=False)

    def drop_reply_to(self, name, containing=b""):
        """Let the script run, then close its connection in place of a reply that holds this."""
        self.dropped.clear()
        self._trap = [f"\r\n{name}\r\n".encode()], containing

    def close(self):
        self.cut()
        self.lag(requests=False, replies=False)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    pair = _Pair(client, socket.create_connection(("127.0.0.1", self._server.port)))
                except OSError:
                    client.close()
                    continue
                self._pairs.add(pair)
                pair.stalled = self._stalling
                if self._refusing:
                    pair.close()
                for outbound in (True, False):
                    threading.Thread(target=self._pump, args=(pair, outbound), daemon=True).start()

    def _pump(self, pair, outbound):
        source, target = (pair.client, pair.server) if outbound else (pair.server, pair.client)
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if outbound and (marker := self._lags_at) and marker in data:
                    self.lag()
                    self.held, self._lags_at = data, None
                (self._requests_flow if outbound else self._replies_flow).wait()
                if pair.stalled:
                    continue
                if outbound:
                    pair.request = data if pair.is_answered else pair.request + data
                elif self._springs_trap(pair.request, data):  # A reply may come in pieces.
                    break
                elif not pair.is_answered:
                    self.round_trips.append(pair.request)
                    if self.held and pair.request.startswith(self.held):
                        self.late_replies.append(data)
                pair.is_answered = not outbound
                time.sleep(0 if outbound else self.delay)
                target.sendall(data)
        pair.close()
        self._pairs.discard(pair)
        source.close()

    def _springs_trap(self, request, reply):
        with self._lock:
            if self._trap is None:
                return False
            markers, containing = self._trap
            if containing not in reply or not any(marker in request for marker in markers):
                return False
            self._trap = None
            self.dropped.set()
            return True


class _Pair:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.stalled = False
        self.request, self.is_answered = b"", True
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
