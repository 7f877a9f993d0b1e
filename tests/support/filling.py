"""Fills a store with many jobs, in a fraction of the time that a client would take."""

import json
import time
from itertools import islice

from farhand_protocol.keys import KEY
from farhand_protocol.model.names import new_id
from farhand_protocol.scripts import library
from tests.support.scripts import TRUE, load, stored

CLIENTS_PAGE = 45  # About as many as a client puts in one call.
_PLAIN = {"queue": "default", "command": '["true"]'}


def fill(redis, records, setup=None):
    """Submits a job for each record, in which a list or a dict stands for its JSON.

    Turns of a session need its `setup`. A workspace that is named is made, without a worker.
    """
    load(redis)
    records, ids = iter(records), []
    while some := list(islice(records, 20 * CLIENTS_PAGE)):
        _make_workspaces(redis, [_PLAIN | record for record in some if "workspace" in record])
        calls = [_arguments(record, setup) for record in some]
        pipeline = redis.pipeline(transaction=False)
        for start in range(0, len(calls), CLIENTS_PAGE):
            page = [each for call in calls[start : start + CLIENTS_PAGE] for each in call]
            pipeline.fcall(library().adding, 0, *page)
        for replies in pipeline.execute():
            assert {verdict for verdict, _ in replies} == {b"accepted"}, replies
            ids += (job_id.decode() for _, job_id in replies)
    return ids


def _make_workspaces(redis, records):
    with redis.pipeline(transaction=False) as pipeline:
        for record in records:
            name = record["workspace"]
            fields = {"id": f"{name}-0", "state": "ready", "queue": record["queue"]}
            for field, value in (fields | {"used_at": int(time.time() * 1000)}).items():
                pipeline.hsetnx(KEY["workspace"] + name, field, value)
            pipeline.sadd(KEY["workspaces"], name)
        pipeline.execute()


def _arguments(record, setup):
    flat = {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()}
    own = new_id(), TRUE, "true", stored(_PLAIN | flat), 0, "", 0, *((setup, "") if setup else ())
    return "submit", len(own), *own
