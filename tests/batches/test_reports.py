import asyncio
import json
import re
import signal
from xml.etree import ElementTree

import pytest

from farhand import AsyncClient, Finished, InvalidInput, JUnitReport, Output
from farhand.cli.render.live_lines import LiveLines
from farhand.results import junit_files
from tests.support.cluster import Cli, child, gate
from tests.support.waiting import until

PASSING = '<testsuite name="s"><testcase name="good" time="1.5"/></testsuite>'
FAILING = '<testsuites><testcase name="bad"><failure message="no"/></testcase></testsuites>'
ENTITIES = '<!DOCTYPE x [<!ENTITY a "b">]><testsuite><testcase name="&a;"/></testsuite>'


def outcomes(path):
    """By each case's name, after checking the report's counts."""
    root = ElementTree.parse(path).getroot()
    cases = list(root.iter("testcase"))
    assert int(root.get("tests")) == len(cases)
    for count, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        assert int(root.get(count)) == len(list(root.iter(tag)))
    return {
        case.get("name"): next((e.tag for e in case if not e.tag.startswith("system")), "passed")
        for case in cases
    }


def test_junit_merges_reports_and_adds_the_jobs_that_left_none(cli, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    files = {"ok": PASSING, "red": FAILING, "cut": PASSING[:-9], "ent": ENTITIES, "cov": "<c/>"}
    for name, text in files.items():
        (tree / name).write_text(text)
    items = [
        *(f"cp {name} r.xml".encode() for name in ("ok", "cut", "ent", "cov")),
        b"cp red r.xml; exit 1",
        b"sed s/good/early/ ok > r.xml; exit 2",
        b"printf '<a>]]>\\033\\0\\377\\r&'; exit 3 # \x01\xff<\"",
    ]
    options = "-0", "--sync", tree, "--collect", "*.xml", "--junit", "new/all.xml"
    done = cli("map", *options, input=b"\0".join(items), stdin=None, cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    assert outcomes(report := tmp_path / "new/all.xml") == {
        "good": "passed",
        "cp cut r.xml: r.xml": "error",
        "cp ent r.xml: r.xml": "error",
        "cp cov r.xml": "passed",
        "bad": "failure",
        "early": "passed",
        items[5].decode(): "failure",
        "printf '<a>]]>\\033\\0\\377\\r&'; exit 3 # \\x01\\xff<\"": "failure",
    }
    assert ElementTree.parse(report).findtext(".//system-out") == "<a>]]>\\x1b\\x00\\xff\r&"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\x00junk", "does not begin as XML"),
        (ENTITIES.encode("utf-16"), "declarations"),
        (PASSING.replace("1.5", "soon").encode(), "float"),
        (PASSING.replace("1.5", "nan").encode(), "not a number"),
        (b"<testsuite>" * 5000 + b"</testsuite>" * 5000, "nested"),
        (PASSING.encode() + b" " * (1 << 20), "larger"),
    ],
    ids=range(7),
)
def test_unusable_report_names_its_fault(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(junit_files, "LARGEST", 1 << 20)
    (path := tmp_path / "r.xml").write_bytes(data)
    with pytest.raises(junit_files.BrokenReport, match=cause):
        junit_files.read_suites(path)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (["0,250"], [0.25]),
        (["1,250", "12,5", "3"], [1.25, 12.5, 3]),
        (["1,250", "0.5"], [1250, 0.5]),
        (["0,250", "1.5", "1e-3"], [0.25, 1.5, 0.001]),
        (["1,234.5", "1,234,567"], [1234.5, 1234567]),
        (["1.234,5", "2,500"], [1234.5, 2.5]),
        (["1\u202f234,5", "1 234,5", "1'234.5"], [1234.5] * 3),
        (["\u0660\u066b\u0662\u0665", " 0,5 s", ",5"], [0.25, 0.5, 0.5]),
    ],
)
def test_times_are_read_as_their_locale_wrote_them(tmp_path, written, seconds):
    cases = "".join(f'<testcase name="t" time="{each}"/>' for each in written)
    inner = f'<testsuite time="0,750">{cases}</testsuite>'
    (path := tmp_path / "r.xml").write_text(f"<testsuite>{inner}</testsuite>", "utf-8")
    [suite] = junit_files.read_suites(path)
    merged = ElementTree.fromstring(suite.tostring())
    assert [float(case.get("time")) for case in merged.iter("testcase")] == seconds
    assert (suite.time, merged[0].get("time")) == (pytest.approx(sum(seconds)), "0.750")


def test_report_from_python(fleet, tmp_path):
    for bad in (tmp_path, "", "/dev/null/x", None):
        with pytest.raises(InvalidInput):
            JUnitReport(bad)
    with JUnitReport(path := tmp_path / "r.xml", total=2) as report:
        report.add(fleet.run("echo hi", text=True))
    assert outcomes(path) == {"echo hi": "passed", "the whole batch": "error"}


def test_live_lines_come_early_and_an_interrupted_batch_has_its_report(cli, tmp_path):
    # Bash's own printf would write each line by itself, and the signal could come between them.
    text = "test {} = 1 && exit; env printf 'one\\ntw'; sleep 300"
    report = tmp_path / "r.xml"
    process = cli.start("map", "--live", "--junit", report, "--shards", "2", "-c", text)
    assert process.stdout.readline() == b"[2] one\n"
    process.send_signal(signal.SIGTERM)
    assert (process.stdout.read(), process.wait()) == (b"[2] tw\n", 143)
    assert outcomes(report)["the whole batch"] == "error"


def test_live_loses_nothing_past_the_output_limit(cli):
    text = "seq 100000; printf end >&2"
    done = cli("map", "--live", "--max-output", "64k", "--shards", "3", "-c", text)
    assert done.returncode == 0, done.stderr
    for n in (1, 2, 3):
        assert re.findall(rf"(?m)^\[{n}\] (.*)", done.stdout.decode()) == [
            str(each) for each in range(1, 100001)
        ]
    assert sorted(done.stderr.splitlines()) == [b"[1] end", b"[2] end", b"[3] end"]


def test_endless_line_is_cut_between_characters():
    written = []
    lines = LiveLines(lambda _, data: written.append(data.decode()))
    data = ("€" * 100_000).encode()
    for start in range(0, len(data), 50_000):
        lines.add(1, 1, data[start : start + 50_000])
    lines.finish_all()
    assert len(written) > 1
    assert "".join(each[4:-1] for each in written) == data.decode()


def test_events_come_before_their_result(shared):
    async def main():
        seen = []
        async with (
            AsyncClient(shared.url) as fleet,
            fleet.batch("echo {}", shards=40, on_event=lambda *a: seen.append(a)) as batch,
        ):
            async for result in batch.results():
                own = [event for shard, event in seen if shard == result.shard]
                assert isinstance(own[-1], Finished)
                assert b"".join(e.data for e in own if isinstance(e, Output)) == result.stdout
        return len({shard for shard, _ in seen})

    assert asyncio.run(main()) == 40


def test_summary_groups_failures_and_its_command_retries_them(cli, fleet, tmp_path):
    text = (
        f"test -e {tmp_path}/fixed && exit; case {{}} in "
        'odd) echo no disk >&2; exit 1;; fine) ;; *) echo "no {} in $$" >&2; exit 1;; esac'
    )
    tags = {"batch": f"it's {tmp_path.name}"}
    options = "-k", "--tag", f"batch={tags['batch']}", "-c", text
    done = cli("map", *options, input=b"odd\nx\ny\nfine\nz\n", stdin=None)
    said = re.findall(r"(?m)^farhand: (.*)", done.stderr.decode())
    assert said[0] == "4 jobs did not succeed:"
    assert re.fullmatch(r"  3 like job \w+: exit code 1: no x in \d+", said[1])
    assert said[2] == "    x, y, z"
    assert re.fullmatch(r"  odd: job \w+ failed: exit code 1: no disk", said[3])
    assert re.fullmatch(r"slowest: (\w+ \(.+?\)(, )?){3}", said[4])
    (tmp_path / "fixed").touch()
    cli.shell(said[-1].removeprefix("to try again: "))
    until(lambda: len(fleet.jobs(tags=tags, states=["succeeded"])) == 5)


@pytest.mark.parametrize(("more", "case"), [("cp ok r.xml", "good"), ("true", "1")])
def test_collected_link_to_itself_does_no_harm(cli, tmp_path, more, case):
    (tree := tmp_path / "tree").mkdir()
    (tree / "ok").write_text(PASSING)
    options = "--shards", "1", "--sync", tree, "--collect", "*.xml", "--junit", "report.xml"
    done = cli("map", *options, "-c", f"ln -s loop.xml loop.xml; {more}", cwd=tmp_path)
    assert (done.returncode, outcomes(tmp_path / "report.xml")) == (0, {case: "passed"})
    assert str((tmp_path / "1/loop.xml").readlink()) == "loop.xml"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_a_clean_up_gives_its_own_status(cluster, tmp_path, number):
    cluster.worker()
    (tree := tmp_path / "tree").mkdir()
    cluster.fleet.run("touch r.xml", collect="*.xml", sync=tree, tags={"a": "b"})
    cli = Cli(cluster, child("interrupted_farhand"), FARHAND_URL=cluster.url, SIGNAL=f"{number:d}")
    done = cli("attach", "--tag", "a=b", "--junit", tmp_path / "report.xml")
    assert (done.returncode, b"Traceback" in done.stderr) == (128 + number, False)


@pytest.mark.slow
def test_detached_batch_is_rejoined(cli, fleet, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "ok").write_text(PASSING)
    text = (
        "echo a{shard}; printf b; test {shard} = 1 && exec cp ok r.xml; "
        f"{gate(tmp_path / 'go')}; echo c; echo broke {{shard}} >&2; exit 3"
    )
    with fleet.batch(text, shards=3, sync=tree, collect="*.xml") as batch:
        batch.detach()
    tag = "--tag", f"batch={batch.tags['batch']}"

    left = cli.start("attach", *tag, "--junit", tmp_path / "early.xml")
    assert left.stdout.readline() == b"a1\n"
    left.send_signal(signal.SIGINT)
    assert (left.wait(), b"the batch goes on" in left.stderr.read()) == (130, True)
    assert outcomes(tmp_path / "early.xml") == {"good": "passed", "the whole batch": "error"}

    logs = cli.start("logs", "-f", *tag)
    early = {logs.stdout.readline() for _ in range(4)}
    assert early == {b"[1] a1\n", b"[1] b\n", b"[2] a2\n", b"[3] a3\n"}
    (tmp_path / "go").touch()
    assert (sorted(logs.stdout), logs.wait()) == ([b"[2] bc\n", b"[3] bc\n"], 0)

    waited = cli("wait", *tag)
    assert (waited.returncode, waited.stdout) == (3, b"")
    assert re.search(rb"2 like job \w+: exit code 3: broke \d", waited.stderr)

    fleet.job(next(job.id for job in fleet.jobs(tags=batch.tags) if job.shard == 2)).remove()
    done = cli("attach", *tag, "--json", "--out", tmp_path / "out")
    assert (done.returncode, b"1 of 3 jobs succeeded, 1 not stored" in done.stderr) == (125, True)
    assert [each["files"] for each in json.loads(done.stdout)] == [[f"{tmp_path}/out/1/r.xml"], []]
    assert cli("logs", "--tail", "1", *tag).stdout.startswith(b"[1] b\n")
