import asyncio
import json
import re
import signal
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand import AsyncClient, InvalidInput
from farhand.submission.template import Template
from tests.support.cluster import gate
from tests.support.shell import CTRL_C, Shell
from tests.support.waiting import processes_of, until

HOSTILE = """a  b'c"d $(echo x) `echo y` ${HOME} * \\ {} {shard} ; #"""


def run_map(cli, items, *arguments, **keywords):
    data = items if isinstance(items, bytes) else "".join(f"{each}\n" for each in items).encode()
    return cli("map", *arguments, input=data, stdin=None, **keywords)


def running(fleet):
    return fleet.jobs(states=["running"])


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["echo"], "a b\n-c\n"),
        (["echo", "<{}>", "{shard}/{shards}"], "<a b> 1/2\n<-c> 2/2\n"),
        (["-c", "printf '[%s]' $FARHAND_SHARD/$FARHAND_SHARDS"], "[1/2][a b][2/2][-c]"),
    ],
)
def test_items_fill_the_command(cli, arguments, output):
    done = run_map(cli, ["a b", "-c"], "--keep-order", *arguments)
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, output, b"")


def test_without_a_command_lines_are_shell_text(cli):
    done = run_map(cli, ["echo a | tr a b", "echo {} >&2; exit 3", "exit 7"], "-k")
    assert (done.returncode, done.stdout) == (7, b"b\n")
    assert done.stderr.startswith(b"{}\nfarhand: 2 jobs did not succeed:\n")


def test_nul_separated_items_are_raw_bytes(cli):
    assert run_map(cli, b"a\nb\0\xff\0", "-0", "-k", "printf", "[%s]").stdout == b"[a\nb][\xff]"
    assert b"line 1 holds a NUL byte" in run_map(cli, b".\0./a\0", "echo").stderr


@pytest.mark.parametrize(
    "text",
    [
        "printf %s {}",
        'printf %s "{}"',
        "printf %s '{}'",
        "printf %s $'{}'",
        'printf %s "$(printf %s {})"',
        'printf %s "$(printf %s "{}")"',
        'printf %s "`printf %s {}`"',
        "f() { printf %s {}; }; f other",
        "# it's a comment\nprintf %s {}",
        """: "it's" \\' '"'; printf %s {}""",
        "cat >/dev/null <<'END'\nit's\nEND\nhead -c -1 <<END\n{}\nEND",
        "printf %s\n",
        "n=2; : $((1<<n))\nprintf %s {}",
        ": <<END-X\nit's\nEND-X\nprintf %s {}",
        "head -c -1 <<END\n$(printf %s {})\nEND",
        'printf %s "$(case x in x) printf %s {};; esac)"',
    ],
)
def test_item_is_one_literal_word_in_shell_text(text):
    filled = Template(text, appends=True).fill(HOSTILE, 1, 1)
    assert subprocess.run(["bash", "-c", filled], capture_output=True).stdout.decode() == HOSTILE


@pytest.mark.parametrize(
    "text", ["echo # note", "true;", "true &&", "cat <<END\nx\nEND", "cat <<'END'\n{}\nEND"]
)
def test_shell_text_that_cannot_take_the_item_is_refused(text):
    with pytest.raises(InvalidInput):
        Template(text, appends=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_saved_files_read_alike(cli, tmp_path, encoding, newline):
    def save(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))

    save("items", "café\n\n  \n日本")
    save("env", "A=é # note\n\n# B=0\nexport B='x $A'\nC=\"1\n2\"\nHOME\nD=file")
    options = ("-a", "items", "--env-file", "env", "-e", "D=flag", "-k")
    done = cli("map", *options, "-c", 'echo {} "$A|$B|$C|$D"', cwd=tmp_path)
    assert done.stdout.decode() == "café é|x $A|1\n2|flag\n日本 é|x $A|1\n2|flag\n"


@pytest.mark.parametrize("line", [b"a\0b", b"caf\xe9", b"x" * 200_000], ids=len)
def test_bad_line_is_named_before_anything_is_queued(cluster, line):
    done = run_map(cluster.cli, b"ok\n" * 3000 + b"\n" + line + b"\nok", "echo")
    assert (done.returncode, b": line 3002 " in done.stderr) == (125, True)
    assert cluster.stored_keys() == []


@pytest.mark.parametrize("line", ["B s3cret", "B='s3cret", "s3cret", "=s3cret"])
def test_bad_line_of_variables_is_named_but_not_shown(cli, tmp_path, line):
    (tmp_path / "env").write_text(f"A=1\n\n\n{line}\n")
    done = cli("run", "--env-file", tmp_path / "env", "true")
    assert (done.returncode, b"line 4 " in done.stderr, b"s3c" in done.stderr) == (125, True, False)


def test_output_is_never_interleaved(cli):
    done = run_map(cli, "abcd", "-c", "for n in 1 2 3; do printf {}; sleep 0.02; done; echo")
    assert sorted(done.stdout.split()) == [b"aaa", b"bbb", b"ccc", b"ddd"]


def test_shards_get_the_tree_and_send_their_reports_back(cli, tmp_path):
    (tmp_path / "data").write_text("synced ")
    options = (
        "--shards",
        "3",
        "--sync",
        ".",
        "--collect",
        "r-*",
        "--collect",
        "no",
        "--out",
        "out",
    )
    text = "echo {shard}/{shards} | cat data - > r-{shard}; exit $(({shard} == 2))"
    done = cli("map", *options, "--json", "-k", "-c", text, cwd=tmp_path)
    assert (done.returncode, done.stderr.count(b"no file matches 'no'")) == (1, 3)
    assert [job["files"] for job in json.loads(done.stdout)] == [[f"out/{n}/r-{n}"] for n in "123"]
    assert (tmp_path / "out/2/r-2").read_text() == "synced 2/3\n"
    tag = re.search(rb"batch=\w+", done.stderr)[0]
    assert cli("get", "--tag", tag, cwd=tmp_path).stdout == b"1/r-1\n2/r-2\n3/r-3\n"


def test_limit_holds_when_detached_and_for_a_retry(cli, fleet, tmp_path):
    text = "mkdir lock || touch overlap; sleep 0.02; rmdir lock; test -e fixed -o {shard} = 1"
    options = ("--detach", "-j", "1", "--shards", "6", "--cwd", tmp_path)
    tag = cli("map", *options, "-c", text).stdout.strip()
    assert cli("wait", "--tag", tag).returncode == 1
    (tmp_path / "fixed").touch()
    assert cli("retry", "--failed", "--tag", tag).returncode == 0
    waited = cli("wait", "--tag", tag, "--json")
    assert sorted(job["attempt"] for job in json.loads(waited.stdout)) == [1, 2, 2, 2, 2, 2]
    assert (waited.returncode, (tmp_path / "overlap").exists()) == (0, False)
    assert cli("rm", "--tag", tag).returncode == 0
    assert b"no job has the tag" in cli("wait", "--tag", tag).stderr


def test_summary_names_jobs_that_passed_only_on_retry(cli, tmp_path):
    text = "test {} = steady -o $FARHAND_ATTEMPT = 2"
    done = run_map(cli, ["steady", "flaky"], "--retries", "1", "-c", text)
    assert done.returncode == 0
    assert re.match(rb"farhand: 1 job passed only on retry:\nfarhand:   flaky: ", done.stderr)


def test_halt_on_error_ends_the_rest(cluster):
    cluster.worker()
    done = run_map(cluster.cli, ["sleep 300", "exit 3", *["sleep 300"] * 2500], "--halt-on-error")
    assert done.returncode == 3
    assert b"0 of 2502 jobs succeeded, 1999 cut short, 502 never queued" in done.stderr
    assert cluster.fleet.jobs(states=["waiting", "queued", "running"]) == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, "kill"])
def test_batch_ends_with_its_command_or_its_tag(cluster, ending):
    cluster.worker()
    process = cluster.cli.start("map", "--shards", "2300", "--tag", "a=b", "sleep", "300")
    started = until(lambda: running(cluster.fleet))
    if ending == "kill":
        assert cluster.cli("kill", "--tag", "a=b").returncode == 0
    else:
        process.send_signal(ending)
    assert process.wait(60) == (130 if ending == signal.SIGINT else 143)
    assert {job.state for job in cluster.fleet.jobs()} == {"killed"}
    assert not processes_of(started[0].id)


def test_terminal_shows_progress_and_ctrl_c_ends_the_batch(cluster, tmp_path):
    cluster.worker()
    shell = Shell(cluster.cli.env, tmp_path)
    cluster.callback(shell.close)
    shell.start("printf 'true\\nfalse\\nsleep 300\\n' | farhand map")
    shell.expect(r"2/3.*1 failed.*ETA")
    shell.type(CTRL_C)
    shell.expect("1 of 3 jobs succeeded, 1 killed or not reported")
    assert (shell.status(), running(cluster.fleet)) == (130, [])


def test_map_says_why_nothing_starts(cluster):
    process = cluster.cli.start("map", "--shards", "2", "true")
    assert b"no worker is online" in process.stderr.readline()


def test_empty_list_is_a_success(cli):
    done = run_map(cli, [], "--json", "echo")
    assert (done.returncode, done.stdout) == (0, b"[]\n")
    assert done.stderr == b"farhand: no items in <stdin>, so nothing is run\n"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_items(cluster):
    def peak(count):
        tracemalloc.start()
        with cluster.fleet.batch(["echo"], (f"{n:0100}" for n in range(count))) as batch:
            batch.detach()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(6000) < 1.3 * peak(2000)
    assert [queue.queued for queue in cluster.fleet.queues()] == [8001]


def test_python_batch_keeps_order_past_a_slow_job(fleet, tmp_path):
    commands = [f"{gate(tmp_path / 'go')}; echo first", f"echo second; touch {tmp_path}/go"]
    with fleet.batch(None, commands) as batch:
        results = list(batch.results(keep_order=True, text=True))
    assert [(each.shard, each.stdout) for each in results] == [(1, "first\n"), (2, "second\n")]
    assert [each.item for each in results] == commands


def test_leaving_an_async_batch_kills_the_rest(shared):
    async def leave_early():
        async with AsyncClient(shared.url) as fleet:
            async with fleet.batch(["sleep"], ["0", "300", "300"], concurrency=1) as batch:
                assert (await anext(batch.results())).item == "0"
                [last] = await fleet.jobs(tags=batch.tags, limit=1)
                assert "(-j" in (await (await fleet.job(last.id)).why()).summary
            return await fleet.jobs(tags=batch.tags)

    assert [job.state for job in asyncio.run(leave_early())] == ["killed", "killed", "succeeded"]


def test_one_jobs_trouble_does_not_end_the_batch(cli, tmp_path):
    (tmp_path / "1").touch()
    options = ("--shards", "2", "-j", "1", "--sync", ".", "--collect", "r")
    done = cli("map", *options, "-c", "echo {} | tee r", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (125, b"1\n2\n")
    assert (b"not a folder" in done.stderr, (tmp_path / "2/r").exists()) == (True, True)


def test_removed_job_does_not_end_the_batch(fleet, tmp_path):
    with fleet.batch(None, [gate(tmp_path / "go"), "echo removed", "true"]) as batch:
        for result in fleet.as_completed(fleet.jobs(tags=batch.tags, limit=2)):
            fleet.job(result.id).remove()
        (tmp_path / "go").touch()
        assert [result.state for result in batch.results()] == ["succeeded"]


@pytest.mark.slow
def test_tag_stands_for_a_batch_whose_reader_has_stalled(cluster):
    with cluster.fleet.batch(["true"], shards=2600) as batch:
        jobs = cluster.fleet.jobs(tags=batch.tags)
        assert [job.shard for job in jobs if job.state == "waiting"] == [2600]
        cluster.fleet.kill(tags=batch.tags)
        assert len(list(batch.results())) == batch.submitted == 2000


@pytest.mark.slow
def test_delivered_files_make_room_for_later_ones(cluster, tmp_path):
    cluster.worker("--max-data", "12M")
    options = ("-j", "1", "--shards", "10", "--sync", ".", "--collect", "o")
    (tree := tmp_path / "tree").mkdir()
    done = cluster.cli("map", *options, "-c", "head -c 2M /dev/urandom > o", cwd=tree)
    assert (done.returncode, len(list(tree.glob("*/o")))) == (0, 10)


@pytest.mark.slow
def test_batch_outlasts_an_outage_while_it_has_more_to_submit(cluster, caplog):
    proxy = cluster.proxy()
    fleet = cluster.client(proxy.url)
    with ThreadPoolExecutor(1) as thread, fleet.batch(["true"], shards=2100) as batch:
        proxy.cut()
        detaching = thread.submit(batch.detach)
        try:
            until(lambda: "the batch waits to submit more" in caplog.text)
        finally:
            proxy.heal()
        detaching.result()
    queued = cluster.fleet.jobs(tags=batch.tags, states=["queued"])
    assert sorted(job.shard for job in queued) == list(range(1, 2101))
