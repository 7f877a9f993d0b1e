"""Jobs as a faulty foreign producer would store them: see docs/reference/wire-format.md."""

import json
import zlib
from typing import NamedTuple

from farhand_protocol.scripts import flatten, library

_BAD_DATA = (
    b"",
    b"\xff\x00 no JSON",
    b'["os.system", null, ["true"], {}]',
    b'["farhand.run", null, [], {"argv": []}]',
    b'["farhand.run", null, [], {"argv": ["a\\u0000b"]}]',
    b'["farhand.run", null, [], {"shell": "true", "timeout": "soon"}]',
    b'["farhand.run", null, [], {"shell": "true", "unheard_of": 1}]',
    zlib.compress(b'["farhand.run", null, [], {"shell": "true"}]')[:-9],
    b"[" * 100_000,
)
_BAD_FIELDS = (
    ("retries", ""),
    ("tags", "{"),
    ("queue_timeout", "soon"),
    ("retries", "many"),
    ("after", "{"),
    ("tags", '{"a": {}}'),
)


class Flaw(NamedTuple):
    way: str  # "data" through RQ's keys; a field "submitted" to the script, or "stored" afterwards.
    field: str
    value: str | bytes

    @property
    def may_run(self):
        """No script has to read these fields to run a plain job, so it may never be found out."""
        return self.field in ("queue_timeout", "after", "tags")


FLAWS = {
    "data": [Flaw("data", "data", data) for data in _BAD_DATA],
    **{way: [Flaw(way, *each) for each in _BAD_FIELDS] for way in ("submitted", "stored")},
}


def store(redis, job_id, flaw):
    """Return the reply of `submit`, or None if that was not called."""
    # One transaction, so that no worker takes the job before it is spoiled.
    with redis.pipeline() as steps:
        if flaw.way == "data":
            fields = {"origin": "farhand.default", "status": "queued", "data": flaw.value}
            steps.hset(f"rq:job:{job_id}", mapping=fields)
            steps.sadd("rq:queues", "rq:queue:farhand.default")
            steps.rpush("rq:queue:farhand.default", job_id)
            steps.execute()
            return None
        record = {"queue": "default", "command": '["true"]'}
        if flaw.way == "submitted":
            record[flaw.field] = flaw.value
        data = json.dumps(["farhand.run", None, [], {"argv": ["true"]}])
        submit = "submit", job_id, data, "true", json.dumps(record), 0, "", 0
        steps.fcall(library().function, 0, *flatten([submit]))
        if flaw.way == "stored":
            steps.hset(f"farhand:job:{job_id}", flaw.field, flaw.value)
        [reply] = steps.execute()[0]
        return (
            ["error", str(reply)] if isinstance(reply, Exception) else [*map(bytes.decode, reply)]
        )
