"""Root and other users in an image, and its USER, WORKDIR and HOME."""

import io
import subprocess
import tarfile

import pytest

from farhand import InvalidInput
from tests.support.images import MORE_PROGRAMS, accounts, build_layout, entry, folder_entry
from tests.support.sandbox_workers import KINDS, WITH_ROOT, start_worker
from tests.support.waiting import notices_of, wait_for_output

WHO = 'echo $(id -u) $(id -G) "$HOME" "$PWD"'
AS_AGENT = "setpriv --reuid=1000 --regid=1000 --clear-groups"
OF_AGENT = {"uid": 1000, "gid": 1000}


@pytest.fixture(scope="module")
def task_image(place):
    """As SWE-bench's images are: a user, and a project in its WORKDIR."""
    files = [
        entry("/testbed", mode=0o755, type=tarfile.DIRTYPE, **OF_AGENT),
        entry("/testbed/code", b"old\n", **OF_AGENT),
        entry("/testbed/unwanted", b"unwanted\n", **OF_AGENT),
        entry("/testbed/.gitignore", b"built\n", **OF_AGENT),
        entry("/testbed/built", b"built\n", **OF_AGENT),
        entry("/testbed/roots", b"root's\n"),
        folder_entry("/workspace", 0o777),
        entry("/workspace/given", b"given\n"),
    ]
    extra, settings = [*accounts(), *files], {"User": "agent", "WorkingDir": "/testbed"}
    return build_layout(place / "task", programs=MORE_PROGRAMS, extra=extra, **settings)


def output(place, text, **options):
    return place.run(text, text=True, check=True, **options).stdout


def test_root_gives_files_away_and_becomes_other_users(rooted, image):
    text = f"""touch /a /b; chown 1000:50 /a; chmod 600 /a /b; stat -c %u:%g /a /home/agent
        {AS_AGENT} cat /a && ! {AS_AGENT} cat /b && ls /home/agent"""
    assert output(rooted.fleet, text, image=image) == "1000:50\n1000:1000\n"


def test_a_set_uid_program_gains_its_owner(rooted, image):
    text = f"""for at in / /workspace/; do
        cp /bin/id $at; chmod u+s ${{at}}id; {AS_AGENT} ${{at}}id -u; done"""
    assert output(rooted.fleet, text, image=image) == "0\n0\n"


@pytest.mark.parametrize(
    ("user", "found"),
    [
        (None, "0 0 /root"),
        ("agent", "1000 1000 50 /home/agent"),
        (1000, "1000 1000 50 /home/agent"),
        ("agent:staff", "1000 50 /home/agent"),
        ("1234:5678", "1234 5678 /"),
    ],
)
def test_run_as_takes_users_as_docker_does(rooted, image, user, found):
    assert output(rooted.fleet, WHO, image=image, run_as=user) == f"{found} /workspace\n"


def test_a_user_that_cannot_be_had_is_named(rooted, image):
    def failure(**options):
        status = rooted.fleet.run("true", **options).status
        assert status.reason == "no_user"
        return status.message

    assert "has no user 'ghost'" in failure(image=image, run_as="ghost")
    assert "has no group 'ghosts'" in failure(image=image, run_as="agent:ghosts")
    assert "65535" in failure(image=image, run_as=70000)
    assert "needs an image" in failure(sandbox=True, run_as="agent")
    assert "needs an image" in failure(run_as="agent")
    assert rooted.cli("run", "--image", image, "--run-as", "ghost", "true").returncode == 125
    with pytest.raises(InvalidInput, match="is not USER"):
        rooted.fleet.submit("true", image=image, run_as="two words")


def test_the_images_user_folder_and_home_apply(rooted, task_image):
    text = f"{WHO}; cat code /workspace/given; echo new > code"
    for _ in range(2):
        found = output(rooted.fleet, text, image=task_image)
        assert found == "1000 1000 50 /home/agent /testbed\nold\ngiven\n"
    assert output(rooted.fleet, WHO, image=task_image, run_as="root") == "0 0 /root /testbed\n"


def test_claude_code_is_told_that_root_is_confined(boxes, image):
    assert output(boxes.fleet, "echo $IS_SANDBOX", image=image) == "1\n"


def test_a_synced_tree_is_the_users_own_and_hides_no_workdir(rooted, task_image, tmp_path, name):
    (tmp_path / "mine").write_text("mine\n")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    text = "pwd; echo more >> mine; cat mine /testbed/code; stat -c %u . mine"
    expected = "/workspace\nmine\nmore\nold\n1000\n1000\n"
    assert output(rooted.fleet, text, image=task_image, sync=tmp_path) == expected
    space = rooted.fleet.workspace(name, image=task_image, sync=tmp_path)
    assert output(space, text) == expected
    space.run("echo closed > roots; chmod 600 roots", run_as="root", check=True)
    space.apply()
    assert [(tmp_path / it).read_text() for it in ("mine", "roots")] == ["mine\nmore\n", "closed\n"]


def test_collect_takes_only_what_the_job_wrote_in_its_workdir(rooted, task_image, tmp_path):
    rooted.fleet.run("echo 1 > report", image=task_image, collect="report", out=tmp_path)
    assert (tmp_path / "report").read_text() == "1\n"


def test_diff_shows_what_changed_in_the_workdir_also_in_a_fork(boxes, task_image, name):
    space = boxes.fleet.workspace(name, image=task_image)
    assert space.diff() == b""
    space.run("echo new > code; rm unwanted; echo changed > built", check=True)
    for each in (space, space.fork(name + "-2")):
        changes = [line for line in each.diff().splitlines() if line[:1] in b"+-"]
        assert changes == [
            *(b"--- a/code", b"+++ b/code", b"-old", b"+new"),
            *(b"--- a/unwanted", b"+++ /dev/null", b"-unwanted"),
        ]
        assert output(each, "pwd; cat built /workspace/given") == "/testbed\nchanged\ngiven\n"


def test_a_fork_keeps_owners_and_modes(rooted, image, name):
    space = rooted.fleet.workspace(name, image=image)
    space.run("touch /a b; chown 1000:50 /a b; chmod 4700 /a b", check=True)
    assert output(space.fork(name + "-2"), "stat -c %u:%g:%a /a b") == "1000:50:4700\n" * 2


def test_a_workspace_finds_a_user_that_a_job_has_added(rooted, image, name):
    space = rooted.fleet.workspace(name, image=image)
    space.run("echo late:x:1001:1001::/late:/bin/sh >> /etc/passwd", check=True)
    assert output(space, WHO, run_as="late") == "1001 1001 /late /workspace\n"
    assert output(space, WHO) == "0 0 /root /workspace\n"


def test_file_calls_have_the_rights_of_their_user(rooted, task_image, name):
    space = rooted.fleet.workspace(name, image=task_image)
    space.write("own", "own")
    space.write("/etc/secret", b"\0secret", run_as="root")
    space.run("chmod 600 /etc/secret", run_as="root", check=True)
    assert output(space, "stat -c %u own /etc/secret") == "1000\n0\n"
    assert space.read("/etc/secret", run_as="root") == b"\0secret"
    with pytest.raises(PermissionError):
        space.read("/etc/secret")
    with pytest.raises(PermissionError):
        space.write("/etc/other", "")


def test_writing_a_file_keeps_its_owner(rooted, image, name, tmp_path):
    space = rooted.fleet.workspace(name, image=image)
    space.run("cd /etc; touch a open; chown 7:8 a; chmod 640 a; chmod 666 open", check=True)
    for path, user in (("/etc/a", "root"), ("/etc/open", "agent"), ("/etc/hosts", "root")):
        space.write(path, user, run_as=user)
    found = output(space, "cd /etc; stat -c %u:%g:%a a open; cat a open hosts")
    assert found == "7:8:640\n0:0:666\nrootagentroot"
    for user, code in (("agent", 125), ("7", 0)):
        assert rooted.cli("cp", "--run-as", user, f"{name}:/etc/a", tmp_path).returncode == code


@pytest.mark.parametrize("is_repository", [False, True])
def test_a_sync_replaces_the_images_files(rooted, task_image, name, tmp_path, is_repository):
    if is_repository:
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    for each in ("code", "roots", "given"):
        (tmp_path / each).write_text("synced\n")
    (later := rooted.fleet.workspace(name, image=task_image)).sync(tmp_path)
    assert output(later, "cat code roots unwanted") == "synced\nsynced\nunwanted\n"
    at_once = rooted.fleet.workspace(name + "2", image=task_image, sync=tmp_path)
    assert (output(at_once, "cat given"), at_once.diff(), later.diff()) == ("synced\n", b"", b"")


def test_a_jobs_own_folder_is_its_users(rooted, image):
    assert output(rooted.fleet, "touch x; stat -c %u .", image=image, run_as="agent") == "1000\n"


def test_the_workers_umask_does_not_reach_an_image(cluster, image):
    cluster.worker(prefix=["sh", "-c", 'umask 077; exec "$@"', "sh"])
    space = cluster.fleet.workspace("w", image=image)
    assert output(space, "umask; stat -c %a .", run_as="agent") == "0022\n755\n"


def test_its_keeper_is_not_called_python(boxes, image):
    found = output(boxes.fleet, "cat /proc/$PPID/comm /proc/$PPID/cmdline", image=image)
    assert found.rstrip("\0") == "farhand-keeper\nfarhand-keeper"


def test_a_missing_program_is_looked_for_in_the_image(boxes, image):
    message = boxes.fleet.run(["/usr/bin/perl"], image=image).status.message
    assert message == "'/usr/bin/perl': command not found"


def test_a_workdir_of_etc_has_its_hosts(boxes, place, name):
    image = build_layout(place / name, WorkingDir="/etc")
    assert "localhost" in output(boxes.fleet.workspace(name, image=image), "cat hosts")


def test_shells_terminals_and_exec_have_their_user(rooted, image, name):
    fleet = rooted.fleet
    shell = fleet.shell(name, image=image, run_as="agent")
    assert shell.run("id -u").stdout == b"1000\n"
    shell.close()
    on_terminal = "echo hi > /dev/tty; stat -Lc %u /dev/stdin"
    assert output(fleet, on_terminal, image=image, run_as="agent", tty=True) == "hi\r\n1000\r\n"
    job = fleet.submit("echo armed > /dev/stderr; sleep 300", image=image, run_as="agent")
    wait_for_output(job, b"armed")
    assert rooted.cli("exec", "--run-as", "root", job.id, "--", "id", "-u").stdout == b"0\n"
    assert job.kill().signal == "SIGTERM"


def test_a_kill_ends_the_processes_of_every_user(rooted, image):
    job = rooted.fleet.submit(
        f"{AS_AGENT} sh -c 'trap \"\" TERM; echo armed; sleep 300'", image=image, grace=0.1
    )
    wait_for_output(job, b"armed")
    assert job.kill().state == "killed"
    assert not list(rooted.data.glob("*/.jobs-*/*"))


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), list(zip(WITH_ROOT, WITH_ROOT[::-1], strict=True)))
def test_a_move_keeps_the_changes_in_the_workdir(cluster, task_image, source, target):
    first = start_worker(cluster, source)
    space = cluster.fleet.workspace("w", image=task_image)
    space.run("echo new > code; rm unwanted", check=True)
    if source != "bare":
        text = "echo s > secret; chmod 4600 secret; mkdir -m 700 closed; chown 7:8 closed"
        space.run(text, run_as="root", check=True)
    patch = space.diff()
    start_worker(cluster, target)
    cluster.fleet.drain("w1")
    assert first.process.wait(30) == 0
    if source != "bare":
        assert output(space, "stat -c %u:%g:%a secret closed") == "0:0:4600\n7:8:700\n"
    found = output(
        space,
        "ls -I secret -I closed; cat code; stat -c %u code roots; echo more > added; rm added",
    )
    assert found.split() == ["built", "code", "roots", "new", "1000", "0"]
    assert space.diff() == patch


@pytest.mark.skipif("bare" not in KINDS, reason="only root can start a worker without a range")
class TestWithOneUser:
    @pytest.fixture
    def fleet(self, cluster_of):
        return cluster_of("bare").fleet

    def test_tar_unpacks_the_files_of_other_users(self, fleet, image):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.addfile(entry("file", **OF_AGENT)[0])
        assert output(fleet, "tar x; ls", image=image, input=packed.getvalue()) == "file\n"

    def test_a_job_is_told_that_it_is_not_the_images_user(self, fleet, task_image):
        job = fleet.submit(WHO, image=task_image)
        assert job.wait().stdout.endswith(b" /root /testbed\n")
        assert any("not as the image's user 'agent'" in each for each in notices_of(job))

    def test_a_job_that_needs_users_waits_and_is_told_the_cure(self, fleet, image):
        for options in ({"run_as": "agent"}, {"real_root": True}):
            job = fleet.submit("true", image=image, **options)
            assert "offers no real root: /etc/subuid" in job.why().summary
            assert job.kill().started_at is None
        checks = {each.name: each for each in fleet.doctor()}
        assert checks["real root"].level == "warning"
        assert "sudo usermod --add-subuids" in checks["real root"].message


def test_a_private_mount_costs_real_root_and_the_job_is_told(cluster_of, image, place, name):
    fleet = cluster_of("user").fleet
    fleet.run(f"mkdir -m 700 {place}/{name}; echo own > {place}/{name}/file", check=True)
    options = {"image": image, "mounts": place / name}
    job = fleet.submit(f"cat {place}/{name}/file", **options)
    assert job.wait().stdout == b"own\n"
    assert any("only one user, since --mount" in each for each in notices_of(job))
    assert "it needs real root" in fleet.run("true", real_root=True, **options).status.message
