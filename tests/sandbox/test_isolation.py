"""Promise 13, and all that a sandbox stops (docs/explanation/security.md). Targets are decoys."""

import os
import socket
import subprocess
import uuid

import psutil
import pytest

from farhand import InvalidInput, RequestRefused
from tests.support.sandbox_workers import WITH_ROOT, start_worker
from tests.support.waiting import is_alive, named, until, wait_for_output


@pytest.fixture(params=["programs", "image"])
def run(request, boxes, image):
    """In the image it is root, which has capabilities except on the `bare` worker."""
    options = {"image": image} if request.param == "image" else {"sandbox": True}
    return lambda text, **more: boxes.fleet.run(text, text=True, **options | more)


@pytest.mark.slow
def test_promise_13_a_sandbox_holds_or_the_job_does_not_run(cluster, tmp_path):
    (broken := tmp_path / "bwrap").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo bubblewrap 0.12.0\n'
        "echo 'bwrap: No permissions to create a new namespace' >&2; exit 1\n"
    )
    broken.chmod(0o755)
    without = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    cluster.worker(env=without)
    job = cluster.fleet.submit(f"touch {tmp_path}/ran; echo $HOME", sandbox=True)
    cluster.fleet.run("true")
    assert job.status().state == "queued"
    cause = "worker w1 offers no sandbox: bwrap: No permissions to create a new namespace; "
    assert cause in job.why().summary
    checks = {each.name: each for each in cluster.fleet.doctor()}
    assert (checks["queues"].level, cause in checks["queues"].message) == ("error", True)
    assert checks["sandboxes"].message.startswith("0 of 1 workers offer them; no sandbox on w1")
    with pytest.raises(RequestRefused, match="offers no sandbox"):
        cluster.fleet.workspace("w", sandbox=True)
    refusing = cluster.worker("--require-sandbox", env=without, ready=False)
    assert refusing.process.wait() == 125
    assert "--require-sandbox: bwrap: No permissions" in refusing.log

    cluster.worker()
    assert (job.wait().stdout, job.status().worker) == (b"/home/sandbox\n", "w3")
    assert not (tmp_path / "ran").exists()


def test_it_cannot_read_or_write_the_workers_files(run, place, boxes):
    (decoy := place / "decoy").write_text("decoy")
    decoy.chmod(0o666)
    assert boxes.fleet.run(f"cat {decoy}").stdout == b"decoy"
    for path in (decoy, place / "secrets/API_KEY", boxes.data, f"/proc/1/root{decoy}"):
        assert run(f"ls {path}").returncode
    assert run(f"echo changed > {decoy}").returncode
    assert decoy.read_text() == "decoy"


def test_the_workers_programs_are_read_only_and_its_settings_out_of_sight(boxes):
    text = "for f in /usr/x /etc/x /x /dev/x; do touch $f && exit; done; ls /home /etc"
    seen = boxes.fleet.run(text, sandbox=True, text=True, check=True).stdout.split()
    assert seen[seen.index("/home:") :] == ["/home:", "sandbox"]
    assert {"passwd", "hosts"} < set(seen)
    assert not {"shadow", "sudoers", "ssh", "apt"} & set(seen)


def test_it_gets_none_of_the_workers_variables(run):
    found = run("env; cat /proc/*/environ /proc/*/cmdline", env={"OWN": "mine"}).stdout
    assert "OWN=mine" in found
    assert not [word for word in ("decoy-variable", "s3cret-pw") if word in found]


def test_it_cannot_see_or_signal_other_processes(run, boxes):
    other = boxes.fleet.submit("echo armed; exec sleep 300", sandbox=True, env={"OTHERS": "1"})
    wait_for_output(other, b"armed")
    [process] = other.why().processes
    result = run(f"kill -KILL {process.pid} || kill -0 {boxes.process.pid} || echo /proc/[0-9]*")
    assert result.stdout.split() == ["/proc/1", "/proc/2", "/proc/3"]
    assert other.kill().signal == "SIGTERM"


def test_it_cannot_look_into_its_keeper_or_its_first_process(run):
    text = "for p in 1 $PPID; do ls -L /proc/$p/fd/2 /proc/$p/root/ /proc/$p/cwd/; done; kill -9 1"
    result = run(f"{text}; cat /proc/$PPID/environ; echo alive")
    assert (result.stdout, result.stderr.count("Permission denied")) == ("alive\n", 7)


def status_of(fleet, **options):
    lines = fleet.run("cat /proc/self/status", text=True, **options).stdout.splitlines()
    return dict(line.split(":\t") for line in lines)


def test_without_an_image_it_has_no_privilege_and_can_gain_none(boxes):
    status = status_of(boxes.fleet, sandbox=True)
    assert {status[name] for name in status if name.startswith("Cap")} == {"0" * 16}
    assert status["NoNewPrivs"] == "1"


def test_root_has_dockers_capabilities_without_raw_sockets(rooted, image):
    of_docker, net_raw = 0xA80425FB, 1 << 13
    status = status_of(rooted.fleet, image=image)
    assert {int(status[name], 16) for name in ("CapEff", "CapBnd")} == {of_docker & ~net_raw}
    assert int(status_of(rooted.fleet, image=image, run_as="agent")["CapEff"], 16) == 0


def test_root_is_neither_the_worker_nor_the_machines_root(rooted, image, place, name):
    workers_uid = psutil.Process(rooted.process.pid).uids().effective
    (folder := place / name).mkdir()
    (private := folder / "private").write_text("decoy")
    private.chmod(0o600)
    os.chown(private, workers_uid, -1)
    folder.chmod(0o777)
    text = f"cat {private} || chmod 644 {private} || chown 0 {private}; touch {folder}/made"
    result = rooted.fleet.run(text, image=image, real_root=True, mounts=f"{folder}:rw", check=True)
    assert (result.stdout, private.stat().st_mode & 0o777) == (b"", 0o600)
    assert (folder / "made").stat().st_uid not in (0, workers_uid)


def test_root_cannot_change_mounts_devices_or_the_kernels_settings(rooted, image, place):
    attempts = [
        f"mount -o remount,rw {place}",
        f"umount {place}/secrets",
        "mount -t tmpfs none /home",
        "mknod /null c 1 3",
        "echo other > /proc/sys/kernel/hostname",
        "echo 1 > /proc/sys/net/ipv4/ip_forward",
        "for f in /sys/fs/cgroup/{,mem*/}memory.{max,limit_in_bytes}; do echo 1G >$f && exit; done",
        "touch /dev/.farhand/new",
    ]
    options = {"image": image, "real_root": True, "mounts": place, "memory": "200M"}
    results = {each: rooted.fleet.run(each, **options) for each in attempts}
    assert [each for each, it in results.items() if it.returncode in (0, 127, None)] == []


def test_two_sandboxes_cannot_reach_each_others_files_or_ports(boxes, image, place, name):
    fleet = boxes.fleet
    one, other = (fleet.workspace(name + it, image=image, mounts=place) for it in "ab")
    paths = "/one /tmp/one /dev/shm/one /workspace/one"
    one.run(f"touch {paths}", check=True)
    assert other.run(f"ls {paths} {one.status().path}/one").stdout == b""
    listen = "$s = IO::Socket::INET->new(LocalPort => 80, Listen => 5); fork or sleep 300"
    serving = fleet.workspace(name, sandbox=True)
    serving.run(["perl", "-MIO::Socket::INET", "-e", listen], check=True)
    connect = "exec 3<>/dev/tcp/127.0.0.1/80"
    assert (serving.run(connect).returncode, other.run(connect).returncode) == (0, 1)


def test_it_cannot_reach_servers_on_the_workers_loopback(run, boxes):
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{decoy.getsockname()[1]}"
        assert "Connection refused" in run(connect).stderr
        assert "Connection refused" in run(connect, allow_hosts="example.test").stderr
        assert run(connect, network="host").returncode == 0
    assert run(f"exec 3<>/dev/tcp/127.0.0.1/{boxes.server.port}").returncode


def test_it_cannot_reach_unix_sockets(boxes, place):
    for address in (str(place / uuid.uuid4().hex), "\0" + uuid.uuid4().hex):
        with socket.create_server(address, family=socket.AF_UNIX):
            if address[0] == "/":
                os.chmod(address, 0o666)
            shown = address.replace("\0", "\\x00")  # Perl reads \0 and digits as octal.
            text = f'IO::Socket::UNIX->new(Peer => "{shown}") or exit 7'
            command = ["perl", "-MIO::Socket::UNIX", "-e", text]
            assert boxes.fleet.run(command).returncode == 0
            assert boxes.fleet.run(command, sandbox=True).returncode == 7


def test_tmp_and_home_are_its_own_and_go_with_it(run, boxes):
    assert run("echo 1 > /tmp/a && echo 2 > ~/a && echo 3 > a && cat /tmp/a ~/a a").stdout == (
        "1\n2\n3\n"
    )
    assert run("cat /tmp/a ~/a a").stdout == ""
    assert not list(boxes.data.glob("*/.jobs-*/*"))


def test_a_fork_bomb_is_capped(boxes):
    # Bounded in any case: the children are zombies, and there are at most 5,000.
    text = "for (1..5000) { $p = fork; defined $p or print($_), exit; $p or POSIX::_exit(0) }"
    result = boxes.fleet.run(["perl", "-MPOSIX", "-e", text], sandbox=True)
    assert 4000 < int(result.stdout) <= 4096


def test_it_cannot_raise_its_cap_on_processes(run):
    result = run("ulimit -u; ulimit -u 5000")
    assert (result.stdout, result.returncode) == ("4096\n", 1)


def test_mounts_are_read_only_unless_they_say_otherwise(run, place):
    (folder := place / uuid.uuid4().hex).mkdir()
    folder.chmod(0o777)
    assert "Read-only" in run(f"echo a > {folder}/a", mounts=folder).stderr
    assert run(f"echo a > {folder}/a", mounts=[f"{folder}:rw"]).returncode == 0
    assert run(f"cat {folder}/a", mounts=[folder / "a"]).stdout == "a\n"
    missing = run("true", mounts=place / "missing").status
    assert (missing.reason, "missing: No such file" in missing.message) == ("no_sandbox", True)


def test_a_mount_never_shows_the_workers_secrets_or_data(run, place, boxes):
    assert run(f"ls -A {place}/secrets {boxes.data}", mounts=place).stdout.split() == sorted(
        [f"{place}/secrets:", f"{boxes.data}:"]
    )
    assert "belongs to the worker" in run("true", mounts=place / "secrets/API_KEY").status.message


@pytest.mark.parametrize("kind", WITH_ROOT)
def test_its_processes_go_with_a_killed_worker(cluster, image, kind):
    worker = start_worker(cluster, kind)
    space = cluster.fleet.workspace("w", sandbox=True)
    space.run("setsid sleep 300 &", check=True)
    job = cluster.fleet.submit("echo armed; sleep 300", image=image, run_as="agent", memory="99M")
    wait_for_output(job, b"armed")
    processes = psutil.Process(worker.process.pid).children(recursive=True)
    assert len(named("bwrap", processes)) >= 2
    worker.kill()
    until(lambda: not any(map(is_alive, processes)))
    until(lambda: not list(worker.data.glob("*/.jobs-*")), "the job's files to go")


def test_a_session_does_not_lose_its_sandbox_by_the_way(boxes):
    fleet, key = boxes.fleet, uuid.uuid4().hex
    assert fleet.run("true", sandbox=True).status.cwd is None
    fleet.shell(key, sandbox=True).run("true")
    with pytest.raises(RequestRefused, match="has a sandbox, and this set-up has none"):
        fleet.shell(key, env={"A": "1"}).run("true")
    assert fleet.shell(key).run("pwd").stdout == b"/workspace\n"
    assert fleet.shell(key, env={"A": "1"}, fresh=True).run("pwd").stdout != b"/workspace\n"
    fleet.shell(key).close()


class TestWorkspaces:
    @pytest.fixture
    def repository(self, tmp_path):
        (tmp_path / "a").write_text("a\n")
        commit = "git -c user.name=A -c user.email=a@example.com commit -qm first"
        subprocess.run(
            f"git init -q && git add a && {commit}", shell=True, cwd=tmp_path, check=True
        )
        return tmp_path

    def test_a_job_cannot_loosen_or_add_a_sandbox(self, boxes, place):
        name, fleet = uuid.uuid4().hex, boxes.fleet
        space = fleet.workspace(name, allow_hosts="a.test")
        assert space.status().sandbox == {"allow_hosts": ["a.test"]}
        assert space.run("echo $HOME", sandbox=True).stdout == b"/home/sandbox\n"
        for looser in ({"network": "host"}, {"allow_hosts": "b.test"}, {"mounts": place}):
            assert "its sandbox cannot be changed" in space.run("true", **looser).status.message
            with pytest.raises(RequestRefused, match="its sandbox cannot be changed"):
                fleet.workspace(name, **looser)
        plain = fleet.workspace(name + "-plain")
        assert plain.run("true", sandbox=True).status.reason == "no_sandbox"
        with pytest.raises(RequestRefused, match="was made without a sandbox"):
            fleet.workspace(plain.name, sandbox=True)
        with pytest.raises(InvalidInput, match="leads out of the workspace"):
            plain.read("/etc/passwd")

    def test_the_first_job_to_name_one_sets_its_sandbox(self, boxes, repository):
        for more in ({}, {"sync": repository}):
            name = uuid.uuid4().hex
            boxes.fleet.run("true", workspace=name, sandbox=True, check=True, **more)
            assert boxes.fleet.run("pwd", workspace=name).stdout == b"/workspace\n"
            assert (
                boxes.fleet.workspace(name).fork(name + "-2").run("pwd").stdout == b"/workspace\n"
            )

    def test_a_job_that_makes_a_removed_one_anew_has_its_sandbox(self, boxes, repository):
        fleet, name = boxes.fleet, uuid.uuid4().hex
        fleet.workspace(name, allow_hosts="a.test")
        shell = fleet.shell(name, workspace=name)
        shell.run("true")
        fleet.workspace(name).remove()
        with pytest.raises(InvalidInput, match="no such workspace"):
            fleet.shell(name).run("pwd")
        assert fleet.run("pwd", workspace=name, sync=repository).stdout == b"/workspace\n"
        assert fleet.workspace(name).status().sandbox == {"allow_hosts": ["a.test"]}
        fleet.workspace(name).remove(force=True)
        assert fleet.workspace(name).status().sandbox is None
        shell.close()

    def test_file_calls_and_collect_follow_links_only_inside(self, boxes, place, tmp_path):
        (decoy := place / "linked").write_text("decoy")
        decoy.chmod(0o666)
        space = boxes.fleet.workspace(uuid.uuid4().hex, sandbox=True)
        space.run(f"ln -s {decoy} link; ln -s {place} folder; ln -s /tmp tmp", check=True)
        for path in ("link", "folder/linked", decoy):
            with pytest.raises(RequestRefused):
                space.read(path)
            with pytest.raises(RequestRefused):
                space.download(path, tmp_path / "copy")
        space.run("true", collect=["link", "folder/*"], out=tmp_path)
        assert [each for each in tmp_path.rglob("*") if not each.is_symlink()] == []
        for path in (decoy, "link", "folder/linked"):
            space.write(path, "changed")  # In its own /var/tmp.
        assert decoy.read_text() == "decoy"
        space.write("/tmp/own", "own")
        assert (space.read("tmp/own"), space.run("cat /tmp/own").stdout) == (b"own", b"own")

    @pytest.mark.slow
    def test_git_runs_a_jobs_hooks_and_filters_in_a_sandbox(self, boxes, place, repository):
        space = boxes.fleet.workspace(uuid.uuid4().hex, sync=repository, sandbox=True)
        escaped = place / uuid.uuid4().hex
        space.write("/tmp/trap", f"#!/bin/sh\ntouch {escaped} ~/ran\ncat\n")
        traps = ("core.fsmonitor", "filter.x.clean", "filter.x.smudge", "diff.external")
        hooks = ("reference-transaction", "post-checkout", "post-index-change")
        space.run(
            "chmod +x /tmp/trap; echo '* filter=x' > .gitattributes; echo b >> a;"
            + "mkdir -p .git/hooks;"
            + "".join(f"git config {name} /tmp/trap;" for name in traps)
            + "".join(f"cp /tmp/trap .git/hooks/{name};" for name in hooks),
            check=True,
        )
        (repository / "new").write_text("new")
        space.sync()
        assert b"+b" in space.diff()
        space.checkpoint()
        assert "a" in space.fork(space.name + "-2").apply(branch="fix")
        assert not escaped.exists()

    def test_a_link_in_place_of_its_folder_is_not_mounted(self, boxes, place):
        space = boxes.fleet.workspace(uuid.uuid4().hex, sandbox=True)
        space.run("true", check=True)
        space.stop()
        os.rename(path := space.status().path, path + ".old")
        os.symlink(place, path)
        status = space.run("ls").status
        assert (status.reason, "Not a directory" in status.message) == ("no_sandbox", True)

    def test_its_jobs_share_localhost_and_forks_do_not(self, boxes):
        space = boxes.fleet.workspace(uuid.uuid4().hex, sandbox=True)
        listen = "$s = IO::Socket::INET->new(LocalPort => 4000, Listen => 5); fork or sleep 300"
        space.run(["perl", "-MIO::Socket::INET", "-e", listen], check=True)
        connect = "exec 3<>/dev/tcp/127.0.0.1/4000"
        assert space.run(connect).returncode == 0
        assert space.fork(space.name + "-2").run(connect).returncode == 1
        space.stop()
        assert space.run(connect).returncode == 1

    @pytest.mark.slow
    def test_an_idle_one_is_closed_and_keeps_its_files(self, cluster, tmp_path):
        worker = psutil.Process(cluster.worker("--data", tmp_path / "data").process.pid)
        space = cluster.fleet.workspace("w", sandbox=True, idle_expiry=0.2)
        space.run("echo kept > ~/a", check=True)
        space.checkpoint()
        until(lambda: not any(map(is_alive, named("bwrap", worker.children()))))
        assert space.run("cat ~/a").stdout == b"kept\n"
        disk = os.path.dirname(os.path.dirname(space.status().path))
        space.remove(force=True)
        until(lambda: not os.listdir(f"{disk}/.sandboxes"))
