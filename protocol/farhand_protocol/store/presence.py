"""A worker's lease and its record. In an outage these calls fail at once, before they go stale."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Literal, NamedTuple

import msgspec
from rq.utils import utcformat

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import FORMAT_VERSION, KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import CommandRefused
from farhand_protocol.model.requests import Kill
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.fit import all_labels
from farhand_protocol.store.facts import LANE
from farhand_protocol.store.transactions import (
    WAKE_SCHEDULER,
    Fence,
    Step,
    expect,
    milliseconds,
    transact,
    write,
)
from farhand_protocol.store.workers import message

# In seconds. This often, an idle worker also looks for whatever a lost message should have told it.
REFRESH_EVERY = 30.0
_PAGE = 200


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    host: str
    pid: int
    version: str
    slots: int
    sessions: int
    queues: Sequence[str]
    labels: dict[str, str]
    lease: int  # In milliseconds.
    offers: str  # See `format_amounts`.
    kept: str  # Of those, what is still booked for jobs that have ended.
    background: int  # How many jobs have left processes that still run.
    workdir: str  # As JSON.
    abilities: str = ""  # With spaces between them: see model/sandbox.py.
    requires_sandbox: int = 0
    sandbox_lacks: str = ""  # As JSON, as is the next. See `WorkerStatus`.
    enforces: str = ""
    draining: int = 0
    disk: str | None = None  # The id of the folder that holds its workspaces.
    data: str | None = None  # That folder's path, as JSON.
    keep: int | None = None  # In milliseconds. This and the next are None unless they were given.
    most: int | None = None


class Totals(msgspec.Struct):
    """What a worker's attempts add up to, for RQ's tools."""

    successes: int = 0
    failures: int = 0
    seconds: float = 0

    def add(self, outcome: Outcome, seconds: float) -> None:
        if outcome.reason != "handed_back":
            self.successes += outcome.state == "succeeded"
            self.failures += outcome.state != "succeeded"
            self.seconds += seconds


class AttemptId(NamedTuple):
    job: str
    number: int


Verdict = Literal["keep", "drop"] | Kill


class Presence:
    def __init__(self, pipeline: Pipeline, worker_id: str, on_refresh: Callable[[], None]) -> None:
        self._pipeline, self._id, self._on_refresh = pipeline, worker_id, on_refresh
        self._run = partial(pipeline.run, retry_for=0)
        self._transact = partial(transact, pipeline, retry_for=0)
        self._registered: Description | None = None
        self._refresh_at = 0.0
        self._shown_to_rq: dict[str, Argument] = {}
        self._executions: set[AttemptId] = set()
        self.totals, self.state = Totals(), "idle"
        self.vacancy = asyncio.Event()  # There is no scheduler.

    def refresh_soon(self) -> None:
        self._refresh_at = 0

    async def renew(
        self,
        description: Description,
        load: tuple[float, float],
        last_claim: int,
        attempts: Sequence[AttemptId],
    ) -> list[Verdict]:
        """Extend the lease, and say of each attempt whether it is still this worker's."""
        is_refresh = time.monotonic() >= self._refresh_at
        if is_refresh or description != self._registered:
            await self._register(description)
        heartbeat = self._run("heartbeat", self._id, description.lease, *load)
        checks = [
            self._run("verify", self._id, *(it for each in page for it in each))
            for page in pages(attempts, _PAGE)
        ]
        if attempts or is_refresh:
            checks.append(self._pipeline.call("HKEYS", KEY["owned"] + self._id, retry_for=0))
        if (answer := await heartbeat) == b"unknown":  # It has been reaped.
            await self._register(description)
        if answer:
            self.vacancy.set()
        *verdicts, owned = await asyncio.gather(*checks) if checks else [[]]
        forsaken = set(map(from_bytes, owned)) - {each.job for each in attempts}
        self._tell_rq(attempts)
        await asyncio.gather(*(self._give_up(each, last_claim) for each in forsaken))
        if is_refresh or answer == b"unknown":
            self._refresh_at = time.monotonic() + REFRESH_EVERY
            self._on_refresh()
        return [
            msgspec.json.decode(each, type=Kill) if each[:1] == b"{" else each.decode()
            for page in verdicts
            for each in page
        ]

    async def _give_up(self, job_id: str, last_claim: int) -> None:
        """Redis can forget a finish in a failover, and then nobody would ever end that job."""
        key, claim = KEY["job"] + job_id, None
        with suppress(CommandRefused):  # Its record has the wrong type.
            claim = await self._pipeline.call("HGET", key, "claim", retry_for=0)
        if not (claim and claim.isdigit() and int(claim) > last_claim):
            cause = "its worker no longer runs it, and Redis has no outcome for it"
            guards = [expect(claim, "HGET", key, "claim")] if claim else []
            await self._transact(*guards, ("lose", self._id, job_id, "record_lost", cause))

    def _tell_rq(self, attempts: Sequence[AttemptId]) -> None:
        """RQ's tools see the worker as of its last heartbeat, so short jobs do not pay for it."""
        worker, totals = RQ["worker"] + self._id, self.totals
        shown: dict[str, Argument] = {"state": self.state, "total_working_time": totals.seconds}
        shown |= {"successful_job_count": totals.successes, "failed_job_count": totals.failures}
        if shown != self._shown_to_rq:
            self._shown_to_rq = shown
            self._transact(expect(1, "EXISTS", worker), write(worker, shown))
        known, self._executions, now = self._executions, set(attempts), int(time.time())
        for job, number in self._executions - known:
            fields: dict[str, Argument] = {"id": number, "job_id": job, "worker_name": self._id}
            self._transact(
                *Fence(job, self._id, number).guards,
                ("HSET", KEY["job"] + job, "execution", 1),
                write(
                    f"{RQ['execution']}{job}:{number}",
                    fields | {"created_at": now, "last_heartbeat": now},
                ),
                ("ZADD", RQ["executions"] + job, "+inf", number),
                ("SADD", f"{worker}:executions", f"{job}:{number}"),
            )

    async def _register(self, own: Description) -> None:
        key, run = KEY["worker"] + self._id, self._transact
        clock, old_labels, is_drained, queued, *plain = await run(
            ("TIME",),
            ("HGET", key, "all_labels"),
            ("EXISTS", KEY["drained"] + self._id),
            ("ZCARD", KEY["state"] + "queued"),
            *(("LLEN", LANE + each) for each in own.queues),
        )
        now = milliseconds(clock)
        labels = all_labels(self._id, own.labels, own.abilities.split(), has_disk=bool(own.disk))
        fields = msgspec.to_builtins(own) | {"renewed_at": now, "spared": 0}
        fields |= {"queues": json.dumps(own.queues), "labels": json.dumps(own.labels)}
        fields |= {"all_labels": f"+{'+'.join(sorted(labels))}+", "abilities": own.abilities}
        steps: list[Step] = [write(key, fields), ("ZADD", KEY["leases"], now + own.lease, self._id)]
        steps += [("changed", "worker", self._id), *self._for_rq(own, now)]
        if own.disk:
            steps.append(("HSET", KEY["disks"], own.disk, self._id))
        if is_drained and not own.draining:
            steps += ("HSET", key, "draining", 1), message(self._id, "drain")
        if from_bytes(old_labels or b"") != fields["all_labels"]:
            steps += ("SET", KEY["format"], FORMAT_VERSION, "NX"), ("changed", "hosting", self._id)
            # Jobs that no other worker could take may have to go before the plain ones.
            steps.append(("contest",) if queued > sum(plain) else WAKE_SCHEDULER)
        await run(*steps)
        self._registered, self._shown_to_rq = own, {}

    def _for_rq(self, own: Description, now: int) -> list[Step]:
        """`rq info` unregisters a worker whose hash has expired, so each refresh does all of it."""
        key, queues = RQ["worker"] + self._id, [QUEUE_PREFIX + each for each in own.queues]
        date = utcformat(datetime.fromtimestamp(now / 1000, UTC))
        fields = {"last_heartbeat": date, "queues": ",".join(queues), "hostname": own.host}
        return [
            *(("SADD", RQ["queue_workers"] + each, key) for each in queues),
            ("SADD", RQ["queues"], *(RQ["queue"] + each for each in queues)),
            ("SADD", RQ["workers"], key),
            ("HSETNX", key, "birth", date),
            write(key, {**fields, "pid": own.pid, "state": self.state}),
            ("PEXPIRE", key, own.lease + int(1000 * REFRESH_EVERY)),
        ]
