"""The proxy as a sandbox's jobs meet it. test_proxy.py has the proxy by itself."""

import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.internet import Internet
from tests.support.namespaces import needs
from tests.support.waiting import notices_of


@pytest.fixture
def port(tmp_path):
    (tmp_path / "page").write_text("served")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_only_allowed_hosts_are_reached_and_a_refusal_is_a_notice(boxes, port):
    redis = f"127.0.0.1:{boxes.server.port}"
    text = f"curl -s 127.0.0.1:{port}/page; curl -sf {redis}; curl -sfp {redis}; curl -sf {redis}"
    job = boxes.fleet.submit(text, allow_hosts=f"127.0.0.1:{port}")
    assert job.wait().stdout == b"served"
    assert notices_of(job) == [
        f"the sandbox may not reach {redis}; --allow-host {redis} would allow it"
    ]


def test_a_turn_is_told_of_refusals(boxes):
    shell = boxes.fleet.shell(uuid.uuid4().hex, allow_hosts="allowed.test")
    for _ in range(2):
        assert "may not reach other.test:80" in notices_of(shell.submit("curl other.test"))[0]
    shell.close()


def test_its_own_server_is_reached_by_each_of_its_names(boxes, name):
    space = boxes.fleet.workspace(name, allow_hosts="allowed.test")
    serve = """$s = IO::Socket::INET->new(LocalPort => 80, Listen => 5); fork and exit;
        while ($c = $s->accept) {
            1 while <$c> =~ /\\S/; print $c "HTTP/1.0 200 OK\\r\\n\\r\\nown " }
        continue { close $c }"""
    space.run(["perl", "-MIO::Socket::INET", "-e", serve], check=True)
    assert space.run("curl -s localhost 127.0.0.1 0.0.0.0 $(hostname)").stdout == b"own " * 4


@needs("mvn")
@pytest.mark.slow
def test_maven_starts_and_java_uses_the_proxy(tmp_path, place):
    mirror = "<mirror><id>central</id><mirrorOf>*</mirrorOf><url>http://repo.test</url></mirror>"
    text = f"echo '<settings><mirrors>{mirror}</mirrors></settings>' > s; mvn -B -s s a:b:1:c"
    with Internet(tmp_path, place) as internet:
        internet.add_worker("root")
        assert b"Apache Maven" in internet.fleet.run(["mvn", "-v"], sandbox=True).stdout
        printed = internet.fleet.run(text, allow_hosts="repo.test").stdout
    assert b"Downloaded from central: http://repo.test/a/b/1/b-1.pom" in printed
