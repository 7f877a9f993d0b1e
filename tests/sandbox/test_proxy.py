"""The egress proxy, between real clients and servers that are all on loopback."""

import asyncio
import os
import random
import socket
import ssl
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import trustme
import uvloop

from farhand_protocol.model.sandbox import HostRule
from farhand_worker.sandbox.network import lookup as proxy_lookup
from farhand_worker.sandbox.network import messages as proxy_http
from farhand_worker.sandbox.network import proxy
from farhand_worker.sandbox.network.allowed_hosts import proxy_variables
from tests.support.waiting import TIMEOUT, until

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Rig:
    """A proxy on a loop in a thread. Names under .test resolve to loopback, and no others do."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.refusals, self.faults, self.lookups = [], [], []
        self.dns_is_up = threading.Event()
        self.dns_is_up.set()
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.faults.append(context))
        (thread := threading.Thread(target=self.loop.run_forever)).start()
        stack.callback(self.loop.close)
        stack.callback(thread.join)
        stack.callback(self.loop.call_soon_threadsafe, self.loop.stop)
        stack.callback(until, lambda: not self.call(self.other_tasks), "its tasks to end")
        stack.callback(self.dns_is_up.set)

    def other_tasks(self):
        return asyncio.all_tasks() - {asyncio.current_task()}

    def getaddrinfo(self, name, *_, **__):
        self.lookups.append(name)
        self.dns_is_up.wait()
        if not name.endswith(b".test"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    def call(self, function, *arguments):
        async def work():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(work(), self.loop).result(TIMEOUT)

    def allow(self, *hosts):
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port, rules = listener.getsockname()[1], [HostRule.read(each) for each in hosts]
        self.proxy = self.call(proxy.Proxy, listener, rules, self.refusals.append)
        self.stack.callback(self.call, self.proxy.close)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        self.env |= proxy_variables(self.port, rules)

    def run(self, *command):
        done = subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def send(self, text):
        client = self.stack.enter_context(socket.socket())
        client.settimeout(TIMEOUT)
        client.connect(("127.0.0.1", self.port))
        client.sendall(text.encode("latin-1"))
        return client

    def ask(self, line):
        return read_all(self.send(f"{line} HTTP/1.1\r\nHost: x\r\n\r\n"))

    def listen(self):
        """A server that the test plays itself, and a proxy that allows it."""
        self.server = self.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.server.settimeout(TIMEOUT)
        port = self.server.getsockname()[1]
        self.allow("*.a.test", f"127.0.0.1:{port}")
        return f"www.a.test:{port}"

    def accept(self):
        connection = self.stack.enter_context(self.server.accept()[0])
        connection.settimeout(TIMEOUT)
        return connection

    def tunnel(self):
        client = self.send(f"CONNECT {self.listen()} HTTP/1.0\r\n\r\n")
        assert read_until(client, b"\r\n\r\n") == ESTABLISHED
        return client, self.accept()

    def serve_folder(self, scheme):
        site = ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=self.folder))
        self.stack.enter_context(site)
        self.allow("a.test", f"127.0.0.1:{site.server_port}")
        if scheme == "https":
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("a.test").configure_cert(context)
            authority.cert_pem.write_to_path(path := str(self.folder / "ca.pem"))
            self.env |= dict.fromkeys(["CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"], path)
            site.socket = context.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        self.stack.callback(site.shutdown)
        return f"{scheme}://a.test:{site.server_port}"


class Site(SimpleHTTPRequestHandler):
    """Files, and git's own server for paths with `.git/`."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        return self.do_POST() if ".git/" in self.path else super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        path, _, query = self.path.partition("?")
        env = {"PATH": os.environ["PATH"], "REMOTE_USER": "me", "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"GIT_PROJECT_ROOT": self.directory, "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"REQUEST_METHOD": self.command, "CONTENT_TYPE": self.headers["Content-Type"] or ""}
        answer = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        size = len(answer.partition(b"\r\n\r\n")[2])
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % size + answer)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    with ExitStack() as stack:
        rig = Rig(stack, tmp_path)
        monkeypatch.setattr(socket, "getaddrinfo", rig.getaddrinfo)
        yield rig
    assert rig.faults == []


def read_all(connection):
    return b"".join(iter(partial(connection.recv, 1 << 20), b""))


def read_until(connection, end):
    data = b""
    while not data.endswith(end):
        byte = connection.recv(1)
        assert byte, data
        data += byte
    return data


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_curl_git_and_pip(rig, scheme):
    url = rig.serve_folder(scheme)
    (rig.folder / "hello").write_text("hello")
    assert rig.run("curl", "-fsS", f"{url}/hello", f"{url}/hello") == "hellohello"
    assert "Content-Length: 5" in rig.run("curl", "-fsSI", f"{url}/hello")

    rig.run("git", "init", "--bare", "-b", "main", "far.git")
    rig.run("git", "init", "-b", "main", "near")
    # Over 1 MiB, so git sends it in chunks.
    (rig.folder / "near/large").write_bytes(large := random.randbytes(3 << 20))
    git = ["git", "-C", "near", "-c", "user.name=me", "-c", "user.email=me@a.test"]
    rig.run(*git, "add", ".")
    rig.run(*git, "commit", "-m", "Add")
    rig.run(*git, "push", f"{url}/far.git", "main")
    rig.run("git", "clone", f"{url}/far.git", "copy")
    assert (rig.folder / "copy/large").read_bytes() == large

    (index := rig.folder / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(index / (name := "tiny-1-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0")
    rig.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    rig.env |= {"PIP_TRUSTED_HOST": "a.test"} if scheme == "http" else {}
    rig.run(sys.executable, "-m", "pip", "download", "-i", f"{url}/simple", "tiny")
    assert (rig.folder / name).read_bytes() == (index / name).read_bytes()
    assert rig.refusals == []


def test_each_url_of_one_curl_is_checked(rig):
    url = rig.serve_folder("http")
    (rig.folder / "hello").write_text("hello ")
    output = rig.run("curl", "-sS", f"{url}/hello", f"{url.replace('a.test', 'b.test')}/hello")
    assert output == f"hello farhand: {rig.refusals[0]}\n"


def test_a_refused_name_is_not_looked_up(rig):
    rig.allow("a.test:443")
    for line in ["CONNECT b.test:443", "GET http://a.test/", "GET http://a.test:443@b.test/"]:
        answer = rig.ask(line)
        assert answer.startswith(b"HTTP/1.1 403 ")
        assert answer.endswith(f"{rig.refusals[-1]}\n".encode())
    assert rig.ask("HEAD http://b.test/").endswith(b"\r\n\r\n")
    assert "--allow-host a.test:80 " in rig.refusals[1]
    assert (len(rig.refusals), rig.lookups) == (4, [])


def test_a_name_for_loopback_is_refused_unless_the_address_is_named(rig):
    host = rig.listen()
    assert read_until(rig.send(f"CONNECT {host} HTTP/1.0\r\n\r\n"), b"\r\n\r\n") == ESTABLISHED
    assert rig.lookups == [b"www.a.test"]
    rig.allow("*.a.test")
    assert rig.ask(f"CONNECT {host}").startswith(b"HTTP/1.1 403 ")
    assert f"--allow-host 127.0.0.1:{host.split(':')[1]} " in rig.refusals[0]


def test_a_refusal_reaches_a_client_that_is_still_sending(rig):
    rig.allow()
    head = f"POST http://a.test/ HTTP/1.0\r\nContent-Length: {8 << 20}\r\n\r\n"
    assert read_all(rig.send(head + "x" * (8 << 20))).startswith(b"HTTP/1.1 403 ")


def test_the_server_gets_one_request_with_the_host_of_the_url(rig):
    host = rig.listen()
    client = rig.send(
        f"POST http://{host}?q HTTP/1.1\r\nHost: b.test\r\nProxy-Authorization: x\r\nHop: 1\r\n"
        "Connection: Hop, Content-Length\r\nContent-Length: 2\r\n\r\nhi"
        "GET http://b.test/ HTTP/1.1\r\nHost: b.test\r\n\r\n"
    )
    client.shutdown(socket.SHUT_WR)
    server = rig.accept()
    assert read_all(server).decode() == (
        f"POST /?q HTTP/1.1\r\nHost: {host}\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi"
    )
    server.sendall(b"HTTP/1.1 204 Done\r\n\r\n")
    assert read_all(client) == b"HTTP/1.1 204 Done\r\nConnection: close\r\n\r\n"


def test_events_are_passed_on_as_they_come_and_so_is_a_hang_up(rig):
    client = rig.send(f"GET http://{rig.listen()}/ HTTP/1.1\r\nHost: x\r\n\r\n")
    read_until(server := rig.accept(), b"\r\n\r\n")
    server.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 100 ")
    server.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    for event in (b"data: 1\n\n", b"data: 2\n\n"):
        server.sendall(event)
        read_until(client, event)
    client.close()
    assert read_all(server) == b""


@pytest.mark.parametrize(
    ("answer", "ending"),
    [
        (b"", b"closed the connection without an answer\n"),
        (b"SSH-2.0\r\n\r\n", b"illegal status line: bytearray(b'SSH-2.0')\n"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n", b"\r\nhi\r\n"),
    ],
)
def test_a_broken_answer_never_looks_whole(rig, answer, ending):
    client = rig.send(f"GET http://{rig.listen()}/ HTTP/1.1\r\nHost: x\r\n\r\n")
    read_until(server := rig.accept(), b"\r\n\r\n")
    server.sendall(answer)
    server.close()
    assert read_all(client).endswith(ending)


def test_an_unreachable_server_is_a_502_with_the_cause(rig):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        rig.allow(host := f"127.0.0.1:{deaf.getsockname()[1]}", "a.invalid")
        refused, unknown = rig.ask(f"CONNECT {host}"), rig.ask("GET http://a.invalid/")
    assert refused[:12] == unknown[:12] == b"HTTP/1.1 502"
    assert refused.endswith(f"cannot reach {host}: Connection refused\n".encode())
    assert unknown.endswith(b"cannot reach a.invalid:80: Name or service not known\n")


def test_bad_requests_get_an_error(rig, monkeypatch):
    host = rig.listen()
    post = f"POST http://{host}/ HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n"
    for request, status in [
        ("\x16\x03\x01", 400),
        ("nonsense\r\n\r\n", 400),
        ("GET / HTTP/1.0\r\n\r\n", 400),
        (f"GET https://{host}/ HTTP/1.0\r\n\r\n", 400),
        ("CONNECT a.test HTTP/1.0\r\n\r\n", 400),
        ("CONNECT \x1b\xff:1 HTTP/1.0\r\n\r\n", 400),
        (post + "Content-Length: 1\r\n\r\n", 400),
        (post + "X: " + "x" * 40_000 + "\r\n\r\n", 431),
        (post + "X: x\r\n" * 300 + "\r\n", 431),
    ]:
        assert read_all(rig.send(request)).startswith(b"HTTP/1.1 %d " % status), request[:80]
    client = rig.send(post + "\r\nnot a chunk\r\n")
    with rig.accept() as server:
        assert b"not a chunk" not in read_all(server)
    assert read_all(client).startswith(b"HTTP/1.1 400 ")
    monkeypatch.setattr(proxy_http, "HEAD_SECONDS", 0.05)
    assert read_all(rig.send("GET http://")).startswith(b"HTTP/1.1 408 ")
    assert rig.refusals == []


def test_a_tunnel_passes_on_early_data_and_a_half_close(rig):
    client = rig.send(f"CONNECT {rig.listen()} HTTP/1.1\r\nHost: x\r\n\r\nearly")
    client.shutdown(socket.SHUT_WR)
    with rig.accept() as server:
        assert read_all(server) == b"early"
        server.sendall(b"late")
    assert read_all(client) == ESTABLISHED + b"late"


@pytest.mark.parametrize("step", [1, -1], ids=["up", "down"])
def test_a_receiver_that_does_not_read_holds_up_the_sender(rig, step):
    sender, receiver = rig.tunnel()[::step]
    sender.settimeout(0.2)
    sent = 0
    with suppress(TimeoutError):
        while sent < 256 << 20:
            sent += sender.send(bytes(1 << 20))
    assert sent < 128 << 20  # What the kernel's own buffers may hold.
    sender.shutdown(socket.SHUT_WR)
    assert len(read_all(receiver)) == sent


def test_connections_over_the_limit_wait(rig):
    rig.allow()
    idle = [rig.send("") for _ in range(proxy.MOST_CONNECTIONS)]
    late = rig.send("CONNECT a.test:1 HTTP/1.0\r\n\r\n")
    until(lambda: len(rig.call(rig.other_tasks)) == proxy.MOST_CONNECTIONS)
    late.settimeout(0.1)
    with pytest.raises(TimeoutError):
        late.recv(1)
    idle[0].close()
    late.settimeout(TIMEOUT)
    assert read_all(late).startswith(b"HTTP/1.1 403 ")


def test_lookups_that_hang_take_few_threads(rig, monkeypatch):
    host = rig.listen()
    rig.dns_is_up.clear()
    with monkeypatch.context() as patch:
        patch.setattr(proxy, "REACH_SECONDS", 0.1)
        for _ in range(2):
            for client in [rig.send(f"CONNECT {host} HTTP/1.0\r\n\r\n") for _ in range(10)]:
                assert read_all(client).endswith(b"no answer in time\n")
    assert len(rig.lookups) == proxy_lookup.MOST_LOOKUPS
    rig.dns_is_up.set()
    assert read_until(rig.send(f"CONNECT {host} HTTP/1.0\r\n\r\n"), b"\r\n\r\n") == ESTABLISHED


def test_close_closes_every_socket_at_once(rig):
    client, server = rig.tunnel()

    def close():
        before = psutil.Process().num_fds()
        rig.proxy.close()
        return before - psutil.Process().num_fds()

    assert rig.call(close) >= 3  # The listener, and the tunnel's two ends.
    assert read_all(client) == read_all(server) == b""
