"""A fork is whole, acts on its own files, and costs little."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from farhand import Notice, RequestRefused
from farhand_worker.keeper.folders import remove_folder
from farhand_worker.keeper.views import enter_view
from tests.support.cluster import child
from tests.support.images import MORE_PROGRAMS, accounts, build_layout, entry, folder_entry
from tests.support.namespaces import needs
from tests.support.sandbox_workers import KINDS, WITH_ROOT, start_worker
from tests.support.waiting import until, wait_for_state
from tests.workspaces.copies_support import EDITABLE, await_only, drain, said


@pytest.fixture
def public():
    """A folder that every user may enter."""
    (folder := Path(tempfile.mkdtemp(prefix="farhand-public-", dir="/var/tmp"))).chmod(0o755)
    yield folder
    remove_folder(str(folder))


@pytest.mark.parametrize("kind", WITH_ROOT)
def test_promise_14_a_fork_without_a_sandbox_runs_its_own_code(cluster, project, kind):
    start_worker(cluster, kind)
    space = cluster.fleet.workspace("base", sync=project, setup=EDITABLE)
    fork = space.fork("fork")
    assert said(fork, 'echo broken > "$PWD/code"; .venv/test') == "broken\n"
    assert (said(space, ".venv/test"), said(fork, "pwd")) == ("good\n", said(space, "pwd"))
    assert b"+broken" in fork.diff()
    said(fork, 'ln -s "$PWD/code" link')
    assert fork.read("link") == b"broken\n"
    shell, path = fork.shell("shell"), Path(space.status().path)
    shell.run("true")
    space.remove(force=True)
    until(lambda: not path.exists())
    assert shell.run(".venv/test").stdout == b"broken\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_promise_14_a_fork_of_a_busy_worker_has_all_that_its_source_wrote(cluster, public, kind):
    extra = [*accounts(), folder_entry("/testbed"), entry("/testbed/m.py", b"old\n")]
    image = build_layout(public / "layout", programs=MORE_PROGRAMS, extra=extra)
    start_worker(cluster, kind, "--slots", "1")
    space = cluster.fleet.workspace("base", image=image)
    said(
        space,
        "echo new > /testbed/m.py; rm /etc/image-marker; mkdir -p ~; echo h > ~/h; echo t > /tmp/t",
    )
    wait_for_state(space.submit("sleep 300"), "running")
    start_worker(cluster, kind)
    fork = space.fork("fork")
    look = "cat /testbed/m.py ~/h /tmp/t; test ! -e /etc/image-marker"
    assert (said(fork, look), fork.status().worker) == ("new\nh\nt\n", "w2")


@pytest.mark.slow
def test_forks_spread_over_the_fleet(cluster, start):
    for name in "abc":
        start(name)
    cluster.fleet.workspace("base").write("file", "x")
    made = cluster.cli("workspace", "create", "try", "--from", "base", "--count", "30")
    assert made.returncode == 0
    counts = Counter(each.worker for each in cluster.fleet.workspaces())
    assert min(counts[name] for name in ("w1", "w2", "w3")) >= 8


def test_fork_on_a_root_worker_holds_only_its_changes_and_outlasts_a_restart(cluster, start, disks):
    worker = start("a")
    space = cluster.fleet.workspace("base")
    said(space, "mkdir folder; head -c 4M /dev/urandom > folder/large")
    space.snapshot("ready")
    first = cluster.fleet.workspace("first", source="ready")
    said(first, f'{sys.executable} -c \'import os; os.rename("folder", "renamed")\'; echo x > own')
    if os.geteuid() == 0:
        size = subprocess.check_output(["du", "-sk", *disks.glob("a/*/.copies/first-*")])
        assert int(size.split()[0]) < 200
    cluster.lose(worker)
    until(lambda: str(disks) not in Path("/proc/self/mountinfo").read_text())
    start("a")
    assert said(first, "cat own; ls renamed; wc -c < renamed/large") == "x\nlarge\n4194304\n"


@pytest.mark.slow
def test_worker_that_cannot_give_the_path_builds_the_copy_afresh_and_says_so(
    cluster, start, project
):
    first = start("a")
    space = cluster.fleet.workspace("base", sync=project, setup=f"mkdir out; {EDITABLE}")
    said(space, "echo edited > code; rm doomed; mkdir runs; echo x > runs/log")
    space.snapshot("ready")
    drain(first)
    start("b", "--require-sandbox")
    job = cluster.fleet.submit(".venv/test; cat .venv/set-ups; ls", source="ready")
    assert job.wait().stdout == b"edited\nw2\ncode\nout\n"
    [notice] = [each.message for each in job.events() if isinstance(each, Notice)]
    assert "built afresh, without its ignored files" in notice
    assert "built afresh" in cluster.fleet.workspace("fork", source="ready").status().missing
    inherited = cluster.fleet.submit("true", source="fork")
    inherited.wait()
    assert any("built afresh" in it.message for it in inherited.events() if isinstance(it, Notice))
    start("c")
    forks = [cluster.fleet.workspace(name, source="ready").status() for name in "xyz"]
    assert {(each.worker, each.missing) for each in forks} == {("w3", None)}


@pytest.mark.slow
def test_path_is_kept_where_its_folders_may_not_be_made(cluster, project, public):
    (public / "closed").mkdir()
    first = cluster.worker("--data", public / "closed/a")
    space = cluster.fleet.workspace("base", sync=project, setup=EDITABLE)
    path = said(space, "pwd")
    drain(first)
    (public / "closed/a").rename(public / "elsewhere")
    (public / "closed/beside").write_text("still seen\n")
    (public / "closed").chmod(0o555)
    start_worker(cluster, "user")
    assert (
        said(space, f"pwd; .venv/test; cat {public}/closed/beside") == f"{path}good\nstill seen\n"
    )
    assert space.status().missing is None


def test_temporary_files_do_not_fail_a_fork(cluster, start):
    start("a")
    space = cluster.fleet.workspace("base")
    churn = "while :; do mkdir -p t/u; seq 9999 > t/u/v; rm -r t; done"
    said(space, f"echo x > kept; ({churn}) >/dev/null 2>&1 &")
    assert [space.fork(f"fork-{number}").read("kept") for number in range(4)] == [b"x\n"] * 4


@pytest.mark.parametrize("kind", WITH_ROOT)
def test_files_that_their_owner_may_not_read_are_copied(cluster, kind):
    start_worker(cluster, kind)
    space = cluster.fleet.workspace("base")
    said(space, "mkdir shut; echo x > shut/file; chmod 000 shut/file shut")
    space.snapshot("ready")
    look = "stat -c %a shut; chmod 700 shut; stat -c %a shut/file; chmod 600 shut/file; cat shut/*"
    assert said(cluster.fleet.workspace("fork", source="ready"), look) == "0\n0\nx\n"


def test_promise_14_a_fork_that_could_not_be_whole_does_not_happen(cluster, start):
    start("a")
    space = cluster.fleet.workspace("base")
    # A path over 4,096 bytes cannot be opened by its name.
    said(space, "echo x > kept; n=$(printf %0200d 0); for i in $(seq 25); do mkdir $n; cd $n; done")
    with pytest.raises(RequestRefused, match=r"base cannot be copied: it cannot read '000"):
        space.fork("fork")
    assert [each.name for each in cluster.fleet.workspaces()] == ["base"]
    assert space.status().checkpointed_at


def test_fork_does_not_share_its_sources_conversations(cluster, tmp_path):
    cluster.worker(env={"HOME": str(tmp_path)})
    text = 'mkdir -p "${to:=$HOME/.claude/projects/${PWD//[^A-Za-z0-9]/-}}"; ls "$to" > seen; '
    text += 'touch "$to/$0"; exec "$@"'
    space = cluster.fleet.workspace("base")

    def talk(where, key):
        where.session(key, ["bash", "-c", text, key, *child("fake_claude")]).ask("hello")
        return where.read("seen").split()

    talk(space, "before")
    fork = space.fork("fork")
    assert (talk(fork, "own"), talk(space, "after")) == ([b"before"], [b"before"])


@pytest.mark.slow
def test_snapshot_that_only_a_dead_worker_has_is_refused_and_named(cluster, start):
    first = start("a", "--max-data", "4M")
    said(space := cluster.fleet.workspace("base"), "head -c 3M /dev/urandom > large")
    assert "only on workers' disks" in space.snapshot("ready").message
    cluster.lose(first)
    start("b")
    await_only(cluster, "w2")
    with pytest.raises(RequestRefused, match=r"a worker that is not online: 'large'"):
        cluster.fleet.workspace("fork", source="ready")
    start("a")
    assert cluster.fleet.run("wc -c < large", source="ready").stdout == b"3145728\n"


@pytest.mark.parametrize("path", ["/etc/sudoers.d", "/etc/w-0123abcd", "/a.1/../etc/w-0123abcd"])
def test_only_a_workspaces_path_can_be_taken(path):
    with pytest.raises(OSError, match="no workspace's path"):
        enter_view([("/nowhere", path)], None)


@needs()
def test_fork_keeps_its_path_for_jobs_of_another_user(cluster, project, public):
    cluster.worker("--data", public / "data", "--run-as", "nobody", "--workdir", "/")
    space = cluster.fleet.workspace("base", sync=project, setup=EDITABLE)
    fork = space.fork("fork")
    assert said(fork, "echo broken > code; .venv/test; id -un") == "broken\nnobody\n"
    assert (said(fork.fork("second"), ".venv/test"), said(space, ".venv/test")) == (
        "broken\n",
        "good\n",
    )


@needs()
def test_other_users_cannot_reach_what_a_sandboxed_fork_writes(cluster, public):
    cluster.worker("--data", public / "data")
    cluster.fleet.workspace("base", sandbox=True).fork("fork").write("/tmp/token", "secret")
    [token] = public.glob("data/*/.copies/fork-*/tmp/token")
    assert any(not each.stat().st_mode & 0o001 for each in token.parents)
