"""`run` without -i: a job gets the caller's stdin, and what it does not read stays there."""

import hashlib
import os
import shlex
import socket
import subprocess
import sys
import uuid

import pytest

from farhand import InvalidInput
from tests.support.cluster import also_sandboxed

READERS = {
    "child": "sleep 0.2; (cat | wc -l)",
    "by name": "wc -l < /dev/stdin",
    "asyncio": """
import asyncio, sys
async def main():
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    print((await reader.read()).count(b"\\n"))
asyncio.run(main())
""",
    "never blocks": """
import select, sys
while not select.select([0], [], [], 0)[0]:
    pass
print(len(sys.stdin.readlines()))
""",
}


@also_sandboxed
def test_a_pipe_reaches_a_job_that_reads_it(cli):
    assert cli.shell("seq 5 | farhand run -- wc -l").stdout == b"5\n"
    assert cli.shell("true | farhand run -- wc -l").stdout == b"0\n"


@pytest.mark.parametrize("text", READERS.values(), ids=READERS)
def test_any_way_of_reading_gets_it(cli, text):
    command = [sys.executable, "-c", text] if "import" in text else ["sh", "-c", text]
    assert cli.shell(f"seq 5 | farhand run -- {shlex.join(command)}").stdout == b"5\n"


@pytest.mark.parametrize("form", ["seq 3 | {}", "seq 3 > lines; {} < lines"])
def test_a_loop_sees_every_line(cli, tmp_path, form):
    loop = "while read n; do farhand run -c 'sleep 0.1'; echo $n; done"
    assert cli.shell(form.format(loop), cwd=tmp_path).stdout == b"1\n2\n3\n"


@pytest.mark.parametrize("form", ["seq 30000 | {}", "seq 30000 > lines; {} < lines"])
def test_the_next_reader_goes_on_where_the_job_stopped(cli, tmp_path, form):
    both = "{ farhand run -c 'read a; read b; echo $a$b'; head -n 1; }"
    assert cli.shell(form.format(both), cwd=tmp_path).stdout == b"12\n3\n"


def test_a_socket_that_stays_open_loses_only_what_the_job_reads(cli):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        run = cli.start("run", "-c", "read a; echo $a; read b; echo $b", stdin=theirs)
        ours.sendall(b"one\n")
        assert run.stdout.readline() == b"one\n"
        ours.sendall(b"two\nthree\n")
        assert (run.stdout.read(), run.wait()) == (b"two\n", 0)
        assert theirs.recv(100) == b"three\n"


def test_a_stdin_that_is_silent_or_unreadable_holds_up_no_job_that_ignores_it(cli):
    run = cli.start("run", "echo", "done", stdin=subprocess.PIPE)
    assert (run.stdout.read(), run.wait()) == (b"done\n", 0)
    assert cli.shell("farhand run -c 'sleep 0.2; echo done' 0> /dev/zero").stdout == b"done\n"


def test_input_that_cannot_be_read_is_not_passed_off_as_empty(cli, tmp_path):
    run = cli.shell("farhand run wc -l 0> unreadable", cwd=tmp_path)
    assert (run.returncode, run.stdout) == (125, b"")
    assert b"cannot read the input" in run.stderr


@pytest.mark.parametrize("form", ["cat data | {}", "{} < data"])
@pytest.mark.parametrize("size", [65536, 5_000_000])
def test_much_input_arrives_whole(cli, tmp_path, form, size):
    (tmp_path / "data").write_bytes(data := os.urandom(size))
    run = cli.shell(form.format("farhand run sha256sum"), cwd=tmp_path)
    assert run.stdout.split()[0].decode() == hashlib.sha256(data).hexdigest()


def test_an_endless_writer_ends_with_the_job(cli):
    assert cli.shell("yes | farhand run -c 'head -n 500000 | wc -l'").stdout == b"500000\n"


@pytest.mark.parametrize(("lines", "read"), [(5, "read a"), (5, "cat"), (10**6, "head -c 300k")])
def test_each_retry_gets_all_of_it(cli, lines, read):
    text = f"[ $FARHAND_ATTEMPT = 2 ] && exec cksum; {read} > /dev/null; false"
    run = cli.shell(f"seq {lines} | farhand run --retries 1 -c '{text}'; seq {lines} | cksum")
    remote, local = run.stdout.splitlines()
    assert remote == local


def test_an_idempotency_key_takes_input_for_the_first_run_only(cli):
    run = f"farhand run --idempotency-key {uuid.uuid4().hex} wc -l"
    text = f"seq 5 | {run}; echo left | {{ {run}; cat; }}; {run}"
    assert cli.shell(text).stdout == b"5\n5\nleft\n5\n"


def test_in_a_workspace_and_beside_a_job(cli, fleet):
    space, job = fleet.workspace(uuid.uuid4().hex), fleet.submit("sleep 300")
    assert cli.shell(f"seq 5 | farhand run -w {space.name} wc -l").stdout == b"5\n"
    assert cli.shell(f"seq 5 | farhand exec -w {space.name} wc -l").stdout == b"5\n"
    assert cli.shell(f"seq 5 | farhand exec {job.id} wc -l").stdout == b"5\n"
    job.kill()
    space.remove()


@also_sandboxed
def test_a_persistent_shell_gives_it_to_one_command(cli, key):
    shell = f"farhand shell {key}"
    text = f"""
        seq 5 | {{ {shell} 'exec 3< /dev/null'; {shell} 'read x'; wc -l; }}
        seq 5 | {shell} 'sleep 0.2; wc -l < /dev/stdin'
        seq 100000 | {shell} 'wc -l'
        true | {shell} 'wc -l'
        echo 'cat <&3; cat; echo $x' | {shell} -
    """
    assert cli.shell(text).stdout == b"4\n5\n100000\n0\n1\n"


def test_a_terminal_is_typed_at_only_once_the_job_waits(cli):
    assert cli.shell("printf 'a\\nb\\n' | farhand run -t wc -l").stdout == b"a\r\nb\r\n2\r\n"
    assert cli.shell("echo left | { farhand run -t sleep 0.3; cat; }").stdout == b"left\n"


def test_the_worker_need_not_see_into_the_job(cluster):
    cluster.worker(env={"FARHAND_PORTABLE_PROCESSES": "1"})
    text = "seq 5 | { farhand run sleep 0.3; farhand run wc -l; }"
    assert cluster.cli.shell(text).stdout == b"5\n"


def test_python_can_pass_its_stdin_on(cli, fleet):
    program = """
import farhand, sys
with farhand.Client() as fleet:
    print(fleet.run("read a; echo $a", stdin="inherit").stdout, sys.stdin.read().split())
"""
    run = cli.shell(f"seq 3 | {sys.executable} -c {shlex.quote(program)}")
    assert run.stdout == b"b'1\\n' ['2', '3']\n"
    with pytest.raises(InvalidInput, match="needs `run`"):
        fleet.submit("cat", stdin="inherit")


@pytest.mark.parametrize(
    "form", ["seq 5 | {}", "seq 5 > lines; {} < lines", "seq 5 > lines; ({}; :) < lines"]
)
def test_submit_sends_input_that_is_meant_for_it_alone(cli, fleet, tmp_path, form):
    job_id = cli.shell(form.format("farhand submit wc -l"), cwd=tmp_path).stdout.decode().strip()
    assert fleet.job(job_id).wait().stdout == b"5\n"


@pytest.mark.parametrize("wrapper", ["timeout 60", "flock lock timeout 60"])
def test_submit_looks_past_wrappers_for_whose_input_it_is(cli, fleet, tmp_path, wrapper):
    submit = f"{wrapper} farhand submit wc -l"
    job_id = cli.shell(f"seq 5 | {submit}; :", cwd=tmp_path).stdout.decode().strip()
    assert fleet.job(job_id).wait().stdout == b"5\n"
    loop = f"seq 2 | while read x; do id=$({submit}); echo $x; done"
    assert cli.shell(loop, cwd=tmp_path).stdout == b"1\n2\n"


def test_submit_leaves_its_input_to_an_option_that_names_it(cli, fleet):
    job_id = cli.shell("echo A=1 | farhand submit --env-file /dev/stdin printenv A").stdout
    assert fleet.job(job_id.decode().strip()).wait().stdout == b"1\n"


def test_submit_leaves_a_loops_input_and_refuses_an_endless_one(cli, tmp_path):
    loop = "seq 2 | while read x; do id=$(farhand submit wc -l); echo $x; done"
    assert cli.shell(loop).stdout == b"1\n2\n"
    loop = loop.removeprefix("seq 2 | ")
    assert cli.shell(f"seq 2 > lines; {loop} < lines", cwd=tmp_path).stdout == b"1\n2\n"
    refused = cli.shell("yes | farhand submit wc -l")
    assert (refused.returncode, refused.stdout) == (125, b"")
    assert b"stream it with `farhand run`" in refused.stderr


def test_retry_says_how_to_give_the_input_again(cli):
    name = uuid.uuid4().hex
    cli.shell(f"seq 5 | farhand run --name {name} -c 'wc -l; exit 1'")
    assert b"pipe that to `farhand attach" in cli("retry", name).stderr
    assert cli.shell(f"seq 3 | farhand attach {name}").stdout.endswith(b"3\n")
