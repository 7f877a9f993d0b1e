"""A name server that hangs, as Docker's does for the name of a container that is down."""

import pytest

from tests.support.cluster import gate
from tests.support.servers import Sentinel
from tests.support.waiting import until, wait_for_output

# While the file `down` exists, a lookup hangs for good. Each leaves a byte in `hung`.
RESOLVER = """
import pathlib, socket, threading
folder, real = pathlib.Path(__file__).parent, socket.getaddrinfo

def getaddrinfo(host, *arguments, **keywords):
    if host == "gone.test" or (host == "redis.test" and (folder / "down").exists()):
        with open(folder / "hung", "a") as hung:
            hung.write(".")
        threading.Event().wait()
    if host == "unknown.test":
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    hosts = {"redis.test": ["127.0.0.1"], "both.test": ["127.0.0.2", "127.0.0.1"]}.get(host, [host])
    return [found for each in hosts for found in real(each, *arguments, **keywords)]

socket.getaddrinfo = getaddrinfo
"""


@pytest.fixture
def resolver(tmp_path):
    """The variables that make a Farhand process use it."""
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    (tmp_path / "hung").touch()
    return {"PYTHONPATH": str(tmp_path)}


def test_worker_returns_while_earlier_lookups_still_hang(cluster, resolver, tmp_path):
    proxy = cluster.proxy()
    worker = cluster.worker(url=proxy.url.replace("127.0.0.1", "redis.test"), env=resolver)
    job = cluster.fleet.submit(f"echo up; {gate(tmp_path / 'go')}; echo done")
    wait_for_output(job, b"up")
    (tmp_path / "down").touch()
    proxy.cut()
    (tmp_path / "go").touch()
    worker.wait_for_log("succeeded")
    until(lambda: len((tmp_path / "hung").read_text()) > 2)
    proxy.heal()
    (tmp_path / "down").unlink()
    result = job.wait()
    assert (result.state, result.stdout) == ("succeeded", b"up\ndone\n")


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ("gone.test", b"no answer in time"),
        ("unknown.test", b"Name or service not known"),
        ("empty..label", b"label empty or too long"),
    ],
)
def test_name_without_an_answer_ends_the_command(cluster, resolver, host, cause):
    refused = cluster.cli("--url", f"redis://{host}", "ps", env=resolver)
    [line] = refused.stderr.splitlines()
    assert (refused.returncode, host.encode() in line, cause in line) == (125, True, True)


def test_each_address_of_a_name_is_tried(cluster, resolver):
    url = f"redis://both.test:{cluster.server.port}"
    assert cluster.cli("--url", url, "ps", env=resolver).returncode == 0


def test_sentinel_whose_name_hangs_is_passed_over(cluster, resolver, tmp_path):
    monitor = f"sentinel monitor fleet 127.0.0.1 {cluster.server.port} 1"
    cluster.callback((sentinel := Sentinel(tmp_path / "sentinel", monitor)).kill)
    url = f"redis+sentinel://gone.test,redis.test:{sentinel.port}/fleet"
    assert cluster.cli("--url", url, "ps", env=resolver).returncode == 0
