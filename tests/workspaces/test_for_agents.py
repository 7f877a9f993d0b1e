"""What the integrations need of a workspace: bounds, long commands, and errors with an errno."""

import errno
import uuid

import pytest

from farhand import InvalidInput, JobFailed, RequestRefused
from tests.support.waiting import wait_for_state


@pytest.fixture
def space(fleet):
    yield (made := fleet.workspace(uuid.uuid4().hex))
    made.remove(force=True)


def test_tail_keeps_the_end_of_each_stream(space):
    result = space.run("seq 100000; cat >&2", input="all of it", tail=7, text=True)
    assert (result.stdout, result.stderr, result.truncated) == ("100000\n", "l of it", True)
    assert not space.run("echo short", tail="1k").truncated
    assert space.run("echo none", tail=0).stdout == b""
    with pytest.raises(JobFailed):
        space.run("exit 3", tail=1, check=True)
    with pytest.raises(InvalidInput, match="tail"):
        space.run("true", tail="some")


def test_a_command_without_a_slot_starts_on_a_full_worker(cluster):
    cluster.worker("--slots", "1")
    space = cluster.fleet.workspace("full")
    wait_for_state(space.submit("sleep 600"), "running")
    assert space.run("cat", input="now", slot=False).stdout == b"now"


def test_long_argv_arrives_as_it_is(space):
    words = [b"'\xff $x\n" * 10_000] * 20
    assert space.run(["printf", "%s", *words]).stdout == b"".join(words)
    script = f"text={'x' * 200_000}; [[ $text ]] && echo ${{#text}}"
    assert space.run(["bash", "-e", "-c", script]).stdout == b"200000\n"


def test_a_path_at_fault_raises_an_os_error_too(space):
    space.write("folder/file", "12345")
    for call, kind in (
        (lambda: space.read("it's missing"), FileNotFoundError),
        (lambda: space.read("folder"), IsADirectoryError),
        (lambda: space.write("folder", ""), IsADirectoryError),
        (lambda: space.list("folder/file"), NotADirectoryError),
    ):
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, RequestRefused)


@pytest.mark.parametrize("path", ["file", "link"])
def test_max_size_refuses_a_larger_file(space, path):
    space.run("printf 12345 > file; ln -s file link")
    assert space.read(path, max_size=5) == b"12345"
    with pytest.raises(RequestRefused, match="more than") as caught:
        space.read(path, max_size=4)
    assert caught.value.errno == errno.EFBIG


def test_a_small_write_keeps_its_bytes_and_the_mode_and_leaves_no_draft(space):
    space.run("mkdir ./-a; touch ./-a/-b; chmod 750 ./-a/-b")
    for content in (b"-n %s \\n \xff\n\n", b""):
        space.write("-a/-b", content)
        assert space.read("-a/-b") == content
    assert space.run("stat -c %a ./-a/-b; ls -A ./-a").stdout == b"750\n-b\n"


def test_a_handle_with_a_sandbox_does_not_make_its_workspace_anew(fleet):
    space = fleet.workspace(uuid.uuid4().hex, sandbox=True)
    space.remove()
    with pytest.raises(RequestRefused, match="has been removed"):
        space.run("true")
