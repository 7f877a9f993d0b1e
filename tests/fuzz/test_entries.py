"""A job's stream as readers get it, and the cursors that they hand back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farhand import Finished, Notice, Output
from farhand_protocol.model.cursor import Cursor, Stored
from tests.fuzz.strategies import as_json, near, outcome, spliced

TOTALS = {"stdout": 3, "stderr": 0}
OUTPUT = {"type": "output", "stream": "stdout", **TOTALS}
LOAD = {"cpu_percent": 1.5, "rss": 1, "processes": 1, "silent_for": 0, "activity": "idle"}
headers = st.sampled_from(
    [
        OUTPUT,
        OUTPUT | {"stream": "stderr"},
        {"type": "started", "worker": "w"},
        {"type": "heartbeat", **LOAD},
        {"type": "paused", "signal": "SIGSTOP", "requested": True},
        {"type": "resumed"},
        {"type": "notice", "message": "m"},
        {"type": "finished", "state": "failed", "final": True, "exit_code": 1, **TOTALS},
    ]
).flatmap(near)
times = st.integers(0, 2 * 10**12) | st.integers()
payloads = st.binary(max_size=6) | st.sampled_from([b"\xe2\x82", b"\xac", b"\xf0"])


@given(st.lists(st.tuples(times, headers, payloads), max_size=5))
def test_any_entries_can_be_read_and_resumed_from(entries):
    cursor = Cursor()
    for number, entry in enumerate(entries):
        stored, resumed = Stored(1, number, *entry), Cursor.parse(str(cursor))
        events = list(cursor.advance(stored))
        assert events == list(resumed.advance(stored))
        assert cursor.next_id == f"1-{number + 1}"
        for event in events:
            json.dumps(event.to_dict(), allow_nan=False, ensure_ascii=False).encode()
            assert str(Cursor.parse(event.cursor)) == event.cursor


words = st.sampled_from([b"time", b"event", b"data", b"1", b"-1", b"9" * 5000, as_json(OUTPUT)])


@given(st.lists(st.tuples(words, words | st.binary(max_size=3)), min_size=1, max_size=4))
def test_any_fields_can_be_read(pairs):
    cursor, stored = Cursor(), Stored.from_reply(b"1-2", [word for pair in pairs for word in pair])
    assert type(list(cursor.advance(stored))[-1]) in (Notice, Output)
    assert cursor.next_id == "1-3"


@given(headers)
def test_a_tail_can_start_at_any_entry(header):
    assert Cursor.parse(str(Cursor.before(Stored(2, 7, 0, header, b"a")))).next_id == "2-7"


@given(spliced("1-2-3-4", "1-", "0", "-", "9" * 15, "x", "e2", "ff", "-e282xf0", "\u0663"))
def test_cursor_text(text):
    if cursor := outcome(Cursor.parse, text):
        assert str(Cursor.parse(str(cursor))) == str(cursor)
        assert isinstance(list(cursor.advance(Stored(1, 9, 0, as_json(OUTPUT), b"a")))[-1], Output)


@pytest.mark.parametrize(
    "header",
    [
        b"",
        b"{",
        b'{"type": "notice", "message": "\xff"}',
        b'{"type": "notice", "message": "\\udc80"}',
        b'{"type": "resumed", "more": ' + b"[" * 100_000,
        as_json(OUTPUT | {"stdout": 10**30}),
        as_json(OUTPUT | {"stdout": -1}),
        as_json({"type": "finished"}),
    ],
    ids=lambda header: repr(header[:60]),
)
def test_unreadable_entry_becomes_a_notice(header):
    [event] = Cursor().advance(Stored(1, 4, 0, header, b""))
    assert (type(event), event.message) == (Notice, "entry 1-4 of the job's events cannot be read")


def test_entry_of_an_unknown_type_is_skipped():
    assert list(Cursor().advance(Stored(1, 0, 0, b'{"type": "later"}', b""))) == []


def test_entry_with_an_impossible_time_keeps_its_output():
    *_, event = Cursor().advance(Stored(1, 0, 10**30, as_json(OUTPUT), b"a"))
    assert (event.data, event.time.year) == (b"a", 1970)


def test_reader_goes_on_past_an_unreadable_entry(shared):
    job = shared.fleet.submit(["echo", "hi"])
    job.wait()
    key = f"farhand:events:{job.id}"
    (first, started), *rest = shared.redis.xrange(key)
    shared.redis.delete(key)
    for entry_id, fields in [(first, dict.fromkeys(started, "0")), *rest]:
        shared.redis.xadd(key, fields, entry_id)
    events = list(job.events())
    assert (type(events[0]), type(events[-1])) == (Notice, Finished)
    assert [event.data for event in events if isinstance(event, Output)] == [b"hi\n"]
