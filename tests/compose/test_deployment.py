"""What docker-compose.yml promises about its containers."""

import pytest
import redis

from tests.compose.stack import DRAIN_TIMEOUT, WORKERS


def test_up_starts_redis_and_workers_but_no_producer(stack):
    counts = [len(stack.containers(service)) for service in ("redis", "worker", "producer")]
    assert counts == [1, WORKERS, 0]


def test_only_workers_run_as_root(stack):
    assert stack.redis.user_of_pid_1() != 0
    job = stack.fleet.run("id -u; id -g; touch file-in-workdir", text=True, check=True)
    assert "0" not in job.stdout.split()
    assert int(stack.fleet.run("grep CapPrm /proc/self/status").stdout.split()[1], 16) == 0


@pytest.mark.parametrize(
    "command", ["cat /proc/1/environ", "kill -0 1", "touch /var/lib/farhand/x"]
)
def test_a_job_cannot_reach_its_worker(stack, command):
    assert stack.fleet.run(command).returncode == 1


def test_a_worker_sees_what_its_jobs_wait_for(stack):
    job = stack.fleet.submit(["cat"], stdin=True)
    assert job.interact(wait=30).reason == "input"


def test_jobs_inherit_no_password(stack):
    for worker in stack.workers:
        secret = [each for each in worker.inspect()["Config"]["Env"] if stack.password in each]
        assert [each.partition("=")[0] for each in secret] == ["FARHAND_URL"]
    assert stack.password not in stack.fleet.run(["env"], text=True, check=True).stdout


@pytest.mark.parametrize("password", [None, "farhand-dev"])
def test_redis_needs_its_password(stack, password):
    client = redis.Redis("127.0.0.1", stack.port, password=password, protocol=2, retry=None)
    with client, pytest.raises(redis.AuthenticationError):
        client.ping()


def test_redis_keeps_every_write_on_a_volume(stack):
    settings = {
        "appendonly": "yes",
        "appendfsync": "always",
        "maxmemory-policy": "noeviction",
        "dir": "/data",
    }
    with redis.Redis("127.0.0.1", stack.port, password=stack.password, protocol=2) as client:
        assert client.config_get(*settings) == settings
    mounts = [(each["Name"], each["Destination"]) for each in stack.redis.inspect()["Mounts"]]
    assert mounts == [(f"{stack.project}_redis-data", "/data")]


def test_only_redis_is_published_and_on_loopback(stack):
    published = [
        (port, binding["HostIp"])
        for container in (stack.redis, *stack.workers)
        for port, bindings in container.inspect()["NetworkSettings"]["Ports"].items()
        for binding in bindings or ()
    ]
    assert published == [("6379/tcp", "127.0.0.1")]


def test_health_check_fails_when_redis_answers_with_an_error(stack):
    _, check = stack.redis.inspect()["Config"]["Healthcheck"]["Test"]
    assert stack.redis.shell(f"{check}; echo $?; unset REDISCLI_AUTH; {check}; echo $?") == "0\n1\n"


def test_docker_waits_longer_than_a_worker_drains(stack):
    config = stack.workers[0].inspect()["Config"]
    assert f"--drain-timeout={DRAIN_TIMEOUT}s" in config["Cmd"]
    assert config["StopTimeout"] == DRAIN_TIMEOUT + 30
