"""Item lists and the text of `shell -` are decoded by the same function."""

import io

import pytest

from farhand import InvalidInput
from farhand.submission.saved_files import read_items

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be"]


class Trickle(io.RawIOBase):
    """A pipe whose writer gives one byte at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:1])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mark_may_come_in_pieces(encoding):
    pipe = io.BufferedReader(Trickle("\ufeff一\r\né".encode(encoding)))
    assert list(read_items(pipe, "items", null=False)) == ["一".encode(), "é".encode()]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\r\ncafé".encode("cp1252"), "line 2 is not UTF-8.*0xe9.*iconv -f cp1252"),
        ("a".encode("utf-32"), "line 1 holds a NUL byte; save it as UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "after line 1 it is not UTF-16"),
    ],
)
def test_doubtful_encoding_is_refused_with_the_cure(data, cause):
    with pytest.raises(InvalidInput, match=cause):
        list(read_items(io.BytesIO(data), "items", null=False))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_joined_lists_are_streamed_and_left_open(tmp_path, encoding):
    (path := tmp_path / "items").write_bytes("\ufeffé\r\n".encode(encoding) * 100_000)
    with path.open("rb") as file:
        items = read_items(file, "items", null=False)
        assert next(items) == "é".encode()
        assert file.raw.tell() < path.stat().st_size
        assert list(items) == ["é".encode()] * 99_999
        assert file.read() == b""


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        (b"\xef\xbb\xbfprintf %s 'caf\xe9\r\n\xff\xfe'", b"caf\xe9\r\n\xff\xfe"),
        ("printf é".encode("utf-16"), "é".encode()),
    ],
)
def test_shell_text_from_stdin(cli, key, text, printed):
    done = cli("shell", key, "-", stdin=None, input=text)
    assert (done.returncode, done.stdout) == (0, printed)


def test_shell_text_that_is_cut_short_is_refused(cli, key):
    done = cli("shell", key, "-", stdin=None, input="true".encode("utf-16")[:-1])
    assert (done.returncode, b"cannot read the input: 'utf-16" in done.stderr) == (125, True)
