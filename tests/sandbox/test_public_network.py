"""`--network public`, in namespaces with no route out. Every host is one that the test has made."""

from pathlib import Path

import psutil
import pytest

from farhand_worker.sandbox.network.public import rules
from tests.support.internet import PRIVATE, PUBLIC, WORKERS_OWN, Internet
from tests.support.namespaces import needs
from tests.support.sandbox_workers import WITH_ROOT
from tests.support.waiting import is_alive, named, until, wait_for_output

pytestmark = needs("nsenter")

CLOSED = (*PRIVATE, WORKERS_OWN, "127.0.0.1", "10.0.2.2", "10.0.2.3")


def fetch(host):
    return f"(exec 3<>/dev/tcp/{host}/80 && echo GET >&3 && tail -1 <&3)"


@pytest.fixture(scope="module", params=WITH_ROOT)
def internet(request, tmp_path_factory, place):
    with Internet(tmp_path_factory.mktemp("internet"), place) as internet:
        internet.process = internet.add_worker(request.param).process
        yield internet


@pytest.fixture(params=["programs", "image"])
def run(request, internet, image):
    options = {"image": image, "real_root": True} if request.param == "image" else {}
    return lambda text: internet.fleet.run(text, network="public", text=True, **options)


def test_it_has_tcp_udp_and_names(run):
    assert run(f"{fetch(PUBLIC)}; {fetch('example.test')}").stdout == "served" * 2
    assert run(f"exec 3<>/dev/udp/{PUBLIC}/7; echo back >&3; head -c 5 <&3").stdout == "back\n"


def test_it_reaches_no_private_address_and_not_the_worker(internet, run):
    for host in (*PRIVATE, WORKERS_OWN, "127.0.0.1"):
        assert internet.fleet.run(fetch(host)).stdout == b"served"
    result = run("; ".join(map(fetch, CLOSED)))
    assert (result.stdout, result.stderr.count("connect: Connection refused")) == ("", len(CLOSED))
    assert "not permitted" in run(f"echo > /dev/udp/{PRIVATE[0]}/7").stderr


def test_it_can_neither_change_the_firewall_nor_get_round_it(internet):
    perl = ["/usr/bin/perl", "-e"]
    raw = "socket(S, 17, 3, 0) or socket(S, 2, 3, 255) or exit 7"
    flush = "/usr/sbin/nft flush ruleset"
    # Root in a user namespace of the job's own making has every capability, but not over this.
    nested = ["unshare", "--map-root-user"]
    for command in ([*perl, raw], [*nested, *perl, raw], [*nested, *flush.split()]):
        result = internet.fleet.run(command, network="public")
        assert result.returncode == 7 or b"not permitted" in result.stderr


def test_each_has_its_own_localhost_and_address(internet, name):
    one, other = (internet.fleet.workspace(name + it, network="public") for it in "ab")
    listen = "$s = IO::Socket::INET->new(LocalPort => 4000, Listen => 5); fork or sleep 300"
    one.run(["perl", "-MIO::Socket::INET", "-e", listen], check=True)
    for host in ("localhost", "10.0.2.100"):
        connect = f"exec 3<>/dev/tcp/{host}/4000"
        assert (one.run(connect).returncode, other.run(connect).returncode) == (0, 1)
    for each in (one, other):
        each.remove(force=True)


def test_its_gateway_ends_with_it_and_changes_none_of_the_workers_mounts(internet):
    def gateways():
        return named("slirp4netns", worker.children(recursive=True))

    worker, mounts = (
        psutil.Process(internet.process.pid),
        Path(f"/proc/{internet.process.pid}/mounts"),
    )
    before = mounts.read_text()
    job = internet.fleet.submit("echo armed; sleep 300", network="public")
    wait_for_output(job, b"armed")
    started = until(gateways, "its gateway")
    job.kill()
    until(lambda: not any(map(is_alive, started)), "its gateway to end")
    assert mounts.read_text() == before


@pytest.mark.slow
def test_a_build_has_only_the_network_that_it_is_given(internet, image, tmp_path):
    (dockerfile := tmp_path / "Dockerfile").write_text(
        f'FROM {image}\nRUN ["bash", "-c", "({fetch("a.test")}; {fetch(PRIVATE[0])}) > /got; :"]\n'
    )
    text = f"cat /got; {fetch(PUBLIC)}"
    for options, found in (
        ({}, b""),
        ({"network": "public"}, b"served" * 2),
        ({"build_network": "public"}, b"served"),
    ):
        assert internet.fleet.run(text, dockerfile=dockerfile, **options).stdout == found


def test_the_rules_close_metadata_services_and_the_workers_addresses():
    closed = rules(["11.22.33.1"]).partition("!=")[2].partition("}")[0]
    assert all(each in closed for each in ("169.254.0.0/16", "168.63.129.16/32", "11.22.33.1/32"))
