"""The Compose fleet's S3 store."""

import os

from tests.support.waiting import until


def test_files_travel_through_the_store_and_outlive_its_restart(stack, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(data := os.urandom(5 << 20))
    before = stack.fleet.store()
    assert before.url == "s3://farhand"
    job = stack.fleet.submit("cp data copy", sync=tree, collect=["copy"])
    assert job.wait().returncode == 0
    stack.compose("restart", "--no-deps", "s3")
    job.get(tmp_path / "got")
    assert (tmp_path / "got/copy").read_bytes() == data
    size = stack.fleet.store().size
    assert size > len(data)
    assert "works from this machine" in stack.producer("doctor").stdout
    job.remove()
    until(lambda: stack.fleet.store().size <= size - len(data))


def test_jobs_inherit_no_key_to_the_store(stack):
    assert stack.s3_secret not in stack.fleet.run(["env"], text=True, check=True).stdout


def test_store_is_published_on_loopback_alone(stack):
    [server] = stack.containers("s3")
    ports = server.inspect()["NetworkSettings"]["Ports"]
    assert [(a, it["HostIp"]) for a, b in ports.items() for it in b or ()] == [
        ("8333/tcp", "127.0.0.1")
    ]
