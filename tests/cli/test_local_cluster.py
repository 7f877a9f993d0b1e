"""Farhand with no URL and no set-up."""

import json
import os
import stat
from contextlib import ExitStack

import psutil
import pytest

from farhand import Client
from farhand.local.home import Home
from tests.support.cluster import Cli
from tests.support.waiting import is_alive, processes_of, until


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "a home, with 100% of a path that is too long for any unix socket")


@pytest.fixture
def cli(home):
    with ExitStack() as stack:
        cli = Cli(stack, FARHAND_HOME=str(home.root))
        yield cli
        cli("local", "stop")


def parts(home):
    facts = home.read_facts()
    return {name: psutil.Process(facts[name]) for name in ("pid", "server_pid", "worker_pid")}


def start_sleeper(cli):
    job_id = cli("submit", "sleep", "300").stdout.decode().strip()
    until(lambda: processes_of(job_id))
    return job_id


def show(cli, job_id):
    return json.loads(cli("show", job_id, "--json").stdout)


@pytest.mark.slow
def test_job_has_the_callers_directory_variables_and_umask(cli, tmp_path):
    assert cli("run", "--", "echo", "hello", env={"ONLY_AT_START": "1"}).stdout == b"hello\n"
    (tmp_path / "here/sub").mkdir(parents=True)
    run = cli(
        *("run", "--cwd", "sub", "-c", 'echo "$PWD $MINE $ONLY_AT_START"; umask'),
        env={"MINE": "2"},
        cwd=tmp_path / "here",
        umask=0o027,
    )
    assert run.stdout.decode() == f"{tmp_path}/here/sub 2 \n0027\n"


def test_new_shell_of_an_old_handle_has_the_callers_present_directory(cli, home, monkeypatch):
    monkeypatch.setenv("FARHAND_HOME", str(home.root))
    with Client() as client:
        shell = client.shell("key")
        for folder in ("/usr", "/dev"):
            monkeypatch.chdir(folder)
            assert shell.run("pwd", text=True).stdout == f"{folder}\n"
            shell.close()


def test_python_adds_no_locale_to_the_job(cli):
    run = cli.shell("unset LANG LC_ALL LC_CTYPE; farhand run printenv LC_CTYPE")
    assert (run.returncode, run.stdout) == (1, b"")


@pytest.mark.slow
def test_it_is_private(cli, home):
    cli("run", "true")
    for folder in (home.root, home.folder, home.socket_path.parent):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert parts(home)["server_pid"].net_connections("inet") == []


@pytest.mark.slow
def test_simultaneous_first_commands_start_one_cluster(cli, home):
    runs = [cli.start("run", "echo", str(number)) for number in range(5)]
    assert [run.communicate() for run in runs] == [(b"%d\n" % n, b"") for n in range(5)]
    assert home.log.read_text().count("is ready") == 1
    assert [each["slots"] for each in json.loads(cli("workers", "--json").stdout)] == [32]


@pytest.mark.slow
def test_status_starts_nothing_and_stop_keeps_jobs(cli, home):
    assert json.loads(cli("local", "status", "--json").stdout)["state"] == "stopped"
    assert not home.root.exists()
    job_id = start_sleeper(cli)
    assert json.loads(cli("local", "status", "--json").stdout)["state"] == "running"
    processes = parts(home).values()
    assert cli("local", "stop").returncode == 0
    assert processes_of(job_id) == []
    until(lambda: not any(map(is_alive, processes)))
    assert show(cli, job_id)["reason"] == "worker_shutdown"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victims", "state"),
    [
        (["server_pid"], "running"),
        (["worker_pid"], "lost"),
        (["pid"], "lost"),
        (["pid", "server_pid", "worker_pid"], "lost"),
    ],
)
def test_crashed_cluster_is_restarted(cli, home, victims, state):
    job_id = start_sleeper(cli)
    processes = parts(home)
    for name in victims:
        processes[name].suspend()
    for name in victims:
        processes[name].kill()
    assert cli("run", "echo", "back").stdout == b"back\n"
    assert show(cli, job_id)["state"] == state
    assert bool(processes_of(job_id)) == (state == "running")


@pytest.mark.slow
def test_it_exits_when_idle_and_keeps_its_jobs(cli, home):
    run = cli("run", "--name", "n", "-c", "sleep 2; echo kept", env={"FARHAND_LOCAL_IDLE": "0.5"})
    assert run.returncode == 0
    until(lambda: not home.is_locked(), "the cluster to exit")
    assert cli("logs", "n").stdout == b"kept\n"


@pytest.mark.slow
def test_background_process_keeps_it_from_being_idle(cli, home, tmp_path):
    cli.env["FARHAND_LOCAL_IDLE"] = "2"
    cli("workspace", "create", "w", check=True)
    text = f"(sleep 5; touch {tmp_path}/finished) &"
    cli("run", "-w", "w", "-c", text, check=True)
    until(lambda: not home.is_locked(), "the cluster to exit")
    assert (tmp_path / "finished").exists()


@pytest.mark.slow
def test_outdated_cluster_is_replaced_only_when_idle(cli, home):
    def pretend_outdated():
        home.write_facts(home.read_facts() | {"version": "0.0.1"})

    job_id = start_sleeper(cli)
    old = home.read_facts()["pid"]
    pretend_outdated()
    assert show(cli, job_id)["state"] == "running"
    assert home.read_facts()["pid"] == old
    cli("kill", job_id)
    pretend_outdated()
    assert cli("run", "echo", "new").stdout == b"new\n"
    assert home.read_facts()["pid"] != old


@pytest.mark.slow
def test_job_can_use_the_cluster_that_runs_it(cli):
    assert cli.shell("farhand run -- farhand run -- echo nested").stdout == b"nested\n"


def test_job_on_a_fleet_starts_no_cluster(cli):
    run = cli("run", "true", env={"FARHAND_HOME": "", "FARHAND_JOB_ID": "abcd"})
    assert run.returncode == 125
    assert b"FARHAND_URL or FARHAND_HOME" in run.stderr


def test_missing_server_gets_an_install_line(cli, tmp_path):
    (tmp_path / "apt-get").touch(0o755)
    run = cli("run", "true", env={"PATH": str(tmp_path)})
    assert run.returncode == 125
    assert b"sudo apt-get install redis-server" in run.stderr


def test_broken_server_is_reported(cli, tmp_path):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho cannot load libfoo; exit 1")
    (tmp_path / "redis-server").chmod(0o755)
    run = cli("run", "true", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert run.returncode == 125
    assert b"failed to start: cannot load libfoo" in run.stderr


def test_bad_setting_is_reported(cli):
    run = cli("run", "true", env={"FARHAND_LOCAL_SLOTS": "many"})
    assert run.returncode == 125
    assert b"'many'" in run.stderr


def test_collect_does_not_copy_a_file_onto_itself(cli, tmp_path):
    (tmp_path / "v1.log").write_text("1")
    (tmp_path / "latest.log").symlink_to("v1.log")
    assert cli("run", "--collect", "*.log", "true", cwd=tmp_path).returncode == 0
    assert (tmp_path / "latest.log").is_symlink()


@pytest.mark.slow
def test_resume_compares_the_callers_variables_but_not_its_terminals(cli):
    command = "map", "--resume", "--tag", "batch=b", "printenv", ":::", "MODEL"
    for terminal in ("1", "2"):
        env = {"MODEL": "old", "TMUX_PANE": terminal, "SSH_TTY": terminal}
        assert cli(*command, env=env).stdout == b"old\n"
    refused = cli(*command, env={"MODEL": "new"})
    assert (refused.returncode, b"changed: $MODEL." in refused.stderr) == (125, True)
