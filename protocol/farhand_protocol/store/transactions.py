"""Changes that Python decides and Redis commits at once, unless what Python read has changed."""

import asyncio
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import KEY
from farhand_protocol.scripts import Step as Step
from farhand_protocol.scripts import flatten

WAKE_SCHEDULER: Step = ("wake",)


def transact(pipeline: Pipeline, *steps: Step, retry_for: float = RETRY_FOR) -> asyncio.Future[Any]:
    """Gives the replies of all but the `expect` steps, or None if one of those has failed.

    It is sent again after a lost reply, so a step that must not run twice needs an `expect`
    that its first run makes false.
    """
    return pipeline.run("transact", *flatten(steps), retry_for=retry_for)


def expect(value: Argument, *command: Argument) -> Step:
    """Put these first. A missing value counts as an empty one."""
    return ("expect", value, *command)


class Fence(NamedTuple):
    """Only an attempt's owner may write to its job. Scripts take these as their first arguments."""

    job: str
    worker_id: str
    attempt: int

    @property
    def guards(self) -> tuple[Step, Step]:
        key = KEY["job"] + self.job
        return expect(self.worker_id, "HGET", key, "owner"), expect(
            self.attempt, "HGET", key, "attempt"
        )


def write(key: str, fields: Mapping[str, Argument]) -> Step:
    return ("HSET", key, *chain.from_iterable(fields.items()))


def milliseconds(time: list[bytes]) -> int:
    """From the reply to TIME."""
    return int(time[0]) * 1000 + int(time[1]) // 1000
