"""Combinations, tables and placeholders in options."""

import json
import subprocess

import pytest

from farhand import InvalidInput
from farhand.results.text import show_command
from farhand.submission.placeholders import Braces
from farhand.submission.plan import Plan
from farhand.submission.rows import split_combinations
from farhand.submission.table import read_table

HOSTILE = """a  b'c"d $(echo x) `echo y` ${HOME} * \\ {} {1} {shard} ; #"""


def planned(command, items, **options):
    braces = Braces(**{name: options.pop(name) for name in Braces._fields if name in options})
    plan = Plan(command, items, None, options, braces=braces)
    try:
        return list(plan.tasks())
    finally:
        plan.close()


def table(tmp_path, data, names=("id", "file"), delimiter=None):
    (path := tmp_path / "cases.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    with path.open("rb") as file:
        return list(read_table(file, "cases.csv", delimiter, set(names)))


def test_combinations_fill_the_command_and_the_options(cli, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    done = cli(
        *("map", "-k", "--json", "-e", "N=<{2}>", "--cwd", f"{tmp_path}/{{1}}"),
        *("--name", "case-{1}-{2}", "--tag", "of={item}/{shards}"),
        *("-c", 'echo "${PWD##*/}" "$N" {2}', ":::", "a", "b", ":::", "1", HOSTILE),
    )
    assert [(job["stdout"], job["name"], job["tags"]["of"]) for job in json.loads(done.stdout)] == [
        (f"{a} <{b}> {b}\n", f"case-{a}-{b}", f"{a} {b}/4") for a in "ab" for b in ("1", HOSTILE)
    ]
    assert cli("ps", "-a", "--name", "case-b-1").stdout.endswith(b'"$N" 1\n')


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([":::", *"0123456789"] * 7, "10,000,000 combinations"),
        (["echo", ":::", "a", ":::"], "number 2 has no values"),
        (["echo", ":::", "a", ":::+", "b"], "not supported"),
    ],
)
def test_bad_combinations_are_refused(argv, cause):
    with pytest.raises(InvalidInput, match=cause):
        split_combinations(argv)


@pytest.mark.parametrize(
    "text",
    [
        "printf '%s|' {2} {1/}",
        '''printf %s "{2}|{1/}|"''',
        "printf %s '{2}|{1/}|'",
        "printf %s $'{2}|{1/}|'",
        '''printf %s "$(printf '%s|' {2})" "{1/}|"''',
        "head -c -1 <<END\n{2}|{1/}|\nEND",
    ],
)
@pytest.mark.parametrize("value", [HOSTILE, "", "it's $HOME"])
def test_value_is_literal_as_it_runs_and_as_it_is_shown(text, value):
    [task] = planned(text, [("dir/x y", value)])
    shown = show_command(["sh", "-c", task.command])
    assert "FARHAND_ITEM" not in shown or ("<<" in text and "`" in value)
    for each in (task.command, shown):
        assert subprocess.check_output(["bash", "-c", each], text=True) == f"{value}|x y|"


def test_path_parts():
    words = ["echo", "{.}", "{/}", "{//}", "{/.}"]
    tasks = planned(words, ["a.d/b.tar.gz", "c"], path_parts=True)
    assert [b" ".join(task.command[1:]) for task in tasks] == [
        b"a.d/b.tar b.tar.gz a.d b.tar",
        b"c c . c",
    ]


@pytest.mark.parametrize(
    ("command", "items", "options", "cause"),
    [
        ("echo {id} {expcted}", [{"id": "1", "expected": "2"}], {}, "did you mean {expected}"),
        ("echo {id} {file}", [{"id": "1"}], {}, "{file} is not a column: the header has 'id'"),
        ("echo", [("a", "b"), ("c",)], {}, "item 2 does not have the same"),
        ("echo", ["a", "b c"], {"workspace": "w-{item}"}, "item 2: -w"),
        ("echo", ["a", "../b"], {"cwd": "{item}", "sync": "."}, "item 2: with --sync"),
    ],
)
def test_bad_item_is_refused_before_any_is_queued(command, items, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        planned(command, items, **options)


@pytest.mark.parametrize(
    "data",
    [
        'id,file\n1,"a, b"\n2,c\n',
        '\ufeffid,file\r\n1,"a, b"\r\n2,c\r\n',
        "ID;File\n1;a, b\n;\n\n2;c",
        "id\tfile\n1\ta, b\n2\tc\n".encode("utf-16"),
        'Cases, all of them\n\nid;file;\n1;"a, b";\n2;c;\n',
        'Cases,\n,\nid, file\n1, "a, b"\n2, c\n',
    ],
)
def test_saved_tables_read_alike(tmp_path, data):
    tasks = planned(["echo", "{id}", "{file}"], table(tmp_path, data))
    assert [task.command[1:] for task in tasks] == [[b"1", b"a, b"], [b"2", b"c"]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a,b;c\n1,2;3\n", "--delimiter"),
        ("Title\na,b\n1,2\n", "line 1 looks like a title"),
        ("id,file\n1,a\n2\n", "line 3: the header has 2 cells"),
        ('id,file\n1,"a\n2,b\n', "line 2: a quote is never closed"),
        ("id,id\n1,2\n", "two columns named 'id'"),
        (b"id,file\n1,\xe9\n", "line 2 is not UTF-8"),
    ],
)
def test_doubtful_table_is_refused_with_the_cause(tmp_path, data, cause):
    with pytest.raises(InvalidInput, match=cause):
        table(tmp_path, data)


def test_dry_run_prints_the_commands_and_queues_nothing(cli, fleet, tmp_path):
    (path := tmp_path / "cases.csv").write_text("Id,file\n1,a b\n2,c\n")
    done = cli("map", "--dry-run", "--csv", path, "--tag", "batch=dry", "-c", "cat {file} >{id}")
    assert done.stdout == b"cat 'a b' >1\ncat c >2\n"
    with fleet.batch(["ls"], ["x"], name="n-{item}", tags={"batch": "dry"}, dry_run=True) as batch:
        [job] = batch.commands()
    assert job == {"shard": 1, "item": "x", "command": ["ls", "x"], "name": "n-x"}
    assert not fleet.jobs(tags={"batch": "dry"})


def test_each_filled_workspace_is_made(fleet, tmp_path):
    (tmp_path / "file").write_text("synced")
    options = {"workspace": "filled-{1}", "sync": tmp_path}
    with fleet.batch(["cat", "file"], [("a",), ("b",)], **options) as batch:
        results = [(each.status.workspace, each.stdout) for each in batch.results(keep_order=True)]
    assert results == [("filled-a", b"synced"), ("filled-b", b"synced")]


def test_expand_env_leaves_an_item_literal(fleet):
    items, env = ["a$HOME", "$$b"], {"X": "$FARHAND_ATTEMPT{item}$$"}
    with fleet.batch(["sh", "-c", 'echo "$X"'], items, env=env, expand_env=True) as batch:
        printed = [each.stdout for each in batch.results(keep_order=True, text=True)]
    assert printed == [f"1{item}$\n" for item in items]
    for cwd, filled in (("{item}", b"./~x"), ("~/{item}", b"~/~x")):
        [task] = planned("true", ["~x"], cwd=cwd, expand_env=True)
        assert task.options["cwd"] == filled


def test_forwarded_variable_has_no_placeholders(shared):
    env = {"PROMPT": "say {item} {1}"}
    options = "--dry-run", "--json", "-e", "PROMPT", "-e", "TYPED={1}"
    [job] = json.loads(shared.cli("map", *options, "echo", ":::", "a", env=env).stdout)
    assert job["env"] == {"TYPED": "a"}
