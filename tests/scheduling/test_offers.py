"""What a worker offers, and that its jobs never hold more."""

import os
import sys
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from farhand import InvalidInput
from farhand_worker.config.machine import choose_gpus, find_cpus, find_memory
from tests.support.cluster import gate
from tests.support.namespaces import AS_TESTER, in_namespace, needs, open_python_to_all
from tests.support.servers import Worker, free_port
from tests.support.waiting import processes_of, until, wait_for_output, wait_for_state

MIB = 1 << 20
SHOW_GPUS = 'echo "${CUDA_VISIBLE_DEVICES-unset}"'
V2 = "30 25 0:26 {} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 25 0:27 {0} /cg/cpu\\040time rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {0} /cg/memory rw - cgroup cgroup rw,memory\n"
)
ON_MANY_CORES = """
import os, farhand.cli
os.sched_getaffinity = lambda pid: set(range(64))
farhand.cli.main()
"""


def make_root(root, groups, mounts, files):
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


class TestMachine:
    def test_cgroup_v2_takes_the_least_of_all_ancestors(self, tmp_path):
        files = {
            "sys/fs/cgroup/a/cpu.max": "25000 100000\n",
            "sys/fs/cgroup/a/memory.max": "max\n",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
            "sys/fs/cgroup/a/b/memory.max": f"{64 * MIB}\n",
            "sys/fs/cgroup/a/b/c/cpu.max": "50000 100000\n",
            "sys/fs/cgroup/a/b/c/memory.max": f"{128 * MIB}\n",
            "sys/fs/cgroup/other/memory.max": f"{MIB}\n",
        }
        root = make_root(tmp_path, "0::/a/b/c\n", V2.format("/"), files)
        assert (find_cpus(root), find_memory(root)) == (0.25, 64 * MIB)

    @pytest.mark.parametrize(("top", "inner"), [("/", "docker/x/"), ("/docker/x", "")])
    def test_cgroup_v1(self, tmp_path, top, inner):
        files = {
            f"cg/cpu time/{inner}cpu.cfs_quota_us": "50000\n",
            f"cg/cpu time/{inner}cpu.cfs_period_us": "100000\n",
            f"cg/cpu time/{inner}y/cpu.cfs_quota_us": "-1\n",
            f"cg/cpu time/{inner}y/cpu.cfs_period_us": "100000\n",
            f"cg/memory/{inner}memory.limit_in_bytes": f"{32 * MIB}\n",
            f"cg/memory/{inner}y/memory.limit_in_bytes": "9223372036854771712\n",
        }
        groups = "4:memory:/docker/x/y\n3:cpu,cpuacct:/docker/x/y\n2:cpuset:/\n0::/\n"
        root = make_root(tmp_path, groups, V1.format(top), files)
        assert (find_cpus(root), find_memory(root)) == (0.5, 32 * MIB)
        (root / "cg/memory/memory.stat").write_text(f"rss 1\nhierarchical_memory_limit {MIB}\n")
        assert find_memory(root) == MIB

    @pytest.mark.parametrize("text", ["", "max", "0 0", "x y z", "99999999999999999 1"])
    def test_without_a_limit_it_has_the_whole_machine(self, tmp_path, text):
        files = {"sys/fs/cgroup/cpu.max": text, "sys/fs/cgroup/memory.max": text}
        root = make_root(tmp_path, "0::/\n", V2.format("/"), files)
        assert find_cpus(root) == len(os.sched_getaffinity(0))
        assert find_memory(root) == psutil.virtual_memory().total

    def test_all_gpus(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        make_root(tmp_path, "", "", {"dev/nvidiactl": "", "dev/nvidia-uvm": ""})
        with pytest.raises(InvalidInput, match="shows a GPU"):
            choose_gpus("all", tmp_path)
        (tmp_path / "dev/nvidia3").touch()
        assert choose_gpus("all", tmp_path) == ("0",)
        listing = "GPU 0: A (UUID: GPU-a)\n  MIG 1g Device 0: (UUID: MIG-c)\nGPU 1: A (UUID: GPU-b)"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        assert choose_gpus("all", tmp_path) == ("0", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b, 5")
        assert choose_gpus("all", tmp_path) == ("GPU-b", "5")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with pytest.raises(InvalidInput, match="hides every GPU"):
            choose_gpus("all", tmp_path)


def test_default_offer_follows_cpu_affinity(cluster):
    cluster.worker(preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
    [worker] = cluster.fleet.workers()
    assert worker.offered == {"cpus": min(1, find_cpus()), "memory": find_memory()}


@pytest.mark.parametrize(("quota", "cores", "slots"), [(50_000, 0.5, 1), (150_000, 1.5, 2)])
@needs()
def test_default_slots_follow_a_cpu_quota(cluster, tmp_path, quota, cores, slots):
    files = {"cg/a/cpu.max": f"{quota} 100000", "cg/a/b/cpu.max": "max 100000"}
    mounts = V2.format("/").replace("/sys/fs/cgroup", str(tmp_path / "cg"))
    own = make_root(tmp_path, "0::/a/b\n", mounts, files) / "proc/self"
    script = "".join(f"mount --bind {own / name} /proc/$$/{name}\n" for name in os.listdir(own))
    program = [sys.executable, "-c", ON_MANY_CORES]
    worker = Worker(cluster.url, tmp_path / "w", prefix=in_namespace(script), program=program)
    cluster.callback(worker.kill)
    [status] = until(cluster.fleet.workers)
    assert (status.offered["cpus"], status.slots) == (cores, slots)


def test_default_slots_cover_the_given_cpus(cluster):
    cluster.cli.start("worker", "--cpus", "1000.5")
    assert until(cluster.fleet.workers)[0].slots == 1001


@pytest.mark.parametrize(
    "option",
    [
        *("--cpus=0", "--cpus=-1", "--memory=3X", "--gpus=", "--gpus=0,0", "--gpus=0,all"),
        *("--resource=a", "--resource=a=-1", "--resource=a,b=1", "--resource=gpus=1"),
    ],
)
def test_bad_offer_is_refused(cli, option):
    refusal = cli("worker", option)
    assert refusal.returncode == 125
    assert option.partition("=")[0].encode() in refusal.stderr


def test_offer_and_use_show_in_workers_and_metrics(cluster):
    endpoint = f"127.0.0.1:{free_port()}"
    offer = "--cpus", "2.5", "--memory", "1G", "--gpus", "0,1", "--resource", "licence=3"
    cluster.worker(*offer, "--metrics", endpoint)
    job = cluster.fleet.submit("sleep 300", cpus=0.5, gpus=1, resources={"licence": 2})
    wait_for_state(job, "running")
    [worker] = cluster.fleet.workers()
    assert worker.offered == {"cpus": 2.5, "memory": 1 << 30, "gpus": 2, "licence": 3}
    assert worker.in_use.items() >= {"cpus": 0.5, "gpus": 1, "licence": 2}.items()

    def scrape():
        reply = build_opener(ProxyHandler({})).open(f"http://{endpoint}/metrics")
        return set(reply.read().decode().splitlines())

    expected = {
        'farhand_resources_offered{resource="cpus"} 2.5',
        'farhand_resources_in_use{resource="licence"} 2.0',
        "farhand_unhealthy 0.0",
    }
    until(lambda: scrape() >= expected)
    job.kill()
    assert 'farhand_resources_in_use{resource="licence"} 0.0' in scrape()


@pytest.mark.slow
def test_a_job_sees_only_its_own_gpus(cluster):
    cluster.worker("--gpus", "all", env={"CUDA_VISIBLE_DEVICES": "GPU-aa,7"})
    cluster.worker("-q", "plain", env={"CUDA_VISIBLE_DEVICES": "5"})
    run, own = cluster.fleet.run, {"CUDA_VISIBLE_DEVICES": "9"}
    assert run(SHOW_GPUS, gpus=2, env=own).stdout == b"GPU-aa,7\n"
    assert run(SHOW_GPUS, env=own).stdout == run(SHOW_GPUS).stdout == b"\n"
    assert run(SHOW_GPUS, queue="plain").stdout == b"5\n"
    assert run(SHOW_GPUS, queue="plain", env=own).stdout == b"9\n"


# Locks each of its GPUs until its last process has gone. A first attempt fails, and leaves a child.
HOLD_GPUS = """
import fcntl, os, sys, time
gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
try:
    assert len(gpus) == int(sys.argv[1])
    for gpu in gpus:
        fcntl.flock(os.open(gpu, os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
except (AssertionError, OSError):
    open("clash", "w")
if os.fork() == 0:
    time.sleep(0.1)
sys.exit(os.environ["FARHAND_ATTEMPT"] == "1")
"""


class TestNeverOversubscribed:
    @pytest.mark.slow
    def test_gpus_are_never_shared_over_retries(self, cluster):
        worker = cluster.worker("--gpus", "0,1,2", "--slots", "8")
        jobs = [
            cluster.fleet.submit([sys.executable, "-c", HOLD_GPUS, str(n)], gpus=n, retries=1)
            for n in [1, 2, 1, 3] * 4
        ]
        assert {(job.wait().state, job.status().attempt) for job in jobs} == {("succeeded", 2)}
        assert sorted(os.listdir(worker.folder)) == ["0", "1", "2"]
        assert not any(cluster.fleet.workers()[0].in_use.values())

    def test_paused_job_keeps_its_gpu(self, cluster):
        cluster.worker("--gpus", "0,1")
        fleet = cluster.fleet
        paused = fleet.submit(f"{SHOW_GPUS}; sleep 300", gpus=1)
        wait_for_output(paused, b"0\n")
        paused.pause()
        assert fleet.run(SHOW_GPUS, gpus=1).stdout == b"1\n"
        big = fleet.submit(SHOW_GPUS, gpus=2)
        fleet.run("true")
        assert big.status().state == "queued"
        paused.kill()
        assert big.wait().stdout == b"0,1\n"

    def test_disowned_job_keeps_its_gpu_until_its_processes_have_gone(self, cluster):
        cluster.worker("--gpus", "0")
        first = cluster.fleet.submit("exec 9> 0; flock 9; echo up; sleep 300", gpus=1)
        wait_for_output(first, b"up")
        second = cluster.fleet.submit("flock -n 0 true", gpus=1)
        cluster.redis.delete(f"rq:job:{first.id}")
        assert second.wait().state == "succeeded"
        assert processes_of(first.id) == []

    @pytest.mark.slow
    @needs()
    def test_process_that_cannot_be_killed_keeps_its_gpu(self, cluster):
        # As sudo would, this starts a process of another user, which the worker may not signal.
        other, become = 54322, "/mnt/setpriv"
        install = f"install -o {other} -m 4755 $(command -v setpriv) {become}"
        script = f"{open_python_to_all()}mount -t tmpfs -o size=1m tmpfs /mnt; {install}"
        cluster.worker("--gpus", "0", prefix=in_namespace(script) + AS_TESTER)
        command = [become, f"--reuid={other}", "sh", "-c", "echo $$; exec sleep 60"]
        first = cluster.fleet.submit(command, gpus=1)
        survivor = psutil.Process(int(wait_for_output(first, rb"(\d+)\n")[1]))
        assert "could not be killed" in first.kill(grace=0).message
        second = cluster.fleet.submit("true", gpus=1)
        cluster.fleet.run("true")
        assert second.status().state == "queued"
        survivor.kill()
        assert second.wait().state == "succeeded"

    @pytest.mark.parametrize(
        "asked", [{"cpus": 0.75}, {"memory": "400M"}, {"resources": {"licence": 2}}]
    )
    def test_job_waits_for_room(self, cluster, tmp_path, asked):
        cluster.worker("--cpus", "2", "--memory", "1G", "--resource", "licence=5")
        jobs = [cluster.fleet.submit(gate(tmp_path / "go"), **asked) for _ in range(3)]
        cluster.fleet.run("true")
        assert [job.status().state for job in jobs] == ["running", "running", "queued"]
        (tmp_path / "go").touch()
        assert {job.wait().state for job in jobs} == {"succeeded"}


def test_more_jobs_start_than_one_claim_gives(cluster):
    jobs = list(cluster.fleet.map([["sleep", "300"]] * 70))
    cluster.worker("--slots", "70")
    until(lambda: all(job.status().state == "running" for job in jobs))
