"""A sandbox's only way out: an HTTP proxy that reaches the allowed hosts and no others."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus

import h11

from farhand_protocol.model.sandbox import HostRule
from farhand_worker.faults.owner import NOBODY
from farhand_worker.sandbox.network import allowed_hosts, messages
from farhand_worker.sandbox.network.allowed_hosts import Target
from farhand_worker.sandbox.network.lookup import Resolver
from farhand_worker.sandbox.network.messages import HttpPeer, ProxyError
from farhand_worker.sandbox.network.sockets import ProxySocket

MOST_CONNECTIONS = 256  # Others wait in the listener's backlog.
REACH_SECONDS = 30  # For the lookup and all attempts to connect.
_SECONDS_BEFORE_NEXT_ADDRESS = 4
_ACCEPT_AGAIN_SECONDS = 0.5


class Proxy:
    """Serves `listener`, which it owns, from now until `close`."""

    def __init__(
        self, listener: socket.socket, rules: Sequence[HostRule], on_refusal: Callable[[str], None]
    ) -> None:
        self._listener = listener
        self._rules = tuple(rules)
        self._on_refusal = on_refusal
        self._loop = asyncio.get_running_loop()
        self._resolver = Resolver()
        self._connections: dict[asyncio.Task[None], list[ProxySocket]] = {}
        listener.setblocking(False)
        NOBODY.call(self._start_accepting)

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._stop_accepting()
            self._listener.close()
        for task, sockets in self._connections.items():
            task.cancel()
            for each in sockets:
                each.close()

    def _start_accepting(self) -> None:
        if self._listener.fileno() >= 0 and len(self._connections) < MOST_CONNECTIONS:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _stop_accepting(self) -> None:
        self._loop.remove_reader(self._listener.fileno())

    def _accept(self) -> None:
        try:
            client = ProxySocket(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            # Out of descriptors, say. The listener stays readable, so the loop would spin.
            self._stop_accepting()
            self._loop.call_later(_ACCEPT_AGAIN_SECONDS, self._start_accepting)
            return
        sockets = [client]
        task = NOBODY.start_task(self._serve(HttpPeer(client, h11.SERVER), sockets))
        self._connections[task] = sockets
        task.add_done_callback(self._forget)
        if len(self._connections) >= MOST_CONNECTIONS:
            self._stop_accepting()

    def _forget(self, task: asyncio.Task[None]) -> None:
        for each in self._connections.pop(task):
            each.close()
        if len(self._connections) == MOST_CONNECTIONS - 1:
            self._start_accepting()

    async def _serve(self, client: HttpPeer, sockets: list[ProxySocket]) -> None:
        request = None
        with suppress(OSError):  # The client has gone.
            try:
                request = await messages.read_request(client)
                sockets.append(server := await self._reach(messages.target_of(request)))
                if request.method == b"CONNECT":
                    await _tunnel(client, server)
                else:
                    await messages.forward(request, client, HttpPeer(server, h11.CLIENT))
            except ProxyError as error:
                with_body = request is None or request.method != b"HEAD"
                await messages.send_error(client, error, with_body=with_body)
            await client.socket.linger()

    async def _reach(self, target: Target) -> ProxySocket:
        try:
            async with asyncio.timeout(REACH_SECONDS):
                return await _connect_to_any(await self._allowed_addresses(target), target.port)
        except OSError as error:
            cause = error.strerror or str(error) or "no answer in time"
            raise ProxyError(HTTPStatus.BAD_GATEWAY, f"cannot reach {target}: {cause}") from None

    async def _allowed_addresses(self, target: Target) -> list[str]:
        # Before any lookup, since the name itself could carry data out.
        if not allowed_hosts.is_named(target, self._rules):
            raise self._refuse(allowed_hosts.explain_unnamed(target))
        found = allowed_hosts.known_addresses(target.host)
        found = found or await self._resolver.look_up(target.host)
        allowed = [each for each in found if allowed_hosts.may_connect(target, each, self._rules)]
        if not allowed:
            raise self._refuse(allowed_hosts.explain_not_global(target, found[0]))
        return allowed

    def _refuse(self, reason: str) -> ProxyError:
        NOBODY.call(self._on_refusal, reason)
        return ProxyError(HTTPStatus.FORBIDDEN, reason)


async def _connect_to_any(addresses: Sequence[str], port: int) -> ProxySocket:
    errors = []
    for address in addresses:
        is_last = address == addresses[-1]
        try:
            async with asyncio.timeout(None if is_last else _SECONDS_BEFORE_NEXT_ADDRESS):
                return await ProxySocket.connect(address, port)
        except OSError as error:
            errors.append(error)
    raise errors[0]  # The later ones often say only that this machine has no IPv6.


async def _tunnel(client: HttpPeer, server: ProxySocket) -> None:
    # Not through h11, which would add "Connection: close" for an HTTP/1.0 client.
    await client.socket.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
    early, _ = client.state.trailing_data
    async with asyncio.TaskGroup() as directions:
        directions.create_task(client.socket.relay_to(server, early))
        directions.create_task(server.relay_to(client.socket))
