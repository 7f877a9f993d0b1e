import io

import pytest

from tests.support.shell import Shell
from tests.support.waiting import wait_for_output, wait_for_state

HOSTILE = "[bold]x[/nothing]\x1b]0;owned\x07\x9b2J"


@pytest.fixture
def shell(cluster, tmp_path):
    shell = Shell(cluster.cli.env, tmp_path)
    shell.terminal.setwinsize(40, 200)
    cluster.callback(shell.close)
    return shell


@pytest.mark.slow
def test_top_shows_and_steers_a_job_whose_text_stays_text(cluster, shell):
    cluster.worker()
    job = cluster.fleet.submit(
        ["sh", "-c", 'seq 500; echo "$0"; cat', HOSTILE], name="[/]", stdin=True
    )
    cluster.fleet.submit("true", queue="gpu")
    wait_for_output(job, b"owned")
    shell.terminal.logfile_read = seen = io.StringIO()
    shell.start("farhand ps; farhand top")
    shell.expect("waiting for input")
    shell.type("\r")
    shell.expect("499")
    job.write("fresh [red]output\n")
    shell.expect(r"fresh \[red\]output")
    shell.type("p")
    wait_for_state(job, "paused")
    shell.type("k")
    shell.expect(f"Kill job {job.id}")
    shell.type("y")
    shell.expect(f"job {job.id}: killed")
    shell.type("q")
    assert shell.status() == 0
    screen = seen.getvalue()
    assert all(text in screen for text in ("[bold]x[/nothing]", "(no worker)", "1/4", "%"))
    assert not any(text in screen for text in ("\x1b]0;owned", "\x9b"))


def test_top_needs_a_terminal(cli):
    done = cli("top")
    assert (done.returncode, b"needs a terminal" in done.stderr) == (125, True)


def test_top_keeps_to_a_tag_says_why_and_leaves_on_sigterm(cluster, shell):
    wanted = cluster.fleet.submit("true", tags={"team": "web"})
    other = cluster.fleet.submit("true")
    shell.terminal.logfile_read = seen = io.StringIO()
    shell.start("farhand top --tag team=web")
    shell.expect(wanted.id)
    shell.type("w")
    shell.expect(f"job {wanted.id}: queued: no worker")
    shell.client.terminate()
    assert shell.status() == 143
    assert other.id not in seen.getvalue()


@pytest.mark.slow
def test_top_folds_a_batch_opens_it_filters_and_lists_workspaces(cluster, shell):
    cluster.worker()
    cluster.fleet.workspace("sandpit")
    with cluster.fleet.batch("test {shard} != 2", shards=3, tags={"batch": "[/]"}) as batch:
        [failed] = [each.id for each in batch.results() if each.state == "failed"]
    with cluster.fleet.batch("true", shards=4, queue="gpu", tags={"batch": "later"}) as batch:
        batch.detach()
    shell.terminal.logfile_read = seen = io.StringIO()
    shell.start("farhand top")
    shell.expect("1 failed")
    assert failed not in seen.getvalue()
    shell.type("o")
    shell.expect("sandpit")
    shell.type("o")
    shell.expect("Queues")
    shell.type("/")
    shell.expect("a tag as K=V")
    shell.type("[/]x")
    shell.expect("Nothing matches")
    shell.type("\x7f")
    shell.expect("1 failed")
    shell.type("\r")
    shell.expect("Workspaces")  # The footer has the table's keys again.
    shell.type("\r")
    shell.expect(failed)
    shell.type("\x1b")
    shell.expect("Queues")
    shell.type("/")
    shell.expect("Clear")
    shell.type("laterx")
    shell.expect("Nothing matches")
    shell.type("\x7f")
    shell.expect("▸")  # A batch's row begins here. The worker's slots also read 0/4.
    shell.expect("0/4")
    shell.type("\r")
    shell.expect("Workspaces")
    shell.type("k")
    shell.expect("Kill all of batch later")
    shell.type("y")
    shell.expect("killed 4 jobs")
    shell.type("q")
    assert shell.status() == 0
