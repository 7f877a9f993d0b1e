"""A placeholder is filled in or refused, and each job collects its own files."""

import json
import shlex

import pytest

from farhand import InvalidInput
from farhand.results.text import show_command
from tests.batches.test_items import planned

PAIR = [("a", "b")]


def shown(command, items=("d/x.wav",), **options):
    [task] = planned(command, items, **options)
    if isinstance(command, str):
        return show_command(["sh", "-c", task.command])
    return " ".join(word.decode() for word in task.command)


@pytest.mark.parametrize(
    ("text", "token", "filled"),
    [
        ("echo {} > out-{item}.txt", "{item}", "echo d/x.wav > out-d/x.wav.txt"),
        ("echo {1}", "{1}", "echo d/x.wav"),
        ("lame {} {.}.mp3", "{.}", "lame d/x.wav d/x.mp3"),
        ("echo {1/}", "{1/}", "echo x.wav"),
        ("echo {item/.}", "{item/.}", "echo x"),
        ("jq '{item}' {}", "{item}", "jq 'd/x.wav' d/x.wav"),
        ("perl -pe 's{/}{_}' {}", "{/}", "perl -pe 'sx.wav{_}' d/x.wav"),
        ("ansible -a '{{item}}' {}", "{item}", "ansible -a '{d/x.wav}' d/x.wav"),
    ],
)
def test_doubtful_placeholder_is_refused_with_both_meanings(text, token, filled):
    with pytest.raises(InvalidInput) as refusal:
        shown(text)
    for flag in ("--fill", "--literal"):
        assert f"{flag} {shlex.quote(token)}" in str(refusal.value)
    assert shown(text, fill=token) == filled
    as_text = text.replace("{}", "d/x.wav") if "{}" in text else f"{text} d/x.wav"
    assert shown(text, literal=[token]) == as_text


@pytest.mark.parametrize(
    "token",
    "{#} {%} {##} {=s/a/b/=} {-1} {+/} {..} {/..} {2} {0} {ITEM} {Shard} {shard:03d}".split(),  # noqa: SIM905
)
def test_placeholder_that_has_no_value_is_refused(token):
    with pytest.raises(InvalidInput, match="--literal"):
        shown(["echo", f"out-{token}"], fill=token)
    assert shown(["echo", token], literal=token) == f"echo {token} d/x.wav"


@pytest.mark.parametrize(
    "text",
    [
        "echo ${item} ${1} ${#}",
        "awk '{print $1} {print}'",
        "jq '{name} + {a: 1} + { }'",
        "echo {a,b} {1..3} x{,.bak}",
        r"grep -E '^[0-9]{3}\d{2}(ab){4}a{2}.{8}b{1,2}'",
        r"sed 's/a\{1\}//'",
        "curl -w '%{http_code}' -d '{\"a\": {\"b\": 1}}'",
        "git show HEAD@{2} v1^{commit}",
    ],
)
def test_braces_of_other_programs_stay(text):
    assert shown(text) == f"{text} d/x.wav"
    assert shown(shlex.split(text)) == " ".join([*shlex.split(text), "d/x.wav"])


@pytest.mark.parametrize("form", [str, shlex.split])
@pytest.mark.parametrize(
    "text", ["find {item} -exec rm {} +", "xargs -a {item} -I{} rm {}", "parallel -a {item} rm {}"]
)
def test_program_that_fills_braces_itself_keeps_them_on_request(form, text):
    with pytest.raises(InvalidInput, match=r"--literal '\{\}', and write \{item\}"):
        shown(form(text.replace("{item}", "{}")))
    assert shown(form(text), literal="{}") == text.replace("{item}", "d/x.wav")


def test_numbers_with_several_values():
    assert shown(["grep", "[0-9]{3}", "u@{1}", "seed{2}"], PAIR) == "grep [0-9]{3} u@a seedb"
    for word, cause in (("[0-9]{2}", "could be"), ("seed{3}", "values are {1} to {2}")):
        with pytest.raises(InvalidInput) as refusal:
            shown(["grep", word, "{1}"], PAIR)
        assert cause in str(refusal.value)
    assert shown("awk '{print}' {id} {shard}", [{"id": "7"}], literal=["{print}", "{shard}"]) == (
        "awk '{print}' 7 {shard}"
    )


@pytest.mark.parametrize(
    ("keyword", "make"),
    [
        ("env", lambda text: {"OUT": text}),
        ("tags", lambda text: {"of": text}),
        *((keyword, str) for keyword in ("cwd", "name", "workspace")),
    ],
)
def test_empty_braces_in_an_option(keyword, make):
    with pytest.raises(InvalidInput, match=r"write \{item\} or add --fill"):
        planned("true", ["a"], **{keyword: make("r-{}")})
    for text, options in (("r-{item}", {}), ("r-{}", {"fill": "{}"})):
        [task] = planned("true", ["a"], **{keyword: make(text)}, **options)
        assert task.filled == {keyword: make("r-a")}


@pytest.mark.parametrize(
    "options",
    [
        {"tags": {"batch": "run-{item}"}},
        {"env_file": ["{}.env"]},
        {"sync": "{item}"},
        {"sync": ".", "include": "data/{.}"},
        {"image": "python:{1}"},
        {"on": {"gpu": "{shard}"}},
        {"mounts": "/data/{}"},
        {"env": {"V{shard}": "1"}},
        {"after": "build-{item}"},
    ],
)
def test_option_that_all_jobs_share_refuses_a_placeholder(options):
    with pytest.raises(InvalidInput, match="cannot be filled in"):
        planned("true", ["a"], **options)


@pytest.mark.parametrize(
    "arguments",
    [
        ("-c", "echo {} > out-{item}.txt"),
        ("--collect", "{item}.txt", "true"),
        ("--junit", "r-{shard}.xml", "true"),
        ("--collect", "r-{}", "--out", "o/{}", "true"),
        ("--collect", "result.txt", "true"),
        ("--fill", "item", "true"),
    ],
)
def test_refusal_queues_and_writes_nothing(cli, fleet, key, tmp_path, arguments):
    done = cli("map", "--tag", f"k={key}", *arguments, input=b"a\nb", stdin=None, cwd=tmp_path)
    assert (done.returncode, fleet.jobs(tags={"k": key}), [*tmp_path.iterdir()]) == (125, [], [])


def test_empty_object_reaches_the_job(cli):
    options = "--literal", "{}", "-e", "CONFIG={}", "-c", "echo $CONFIG {} {item}"
    assert cli("map", *options, input=b"a;b", stdin=None).stdout == b"{} {} a;b\n"


@pytest.mark.parametrize(
    ("command", "fine", "code"),
    [
        (["sh", "-c", "echo {}"], "é-1.txt", "a; touch x"),
        (["sudo", "/bin/bash", "-o", "pipefail", "-ec", 'cat "{}"'], "it's a", "$(touch x)"),
        (["bash", "-c", "--", "echo {}"], "a", "a; touch x"),
        (["bash", "-c", "-e", "-O", "extglob", "echo {}"], "a", "a; touch x"),
        ('bash --norc -euo errexit -c "echo {}"', "a", "a; touch x"),
        (["bash", "-c", "cat '{}'"], "a $b", "it's"),
        ("docker run i sh -c 'echo {}'", "a", "`touch x`"),
        ("echo $(( {} + 1 ))", "2 * 3", "a[$(touch x)]"),
    ],
)
def test_item_that_an_inner_shell_would_run_is_refused(command, fine, code):
    assert len(planned(command, [fine])) == 1
    with pytest.raises(InvalidInput, match=r"item 2: .* as code"):
        planned(command, [fine, code])


def test_inner_shell_takes_an_item_as_an_argument_or_as_its_whole_text():
    assert shown(["sh", "-c", 'echo "$1"', "sh", "{}"], ["a; b"]) == 'sh -c echo "$1" sh a; b'
    assert shown(["sh", "-c", "{}"], ["a; b"]) == "sh -c a; b"


@pytest.mark.parametrize(
    ("items", "options"),
    [
        (["a"], {"collect": "result.txt"}),
        ("ab", {"collect": ["r-{}", "*.xml"]}),
        ("ab", {"collect": "r", "sync": ".", "workspace": "w"}),
        ("ab", {"collect": "r", "mounts": "/data:rw", "cwd": "/data"}),
        (["x/a", "y/a"], {"collect": "{/}.txt", "path_parts": True}),
        (["1", "2", "10"], {"collect": "r-{}*"}),
        (["1", "2", "31"], {"collect": "*{}.txt"}),
        (["1", "2"], {"collect": "*{}*"}),
        ([("a", "b"), ("b", "c")], {"collect": ["{1}.txt", "{2}.txt"]}),
        ([("a", "1"), ("a", "2")], {"collect": "r", "cwd": "{1}"}),
    ],
)
def test_files_that_jobs_would_share_are_refused(items, options):
    with pytest.raises(InvalidInput, match=r"share a folder.*--sync"):
        planned("true", list(items), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"sync": "."},
        {"sandbox": True},
        {"needs": "build"},
        {"cwd": "{item}"},
        {"workspace": "w-{shard}"},
        {"collect": ["r-{}.*", "{shard}/**", "!*.tmp"]},
    ],
)
def test_files_of_a_jobs_own_are_accepted(options):
    assert len(planned("true", ["1", "10"], **{"collect": "r"} | options)) == 2


def test_attach_names_jobs_by_item_and_unused_columns_are_not_stored(cli, fleet, key):
    rows = [{"id": b"caf\xe9", "password": "s3cret"}, {"id": "b c", "password": "s3cret"}]
    with fleet.batch("test {id} = 0", rows, tags={"batch": key}) as batch:
        batch.detach()
    done = cli("attach", "--tag", f"batch={key}", "--json")
    assert sorted(job["item"] for job in json.loads(done.stdout)) == ["b c", "caf\udce9"]
    assert (b"b c" in done.stderr, b"test" in done.stderr) == (True, False)


def test_fill_of_a_name_without_a_value_is_refused():
    with pytest.raises(InvalidInput, match=r"\{name\} has no value"):
        planned("echo {} > {name}.txt", ["a"], fill="{name}")


def test_dollar_sign_before_the_item_is_text(cli):
    assert cli("map", "-c", """echo ${} "${}" '${}'""", ":::", "a").stdout == b"$a $a $a\n"


def test_older_file_in_a_shared_folder_is_not_collected(cli, tmp_path):
    for name in ("1.txt", "2.txt"):
        (tmp_path / name).write_text("stale")
    options = "--cwd", tmp_path, "--out", tmp_path / "out", "--collect", "{}.txt"
    done = cli("map", "--shards", "2", *options, "-c", "[ {} = 1 ] || echo new > {}.txt")
    assert [path.read_text() for path in tmp_path.glob("out/*/*")] == ["new\n"]
    assert b"left out '1.txt', which was there before the job" in done.stderr
