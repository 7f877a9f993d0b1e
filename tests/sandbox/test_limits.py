"""Promise 15: a sandbox's limits cover everything in it. Every hog here is bounded."""

import os
import sys
from pathlib import Path

import pytest

from farhand import RequestRefused
from tests.support.images import MORE_PROGRAMS, build_layout, entry, folder_entry
from tests.support.sandbox_workers import HOG, WITH_ROOT, start_worker
from tests.support.waiting import notices_of, until, wait_for_output, wait_for_state


def hold(mebibytes):
    """A command that leaves a process with that much memory in the background."""
    text = f"""pipe R, W; fork and close(W), <R>, exit;
        vec($x, {mebibytes} << 20, 8) = 1; close W; sleep 300"""
    return ["perl", "-e", text]


@pytest.fixture(params=["programs", "image"])
def kind(request, image):
    return {"image": image} if request.param == "image" else {"sandbox": True}


@pytest.mark.parametrize(
    "text",
    [HOG, f"({HOG} &); sleep 300", "head -c 200M /dev/zero > /dev/shm/hog; sleep 300"],
    ids=["foreground", "background", "shm"],
)
def test_promise_15_memory_covers_all_of_a_job(boxes, kind, text):
    status = boxes.fleet.run(text, memory="64M", **kind).status
    assert (status.reason, status.message) == ("max_memory", "it used more than 64 MiB of memory")
    assert status.returncode in (-9, 137)


def test_a_mapped_file_does_not_count(boxes, place, name):
    with open(place / name, "wb") as file:
        file.truncate(300 << 20)
    read = "import mmap, time, zlib; zlib.crc32(m := mmap.mmap(0, 0, prot=1)); time.sleep(0.3)"
    text = f"{os.path.realpath(sys.executable)} -c '{read}' < {place / name}"
    boxes.fleet.run(text, memory="100M", mounts=[place / name, sys.base_prefix], check=True)


def test_a_workspaces_memory_covers_what_its_jobs_leave_behind(boxes, name):
    space = boxes.fleet.workspace(name, memory="128M")
    space.run(hold(90), check=True)
    job = space.submit(hold(60))
    told = notices_of(job)
    until(lambda: told.extend(notices_of(space.submit("true"))) or told, "a notice")
    assert "its workspace used more than 128 MiB of memory, so its largest process" in told[0]
    assert space.run("ps -eo rss= | awk '$1 > 50000' | wc -l").stdout == b"1\n"
    space.remove(force=True)


def test_a_jobs_memory_in_a_workspace_covers_what_it_leaves_behind(boxes, name):
    space = boxes.fleet.workspace(name, sandbox=True)
    space.run(f"(until [ -e go ]; do sleep 0.02; done; {HOG}) &", memory="64M", check=True)
    space.run("touch go", check=True)
    [told] = until(lambda: notices_of(space.submit("true")), "a notice")
    assert "the background processes of a job used more than 64 MiB" in told


def test_a_workspace_whose_shared_memory_is_full_recovers(boxes, name):
    space = boxes.fleet.workspace(name, memory="64M")
    result = space.run("echo kept > file; head -c 200M /dev/zero > /dev/shm/hog; sleep 300")
    assert result.reason == "max_memory"
    assert space.run("cat file; ls /dev/shm").stdout == b"kept\n"


def test_programs_in_an_image_can_read_their_limits(rooted, image):
    text = "cd /sys/fs/cgroup; cat memory.max */memory.limit_in_bytes cpu.max */cpu.cfs_quota_us"
    found = rooted.fleet.run(text, image=image, memory="64M", cpus=0.5).stdout.split()
    assert found[:2] == [b"%d" % (64 << 20), b"50000"]


def test_cpus_cover_all_of_its_processes(rooted, name):
    # A busy machine can only make the share smaller.
    spin = """TIMEFORMAT="%R %U %S"
        time { for _ in 1 2; do timeout 1 sh -c "while :; do :; done" & done; wait; }"""
    small, large = (rooted.fleet.workspace(f"{name}-{it}", cpus=it) for it in (0.2, 1))
    own = {"sandbox": True, "cpus": 0.2}
    for result in (rooted.fleet.run(spin, **own), small.run(spin), large.run(spin, **own)):
        real, user, system = map(float, result.stderr.split())
        assert 0 < user + system < 0.2 * real + 0.1


@pytest.mark.parametrize(
    "text",
    [
        "for n in 1 2 3 4; do head -c 8M /dev/zero > /tmp/$n; done; sleep 300",
        "for n in 3 4 5 6; do eval exec $n\\>f; rm f; head -c 8M /dev/zero >&$n; done; sleep 300",
        "head -c 50M /dev/zero > one",
    ],
    ids=["many", "deleted", "one"],
)
def test_disk_covers_all_that_a_job_writes(boxes, kind, text):
    status = boxes.fleet.run(text, disk="16M", **kind).status
    assert (status.reason, "more than 16 MiB of disk" in status.message) == ("max_disk", True)


def test_an_images_own_files_do_not_count_as_disk(boxes, image):
    assert boxes.fleet.run("echo 1 > /file; sleep 1.2", image=image, disk="1M").state == "succeeded"


def test_a_workdir_that_a_workspace_was_given_does_not_count_as_disk(boxes, place, name):
    files = [folder_entry("/app"), entry("/app/large", os.urandom(4 << 20))]
    image = build_layout(place / name, programs=MORE_PROGRAMS, extra=files, WorkingDir="/app")
    space = boxes.fleet.workspace(name, image=image, disk="3M")
    space.run("head -c 2M /dev/zero > a; sleep 1.2", check=True)
    assert space.run("head -c 2M /dev/zero > b; sleep 300").reason == "max_disk"


def test_a_full_workspace_can_be_cleaned_up(boxes, image, name):
    space = boxes.fleet.workspace(name, image=image, disk="16M")
    fill = "for n in 1 2 3; do head -c 8M /dev/zero > /big$n; done; sleep 300"
    assert space.run(fill).reason == "max_disk"
    space.run("rm /big*", check=True)
    space.run("head -c 8M /dev/zero > /small", check=True)


def test_workers_and_doctor_say_what_is_enforced(boxes):
    [worker] = boxes.fleet.workers()
    checks = {each.name: each for each in boxes.fleet.doctor()}
    if boxes.kind == "bare":
        assert worker.enforces == {"memory": "polling", "disk": "polling"}
        assert "--cpus is not enforced" in checks["cgroup"].message
    else:
        assert checks["sandbox limits"].message.startswith("w1: memory+cpus by cgroup v")
    assert ",".join(worker.enforces).encode() in boxes.cli("workers").stdout


def test_a_workspaces_limits_are_fixed_and_a_fork_has_them(boxes, name):
    space = boxes.fleet.workspace(name, memory="64M", cpus=1, disk="1G")
    with pytest.raises(RequestRefused, match=r"--memory 1 GiB \(it has 64 MiB\)"):
        boxes.fleet.workspace(name, memory="1G")
    assert b"--disk 1 GiB --memory 64 MiB --cpus 1" in boxes.cli("workspace", "show", name).stdout
    assert space.fork(name + "-2").status().sandbox == space.status().sandbox


def test_a_workspace_is_booked_only_while_something_runs_in_it(cluster):
    cluster.worker("--cpus", "2", "--memory", "1G")
    fleet = cluster.fleet
    one, other = (fleet.workspace(name, cpus=2, memory="512M") for name in "ab")
    with pytest.raises(RequestRefused, match=r"cpus|cores"):
        fleet.workspace("large", cpus=3)
    assert fleet.run("true", cpus=2).state == "succeeded"

    one.run("sleep 300 &", check=True)
    until(lambda: fleet.workers()[0].in_use.get("cpus") == 2, "the booking to show")
    assert one.run("true", cpus=1, check=True).status.resources == {"cpus": 1}
    plain, waiting = fleet.submit("true", cpus=1), other.submit("echo ran")
    wait_for_state(waiting, "running")
    assert (plain.status().state, waiting.status().output_bytes) == ("queued", 0)
    wait_for_state(interrupted := other.submit("true"), "running")
    interrupted.send_signal("INT")
    assert (interrupted.wait().state, interrupted.status().signal) == ("killed", "SIGINT")
    one.stop()
    assert (waiting.wait().stdout, plain.wait().state) == (b"ran\n", "succeeded")
    until(lambda: not fleet.workers()[0].in_use.get("cpus"), "the booking to end")


@pytest.mark.parametrize("worker_kind", WITH_ROOT)
def test_no_cgroup_outlasts_its_worker(cluster, worker_kind):
    worker = start_worker(cluster, worker_kind)
    job = cluster.fleet.submit("echo armed; exec sleep 300", sandbox=True, memory="64M", cpus=1)
    wait_for_output(job, b"armed")
    [process] = job.why().processes
    groups = [each.parents[1] for each in cgroups_of(process.pid)]
    assert all(each.name.startswith("farhand-") and each.exists() for each in groups)
    worker.kill()
    until(lambda: not any(each.exists() for each in groups), "its cgroups to go")


def cgroups_of(pid):
    lines = [each.split(":") for each in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    if "memory" not in paths:
        return [Path("/sys/fs/cgroup", paths[""][1:])]
    return [Path("/sys/fs/cgroup", name, paths[name][1:]) for name in ("memory", "cpu")]
