"""Bad input gets one line that names the cause, status 125, and stores nothing."""

import socket
import threading

import pytest
from rq import Queue

from farhand import Client, InvalidInput
from tests.support.cluster import Cluster
from tests.support.servers import free_port


def assert_refused(run, cause):
    assert (run.returncode, run.stdout) == (125, b"")
    [line] = run.stderr.decode().splitlines()
    assert line.startswith("farhand: ")
    assert cause in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run"], "the command is empty"),
        (["run", "--", ""], "the command is empty"),
        (["submit", "-c", " "], "the command is empty"),
        (["submit", "-c", "true", "false"], "not both"),
        (["run", "--timeout", "5x", "true"], "timeout: '5x' is not a duration"),
        (["run", "--idle-timeout", "0", "true"], "must be more than 0"),
        (["submit", "--grace", "-1", "true"], "grace: '-1' is not a duration"),
        (["submit", "--max-output", "lots", "true"], "'lots' is not a size"),
        (["submit", "-q", "a,b", "true"], "queue: 'a,b' is not allowed"),
        (["submit", "--name", "a\x1bb", "true"], "control character"),
        (["submit", "--tag", "bare", "true"], "'bare' is not KEY=VALUE"),
        (["submit", "-e", "NOT_SET_HERE", "true"], "NOT_SET_HERE is not set"),
        (["submit", "echo", *["x" * 100_000] * 11], "the limit is 1 MiB"),
        (["submit", "--nope", "true"], "--nope"),
        (["frobnicate"], "frobnicate"),
        (["show", "nothing"], "no such job: 'nothing'"),
        (["logs", b"\xff\xff\xff\xff"], "no such job"),
        (["kill"], "either jobs or --tag"),
        (["ps", "--state", "asleep"], "asleep"),
        (["submit", "--retries", "-1", "true"], "retries: -1 is not a whole number"),
        (["submit", "--delay", "soon", "true"], "delay: 'soon' is not a duration"),
        (["submit", "--on", "a=b+c", "true"], "the label 'a=b+c' is not allowed"),
        (["drain", "nobody"], "no such worker"),
        (["worker", "--label", "worker=x"], "use --name"),
        (["worker", "--run-as", "no-such-user"], "there is no user"),
        (["worker", "--metrics", "9100"], "is not HOST:PORT"),
        (["worker", "--slots", "0"], "--slots"),
        (["worker", "--lease", "1ms"], "--lease"),
        (["worker", "--workdir", "/no/such"], "'/no/such' is not a directory"),
    ],
)
def test_bad_arguments(cluster, arguments, cause):
    assert_refused(cluster.cli(*arguments), cause)
    assert cluster.stored_keys() == []


def test_bad_references(cluster):
    queue = Queue("farhand.default", connection=cluster.redis, serializer="json")
    for job_id in ("same-1", "same-2"):
        queue.enqueue("farhand.run", argv=["true"], job_id=job_id)
        cluster.fleet.job(job_id)
    assert_refused(cluster.cli("kill", "same"), "ambiguous: it fits same-1, same-2")
    assert_refused(cluster.cli("signal", "same-1", "SIGNOPE"), "unknown signal 'SIGNOPE'")
    assert_refused(cluster.cli("events", "same-1", "--since", "x"), "'x' is not a cursor")
    assert_refused(cluster.cli("logs", "same-1", "--attempt", "2"), "no attempt 2")
    assert_refused(cluster.cli("rm", "same-1"), "it is queued")
    assert queue.count == 2


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ([], {}, "empty"),
        (["echo", "a\0b"], {}, "argument 1 holds a NUL"),
        ("echo \0", {}, "NUL"),
        (["echo", "x" * 131072], {}, "under 128 KiB"),
        (["echo", 5], {}, "argument 1 must be a string"),
        (["echo", "\ud800"], {}, "has no bytes"),
        (b"echo", {}, "not bytes"),
        (None, {}, "not NoneType"),
        ("true", {"env": {"A": "\0"}}, "variable 'A' holds a NUL"),
        ("true", {"env": {"A=B": "c"}}, "holds '='"),
        ("true", {"env": {"A": 1}}, "variable 'A' must be a string"),
        ("true", {"timeout": float("nan")}, "not a duration"),
        ("true", {"timeout": float("inf")}, "over the limit"),
        ("true", {"tags": {"a": 1}}, "must be a string"),
        ("true", {"cwd": ""}, "the directory is empty"),
    ],
)
def test_one_bad_command_stops_a_whole_map(cluster, command, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        cluster.fleet.map(["true", command], **options)
    assert cluster.stored_keys() == []


def test_misspelt_option(cluster):
    with pytest.raises(TypeError, match="timeuot"):
        cluster.fleet.submit("true", timeuot=1)


def test_longest_argument_runs(fleet):
    assert fleet.run(["printf", "%s", "x" * 131071]).stdout == b"x" * 131071
    assert len(fleet.run(["echo", *["x" * 99_999] * 10]).stdout) == 1_000_000


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:1",
        "http://:hunter2@127.0.0.1:1",
        "redis://",
        "redis://:hunter2#x@127.0.0.1:1",
        "redis://user:1/hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:99999",
        "redis://:hunter2@127.0.0.1:1/zero",
        "redis://:hunter2@127.0.0.1:1?nonsense=1",
        "redis://:hunter2@127.0.0.1:1?retry=1",
        "redis://:hunter2@127.0.0.1:1?ssl_ca_certs=x",
        "redis+sentinel://:hunter2@127.0.0.1:1",
        "redis+sentinel://:hunter2@127.0.0.1:x/service",
    ],
)
def test_malformed_url(url):
    with pytest.raises(InvalidInput, match="the Redis URL") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "verb", [["run", "true"], ["submit", "true"], ["wait", "abcd"], ["worker"]]
)
def test_redis_down(cli, verb):
    port = free_port()
    run = cli("--url", f"redis://:hunter2@127.0.0.1:{port}", *verb)
    assert_refused(run, f"cannot reach Redis at 127.0.0.1:{port}")


@pytest.mark.parametrize("login", [":hunter2@", "nobody:hunter2@", ""])
def test_wrong_password(shared, login):
    for verb in (["submit", "true"], ["worker"]):
        run = shared.cli("--url", f"redis://{login}127.0.0.1:{shared.server.port}", *verb)
        assert_refused(run, "wrong or missing password")


@pytest.mark.parametrize(
    ("reply", "cause"), [(None, "no answer in time"), (b"HTTP/1.1 400\r\n\r\n", "is not Redis")]
)
def test_something_else_on_the_port(cli, reply, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accepted = []

        def answer():
            accepted.append(listener.accept()[0])
            accepted[0].sendall(reply)

        if reply:
            threading.Thread(target=answer, daemon=True).start()
        url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        assert_refused(cli("--url", url, "submit", "true"), cause)


def test_redis_cluster_is_refused(tmp_path):
    # Its bus is on the port plus 10,000, which older servers cannot be told to change.
    with Cluster(tmp_path, "--cluster-enabled", "yes") as cluster:
        assert_refused(cluster.cli("submit", "true"), "does not support Redis Cluster")
