"""Calls the Lua scripts directly, with no client or worker around them."""

import json

from redis.exceptions import ResponseError

from farhand_protocol.model.names import new_id
from farhand_protocol.model.submission import Record
from farhand_protocol.scripts import flatten, library
from farhand_protocol.store.submitting import stored_form

TRUE = '["farhand.run",null,[],{"argv":["true"]}]'


def load(redis):
    """The library of scripts, as a new connection of Farhand's would."""
    try:
        redis.fcall(library().function, 0)
    except ResponseError:
        redis.function_load(library().source, replace=True)


def call_bundled(redis, *calls):
    """Each call is a script's name and its arguments."""
    try:
        return redis.fcall(library().function, 0, *flatten(calls))
    except ResponseError:
        load(redis)
        return redis.fcall(library().function, 0, *flatten(calls))


def call(redis, name, *arguments):
    [reply] = call_bundled(redis, (name, *arguments))
    if isinstance(reply, Exception):
        raise reply
    return reply


def stored(fields):
    """A record with these fields, as a client hands it to `submit`."""
    return stored_form(Record(**fields))


def submit(redis, record=None, *more, job_id=None, data=TRUE, delay=0, hold=""):
    """The record goes as it is, however wrong."""
    if not isinstance(record, str | bytes):
        record = json.dumps({"queue": "default", "command": '["true"]'} | (record or {}))
    return call(redis, "submit", job_id or new_id(), data, "text", record, delay, hold, 0, *more)
