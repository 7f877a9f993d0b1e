"""Images as the roots of sandboxes. test_pulls.py and test_image_cache.py have the rest."""

import os
import subprocess
import uuid

import pytest

from farhand import InvalidInput, RequestRefused
from tests.support.images import MARKER, WHITED_OUT, Registry, build_layout, link_entry
from tests.support.waiting import wait_for_state


def test_it_is_the_root_and_writes_last_as_long_as_the_job(boxes, image):
    text = f"echo $FROM_IMAGE $(id -u); cat {MARKER} {WHITED_OUT}; rm {MARKER}; mkdir /new"
    for _ in range(2):
        result = boxes.fleet.run(text, image=image)
        assert (result.stdout, result.returncode) == (b"yes 0\none\n", 0)
    assert boxes.fleet.run(["git"], image=image).returncode == 127
    assert (
        boxes.fleet.shell(uuid.uuid4().hex, image=image).run("echo $FROM_IMAGE").stdout == b"yes\n"
    )


def test_a_workspace_keeps_its_writes_and_a_fork_copies_them(boxes, image, tmp_path):
    (tmp_path / "a").write_text("a\n")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    setup = f"rm {MARKER}; echo installed > /bin/tool"
    space = boxes.fleet.workspace(uuid.uuid4().hex, image=image, sync=tmp_path, setup=setup)
    fork = space.fork(space.name + "-2")
    space.run("echo changed > /bin/tool", check=True)
    space.stop()
    assert space.read("/bin/tool") == b"changed\n"
    assert fork.run(f"cat /bin/tool {MARKER}; echo b >> a").stdout == b"installed\n"
    assert b"\n+b\n" in fork.diff()  # Although the image has no git.


def test_its_links_do_not_lead_out_while_the_sandbox_is_built(boxes, place):
    (target := place / uuid.uuid4().hex).mkdir()
    target.chmod(0o777)
    links = [link_entry(path, f"/oldroot{target}") for path in ("/home", "/run")]
    boxes.fleet.run("true", image=build_layout(place / uuid.uuid4().hex, extra=links))
    assert os.listdir(target) == []


@pytest.mark.slow
def test_a_pull_from_a_registry_shows_progress_once(cluster, image, tmp_path):
    with Registry(tmp_path / "registry", private=True) as registry:
        registry.push(image, "tools:1")
        registry.write_login(tmp_path / "login.json")
        cluster.worker(env={"REGISTRY_AUTH_FILE": str(tmp_path / "login.json")})
        name = f"{registry.host}/tools:1"
        first = cluster.cli("workspace", "create", "w", "--image", name)
        assert (first.returncode, b"pulling" in first.stderr) == (0, True)
        with pytest.raises(RequestRefused, match="tools:2"):
            cluster.fleet.workspace("other", image=f"{registry.host}/tools:2")
        assert [each.name for each in cluster.fleet.workspaces()] == ["w"]
    again = cluster.cli("run", "--image", name, "cat", MARKER)
    assert (again.stdout, b"using the one that was pulled last" in again.stderr) == (b"one\n", True)


@pytest.mark.slow
def test_a_tag_that_moves_gives_new_jobs_the_new_image(cluster, tmp_path):
    def push(marker):
        return registry.push(build_layout(tmp_path / marker, marker=marker), "app:latest")

    fleet, read = cluster.fleet, ["cat", MARKER]
    with Registry(tmp_path / "registry") as registry:
        first = cluster.worker()
        old = fleet.run(read, image=(ref := push("old")))
        space = fleet.workspace("w", image=ref)
        space.checkpoint()
        wait_for_state(blocker := fleet.submit("sleep 300", limits={"one": 1}), "running")
        early, late = fleet.map([read, read], image=ref, limits={"one": 1})
        late.update(hold=True)
        blocker.kill()
        early.wait()
        push("new")
        new = fleet.run(read, image=ref)
        assert (old.stdout, new.stdout) == (b"old\n", b"new\n")
        assert space.status().image_digest == old.status.image_digest != new.status.image_digest

        cluster.worker("--data", tmp_path / "other")  # It has never had the old one.
        fleet.drain("w1")
        assert first.process.wait(30) == 0
        late.update(hold=False)
        assert (late.wait().stdout, space.run(read).stdout) == (b"old\n", b"old\n")


def test_a_batch_that_is_resumed_with_another_image_gets_that_one(cluster, tmp_path):
    cluster.worker()
    options = "--resume", "--allow-changes", "--tag=batch=b", "-k"
    for items, marker in ((b"1\n", "old"), (b"1\n2\n", "new")):
        image = build_layout(tmp_path / marker, marker=marker)
        command = "map", *options, "--image", image, "-c", f": {{}}; cat {MARKER}"
        done = cluster.cli(*command, input=items, stdin=None)
    assert done.stdout == b"old\nnew\n"


@pytest.mark.parametrize(
    "options",
    [
        {"image": "--help"},
        {"image": "oci:relative"},
        {"image": ""},
        {"network": "bridge"},
        {"network": "host", "allow_hosts": "a.test"},
        {"allow_hosts": "https://a.test/"},
        {"allow_hosts": "*"},
        {"mounts": "relative"},
        {"mounts": "/a:/b"},
        {"mounts": "/"},
        {"mounts": [f"/{n}" for n in range(65)]},
        {"sandbox": "yes"},
        {"network": "public", "allow_hosts": "a.test"},
        {"dockerfile": "/no/such/Dockerfile"},
        {"dockerfile": "/"},
        {"dockerfile": __file__, "image": "app"},
        {"build_network": "public"},
        {"disk": "much"},
        {"disk": 0},
    ],
)
def test_bad_options_are_refused(fleet, options):
    with pytest.raises(InvalidInput):
        fleet.submit("true", **options)
    with pytest.raises(InvalidInput):
        fleet.workspace("never", **options)
