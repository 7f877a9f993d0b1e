"""The proxy's HTTP: reads a request, passes a plain one on, and words the proxy's own answers.

A connection carries one request, so no later one can ride on the check of the first.
"""

import asyncio
import re
from contextlib import suppress
from http import HTTPStatus

import h11

from farhand_worker.sandbox.network.allowed_hosts import Target
from farhand_worker.sandbox.network.sockets import ProxySocket

HEAD_SECONDS = 30
MOST_HEAD_BYTES = 32 * 1024
MOST_HEAD_LINES = 256  # Each takes the loop's time to parse.
_READ_BYTES = 32 * 1024

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_URL = re.compile(rb"(?i:http)://(?:[^/?#@]*@)?(?P<authority>[^/?#]*)(?P<path>[^#]*)(#.*)?")
_FRAMING = {b"content-length", b"transfer-encoding"}
_FOR_ONE_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"upgrade",
}
_CLOSE = (b"Connection", b"close")


class ProxyError(Exception):
    """What the client is told in place of the server's answer."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class HttpPeer:
    def __init__(self, socket: ProxySocket, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.socket = socket
        self.state = h11.Connection(role, max_incomplete_event_size=2 * MOST_HEAD_BYTES)

    async def receive(self) -> object:
        await asyncio.sleep(0)  # One read may hold thousands of tiny chunks.
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.socket.receive(_READ_BYTES))
        return event

    async def send(self, event: h11.Event) -> None:
        await self.socket.send(self.state.send(event) or b"")

    async def pass_body_to(self, other: "HttpPeer") -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


async def read_request(client: HttpPeer) -> h11.Request:
    head = b""
    try:
        async with asyncio.timeout(HEAD_SECONDS):
            while not (end := _END_OF_HEAD.search(head)) and len(head) < MOST_HEAD_BYTES:
                if not (data := await client.socket.receive(MOST_HEAD_BYTES - len(head))):
                    raise ProxyError(HTTPStatus.BAD_REQUEST, "the request ended within its head")
                if not (head := head + data)[:1].isalpha():
                    raise ProxyError(HTTPStatus.BAD_REQUEST, "the proxy itself speaks plain HTTP")
    except TimeoutError:
        reason = f"the request's head took over {HEAD_SECONDS} s"
        raise ProxyError(HTTPStatus.REQUEST_TIMEOUT, reason) from None
    if not end or head.count(b"\n", 0, end.start()) >= MOST_HEAD_LINES:
        reason = f"the request's head is over {MOST_HEAD_BYTES} bytes or {MOST_HEAD_LINES} lines"
        raise ProxyError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, reason)
    client.state.receive_data(head)
    try:
        request = client.state.next_event()
    except h11.RemoteProtocolError as error:
        raise ProxyError(HTTPStatus.BAD_REQUEST, f"bad request: {error!s:.200}") from None
    assert isinstance(request, h11.Request)
    if _FRAMING.issubset(name for name, _ in request.headers):
        # The server might not agree with us on where such a request ends.
        reason = "a request cannot have both Content-Length and Transfer-Encoding"
        raise ProxyError(HTTPStatus.BAD_REQUEST, reason)
    return request


def target_of(request: h11.Request) -> Target:
    is_tunnel = request.method == b"CONNECT"
    authority = request.target if is_tunnel else _url_of(request)["authority"]
    try:
        return Target.read(authority.decode(), None if is_tunnel else 80)
    except ValueError:
        reason = f"{authority[:100].decode('latin-1')!a} is not HOST:PORT"
        raise ProxyError(HTTPStatus.BAD_REQUEST, reason) from None


async def forward(request: h11.Request, client: HttpPeer, server: HttpPeer) -> None:
    """Both ways at once, since a server may answer before it has the whole body."""
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(_pass_request(request, client, server))
        problem = await _pass_response(server, client)
        sending.cancel()
    if problem and client.state.their_state is h11.ERROR:
        raise ProxyError(HTTPStatus.BAD_REQUEST, "the request's body is malformed or cut short")
    if problem:
        raise ProxyError(HTTPStatus.BAD_GATEWAY, f"{target_of(request)} {problem}")


async def send_error(client: HttpPeer, error: ProxyError, *, with_body: bool) -> None:
    if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        return  # An answer has begun. The client sees that it is cut short.
    body = f"farhand: {error}\n".encode()
    headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(body)), _CLOSE]
    status = error.status
    await client.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    if with_body:
        await client.send(h11.Data(body))


async def _pass_request(request: h11.Request, client: HttpPeer, server: HttpPeer) -> None:
    url = _url_of(request)
    path = url["path"] if url["path"].startswith(b"/") else b"/" + url["path"]
    headers = [each for each in _headers_to_pass(request) if each[0].lower() != b"host"]
    headers = [(b"Host", url["authority"]), *headers, _CLOSE]
    with suppress(OSError, h11.ProtocolError):
        await server.send(h11.Request(method=request.method, target=path, headers=headers))
        await client.pass_body_to(server)
        while await client.socket.receive(_READ_BYTES):
            pass  # Further requests are dropped, but the server must learn of a hang-up.
    server.socket.end_sending()


async def _pass_response(server: HttpPeer, client: HttpPeer) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        while isinstance(head := await server.receive(), h11.InformationalResponse):
            if client.state.their_http_version != b"1.0":
                await client.send(head)
        if not isinstance(head, h11.Response):
            return "closed the connection without an answer"
        headers = [*_headers_to_pass(head), _CLOSE]
        await client.send(
            h11.Response(status_code=head.status_code, reason=head.reason, headers=headers)
        )
        await server.pass_body_to(client)
    except (OSError, h11.ProtocolError) as error:
        if server.state.trailing_data == (b"", True):
            return "closed the connection without an answer"
        return f"gave no valid answer: {error!s:.200}"
    return None


def _url_of(request: h11.Request) -> re.Match[bytes]:
    if not (url := _URL.fullmatch(request.target)):
        reason = "this is a proxy: ask for a whole http:// URL, or use CONNECT for anything else"
        raise ProxyError(HTTPStatus.BAD_REQUEST, reason)
    return url


def _headers_to_pass(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    listed = b",".join(value for name, value in message.headers if name == b"connection")
    dropped = (_FOR_ONE_HOP | {name.strip() for name in listed.lower().split(b",")}) - _FRAMING
    return [each for each in message.headers.raw_items() if each[0].lower() not in dropped]
