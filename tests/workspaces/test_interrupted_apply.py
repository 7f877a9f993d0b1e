"""An apply that gets a signal while it writes changes nothing."""

import signal

import pytest

from tests.workspaces.changes_support import LINES, edit, snapshot, synced, write

pytestmark = pytest.mark.slow


def test_signal_rolls_back_and_the_next_call_repairs_a_kill(fleet, cli, tmp_path):
    names = [f"{number // 100:02}/{number:04}" for number in range(3000)]
    here = write(tmp_path / "here", {name: f"{name}\n{LINES}" for name in names})
    space, there = synced(fleet, here)
    for name in names:
        edit(there / name, "line 1\n", "theirs\n")
    for name in names[::300]:
        edit(here / name, "line 18\n", "uncommitted\n")
    before = snapshot(here)

    def interrupt(number):
        process = cli.start("apply", space.name, cwd=here / "07")
        while b"theirs" not in (here / names[0]).read_bytes():
            assert process.poll() is None
        process.send_signal(number)
        return process.communicate()[1], process.returncode

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        said, status = interrupt(number)
        assert (status, b"nothing was applied" in said) == (128 + number, True)
        assert snapshot(here) == before
    interrupt(signal.SIGKILL)
    assert snapshot(here) != before
    done = cli("apply", "mistyped", cwd=here)
    assert (b"rolled back" in done.stderr, snapshot(here)) == (True, before)
    assert space.apply(here) == names
    assert b"uncommitted" in (here / names[300]).read_bytes()
