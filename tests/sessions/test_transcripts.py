"""The copy of Claude's conversations that goes into a checkpoint has no secret."""

import json
import os

import pytest

from farhand_worker.streams.masking import Masker
from farhand_worker.workspaces.checkpoints.conversations import copy_newer

SECRET = 'pä"ss\\w/o<rd'


@pytest.fixture
def copy(tmp_path):
    def add_and_copy(text, *secrets, name="talk.jsonl"):
        (tmp_path / "live").mkdir(exist_ok=True)
        with open(path := tmp_path / "live" / name, "a") as file:
            file.write(text)
        os.utime(path, (0, path.stat().st_size))
        copy_newer(tmp_path / "live", tmp_path / "saved", Masker(map(str.encode, secrets)))
        return (tmp_path / "saved" / name).read_text()

    return add_and_copy


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        (json.dumps({"a": f"<{SECRET}>"}), {"a": "<***>"}),
        (json.dumps({SECRET: 1}, ensure_ascii=False), {"***": 1}),
        (json.dumps([json.dumps(SECRET)]), ['"***"']),
        (json.dumps([json.dumps(SECRET).replace("/", "\\/")]), ['"***"']),
        (json.dumps([json.dumps(SECRET).replace("<", "\\u003c")]), ['"***"']),
        ('"' + "".join(f"\\u{ord(each):04X}" for each in SECRET) + '"', "***"),
        ('{"pin": 4711, "tokens": 147110}', {"pin": "***", "tokens": 147110}),
    ],
)
def test_a_line_stays_json(copy, line, masked):
    assert json.loads(copy(line + "\n", SECRET, "4711")) == masked


def test_a_line_that_is_being_written_waits(copy):
    assert copy('"one"\n"sk-12', "sk-1234") == '"one"\n'
    assert copy('34"\n', "sk-1234") == '"one"\n"***"\n'


def test_a_secret_stays_masked_after_it_has_been_replaced(copy):
    copy('["a old-key b", 4711]\n', "old-key", "4711")
    assert copy('"new-key ***"\n', "new-key") == '["a *** b", "***"]\n"*** ***"\n'


def test_other_files_and_broken_lines(copy):
    assert copy(f"a {SECRET}", SECRET, name="result.txt") == "a ***"
    assert copy(f'{{"a {SECRET}\n', SECRET) == '{"a ***\n'


def test_a_key_whose_lines_have_been_numbered():
    masker = Masker([b"{\n0123456789abcdef\nfedcba9876543210\n}"])
    assert masker.hide("1 {\n2 0123456789abcdef\n3 fedcba9876543210") == "1 {\n2 ***\n3 ***"
