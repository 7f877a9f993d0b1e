"""`--dockerfile`, with the real buildah."""

import os

import pytest

from farhand import InvalidInput, Job, RequestRefused
from farhand.submission.build_context import is_ignored, parse_rules
from farhand_worker.sandbox.images.dockerfile import find_bases
from tests.support.images import MARKER, Registry, build_layout
from tests.support.waiting import notices_of, until


@pytest.fixture
def write(tmp_path, image):
    """Writes a Dockerfile that begins with the test image, and returns its path."""

    def write(steps, base=image):
        (folder := tmp_path / "context").mkdir(exist_ok=True)
        (folder / "Dockerfile").write_text(f"FROM {base} AS base\n{steps}\n")
        return folder / "Dockerfile"

    return write


def drafts(cluster):
    return list(cluster.data.glob("*/.images/part-*"))


def test_it_is_built_once_with_its_files_and_settings(rooted, write, name):
    dockerfile = write(
        f"""ARG WORD=hello
RUN <<END
echo building {name}
echo $WORD > /word; chown agent /word
END
FROM base
COPY --from=base /word /copied
COPY --chown=agent . /app
ENV MODE=test
WORKDIR /app
USER agent"""
    )
    for each in ("kept", "left.log", "keep.log"):
        dockerfile.with_name(each).write_text(each)
    dockerfile.with_name(".dockerignore").write_text("*.log\n!keep.log\n.docker*\nDockerfile\n")
    text = "echo $MODE $(id -u) $PWD $(cat /copied) $(stat -c %u /word) $(ls -A)"
    first = rooted.fleet.submit(text, dockerfile=dockerfile)
    assert first.wait().stdout == b"test 1000 /app hello 1000 keep.log kept\n"
    assert f"build: building {name}" in notices_of(first)

    os.utime(dockerfile.with_name("kept"), (0, 0))
    dockerfile.with_name("left.log").write_text("changed")
    assert notices_of(rooted.fleet.submit(text, dockerfile=dockerfile)) == []
    space = rooted.fleet.workspace(name, dockerfile=dockerfile, memory="2G", cpus=1, disk="5G")
    assert space.run("id -u", run_as="root").stdout == b"0\n"
    dockerfile.with_name("kept").write_text("changed")
    assert rooted.fleet.run("cat kept", dockerfile=dockerfile).stdout == b"changed"
    assert space.run("cat kept").stdout == b"kept"


def test_a_failed_build_shows_its_output_and_leaves_nothing(rooted, write, name):
    dockerfile = write("RUN echo the cause; exit 3")
    before = set(rooted.stored_keys())
    done = rooted.cli("workspace", "create", name, "--dockerfile", dockerfile)
    assert (done.returncode, b"the cause" in done.stderr) == (125, True)
    assert b"exit status 3 (it had no network; --build-network public" in done.stderr
    assert name not in [each.name for each in rooted.fleet.workspaces()]
    assert drafts(rooted) == []
    assert not [key for key in set(rooted.stored_keys()) - before if name in key]
    with pytest.raises(RequestRefused, match=r"(?i)unknown instruction|FROB"):
        rooted.fleet.workspace(name, dockerfile=write("FROB it"))


@pytest.mark.parametrize(
    "end", [Job.kill, lambda job: job.send_signal("INT")], ids=["kill", "signal"]
)
def test_a_killed_build_leaves_nothing(rooted, write, end):
    job = rooted.fleet.submit("true", dockerfile=write("RUN echo armed; sleep 300"))
    until(lambda: any(str(getattr(it, "message", ""))[7:] == "armed" for it in job.events()), "RUN")
    end(job)
    assert job.wait().state == "killed"
    until(lambda: not drafts(rooted), "its draft to go")


def test_a_build_is_as_confined_as_a_job(rooted, write, place, name):
    (decoy := place / name).write_text("decoy")
    looks = f"cat {decoy} {place}/secrets/API_KEY /proc/*/environ /proc/*/root{decoy}; env"
    connect = f"exec 3<>/dev/tcp/127.0.0.1/{rooted.server.port} && echo connected"
    dockerfile = write(f"RUN bash -c '({looks}; {connect}) > /seen; :'\nCOPY link /link")
    dockerfile.with_name("link").symlink_to("Dockerfile")
    seen = rooted.fleet.run("cat /seen", dockerfile=dockerfile, check=True).stdout
    assert b"FROM_IMAGE=yes" in seen
    assert not [it for it in (b"decoy", b"sk-0123", b"s3cret-pw", b"connected") if it in seen]


@pytest.mark.slow
def test_it_is_built_again_when_its_base_moves(rooted, write, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        for marker in ("old", "new"):
            base = registry.push(build_layout(tmp_path / marker, marker=marker), "base:latest")
            dockerfile = write(f"RUN cat {MARKER} > /copy", base)
            assert (
                rooted.fleet.run("cat /copy", dockerfile=dockerfile, text=True).stdout
                == marker + "\n"
            )


@pytest.mark.slow
def test_a_workspace_that_moves_is_built_on_its_new_worker(cluster, write, disks):
    first = cluster.worker("--data", disks / "first")
    space = cluster.fleet.workspace("w", dockerfile=write("WORKDIR /app\nRUN echo built > file"))
    space.run("echo edited >> file", check=True)
    cluster.worker("--data", disks / "second")
    cluster.fleet.drain("w1")
    assert first.process.wait(30) == 0
    assert space.run("cat file").stdout == b"built\nedited\n"


def test_a_context_over_the_limit_is_refused_with_the_cure(cluster, write):
    (dockerfile := write("")).with_name("large").write_bytes(os.urandom(2 << 20))
    done = cluster.cli("submit", "--dockerfile", dockerfile, "true", env={"FARHAND_MAX_SYNC": "1M"})
    assert (done.returncode, b".dockerignore" in done.stderr) == (125, True)
    assert not [key for key in cluster.stored_keys() if "archive" in key]


@pytest.mark.parametrize(
    ("rules", "ignored"),
    [
        ("*.log", "a.log"),
        ("**/*.log", "a.log src/b.log src/deep/c.log"),
        ("/src/", "src/b.log src/deep/c.log src/main.py"),
        ("src\r\n!src/*.py\r\n", "src/b.log src/deep/c.log"),
        ("# a.log\n*/?.log", "src/b.log"),
        ("[a-b].log", "a.log"),
    ],
)
def test_dockerignore_is_read_as_docker_reads_it(rules, ignored):
    names = "a.log", "src/b.log", "src/deep/c.log", "src/main.py"
    assert [each for each in names if is_ignored(each, parse_rules(rules))] == ignored.split()


def test_a_bad_dockerignore_is_named():
    with pytest.raises(InvalidInput, match=r"bad pattern '\[z-a\]'"):
        parse_rules("[z-a]")


@pytest.mark.parametrize(
    ("text", "bases"),
    [
        ("FROM scratch\n", []),
        ("from --platform=$BUILDPLATFORM a:1 as One\nFROM one\nCOPY --from=0 / /", ["a:1"]),
        ("ARG V=3.13\nARG S\nFROM python:${V}${S:--slim}", ["python:3.13-slim"]),
        ("FROM \\\r\n  # why\r\n  a\r\nCOPY --from=b:2 /uv /bin/\r\n", ["a", "b:2"]),
        ("FROM a\nRUN python <<END\nfrom os import path\nEND\nFROM b", ["a", "b"]),
        ("FROM a\nRUN --mount=type=bind,from=c,target=/c echo '<<x'\nFROM b", ["a", "c", "b"]),
    ],
)
def test_the_bases_of_a_dockerfile_are_found(text, bases):
    assert list(find_bases(text).values()) == bases
