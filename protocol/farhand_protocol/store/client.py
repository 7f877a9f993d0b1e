"""What a client can do in Redis."""

import asyncio
import json
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any

from msgspec.json import decode, encode

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import FOREVER, RETRY_FOR, Pipeline
from farhand_protocol.connection.subscriptions import Subscriptions
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.errors import (
    CommandRefused,
    FarhandError,
    InvalidInput,
    JobNotFound,
    RedisFull,
    RedisUnavailable,
)
from farhand_protocol.model.names import new_id
from farhand_protocol.model.probes import Probe
from farhand_protocol.model.requests import Request, Secret
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.model.states import State
from farhand_protocol.model.status import (
    JobStatus,
    LimitStatus,
    WorkerStatus,
    from_milliseconds,
)
from farhand_protocol.model.submission import Hold, Submission
from farhand_protocol.store.archives import ArchiveStore
from farhand_protocol.store.discovery import discover
from farhand_protocol.store.lanes import Lane, read_lanes
from farhand_protocol.store.overview import OverviewStore
from farhand_protocol.store.records import (
    BatchMember,
    Contained,
    Place,
    Usage,
    batch_member,
    contained_faults,
    job_status,
    worker_status,
)
from farhand_protocol.store.replies import BATCH_PREFIX, accepted_id, answer_about, job_is_gone
from farhand_protocol.store.sessions import SessionStore
from farhand_protocol.store.streams import StreamStore
from farhand_protocol.store.workspaces import WorkspaceStore

SHORTEST_PREFIX = 4
_LONGEST_QUEUEING = 30  # In seconds, for a client that dies meanwhile.
# Redis serves nobody else while a script runs, so each takes a bounded number of jobs.
PAGE = 250
UPDATE_PAGE = 100  # For scripts that change each job.
_UNFINISHED = {state.encode() for state in State if not state.final}


class ClientStore:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._control = Pipeline(address, overlaps=True)
        # Output and input each have their own, so that neither delays the other, or a kill.
        self._bulk = Pipeline(address, overlaps=True)
        self._input = Pipeline(address, overlaps=True)
        self.subscriptions = Subscriptions(address)
        self.workspaces = WorkspaceStore(self._control)
        self.overview = OverviewStore(self._control)
        self.sessions = SessionStore(self._control, self._bulk)
        self.streams = StreamStore(self._bulk, self._input)
        self.archives = ArchiveStore(self._bulk, RETRY_FOR)

    def on_reconnect(self, callback: Callable[[], None]) -> None:
        """The server may then be another one, which lacks the latest writes."""
        for pipeline in (self._control, self._bulk, self._input):
            pipeline.on_reconnect = callback

    async def close(self) -> None:
        await self.subscriptions.close()
        await self._input.close()
        await self._bulk.close()
        await self._control.close(linger=1)

    async def submit(
        self, submissions: Sequence[Submission], hold: Hold | None = None
    ) -> list[str]:
        """Return the jobs' ids. An idempotency key may make one that of an earlier job."""
        ids: list[str] = []
        for start in range(0, len(submissions), PAGE):
            page = submissions[start : start + PAGE]
            replies = [self._submit(job, hold) for job in page]
            try:
                for job, reply in zip(page, replies, strict=True):
                    verdict, subject = await reply
                    if verdict == b"no_workspace":
                        raise await self.workspaces.missing(subject.decode())
                    ids.append(accepted_id(job, verdict, subject))
            except (RedisUnavailable, RedisFull) as error:
                raise self._explain_submit(error, submissions, len(ids)) from None
            finally:
                for reply in replies:
                    reply.cancel()
        return ids

    def _submit(self, job: Submission, hold: Hold | None) -> asyncio.Future[Any]:
        record, held = encode(job.record), encode(hold) if hold else ""
        session = (encode(job.session), job.session_data) if job.session else ()
        return self._control.run(
            "submit", job.id, job.data, job.description, record, job.delay, held, *session
        )

    def _explain_submit(
        self, error: FarhandError, submissions: Sequence[Submission], accepted: int
    ) -> FarhandError:
        message = str(error)
        if accepted:
            message += f"; {accepted} of {len(submissions)} jobs were queued before that"
        elif isinstance(error, RedisUnavailable) and self._control.has_sent:
            message += f"; if the job was stored, its id is {submissions[0].id}"
        return type(error)(message)

    async def resolve(self, reference: str) -> str:
        long_enough = len(reference) >= SHORTEST_PREFIX
        match await self._control.run("resolve", to_bytes(reference), +long_enough):
            case [bytes() as job_id]:
                return job_id.decode()
            case [[bytes() as member]]:
                tag = (await self.status(member.decode())).tags.get("batch")
                advice = (
                    "give a job's id, or tag the jobs and use --tag"
                    if tag is None
                    else f"give a job's id, or use --tag {shlex.quote(f'batch={tag}')} with "
                    "ps, wait, get, retry, kill or rm"
                )
                raise InvalidInput(
                    f"the name {reference!r:.80} is ambiguous: the jobs of one map share it; "
                    + advice
                )
            case []:
                hint = "" if long_enough else f" (a prefix needs {SHORTEST_PREFIX} characters)"
                raise JobNotFound(f"no such job: {reference!r:.80}{hint}")
            case several:
                examples = b", ".join(several).decode()
                raise InvalidInput(f"the prefix {reference!r} is ambiguous: it fits {examples}")

    async def statuses(
        self, ids: Sequence[str], retry_for: float = RETRY_FOR
    ) -> list[JobStatus | None]:
        records = await self._records(ids, retry_for)
        return [
            job_status(job_id, *record) if record else None
            for job_id, record in zip(ids, records, strict=True)
        ]

    async def batch_members(self, ids: Sequence[str]) -> list[BatchMember]:
        records = zip(ids, await self._records(ids, RETRY_FOR), strict=True)
        return [batch_member(job_id, record[0]) for job_id, record in records if record]

    async def _records(self, ids: Sequence[str], retry_for: float) -> list[Any]:
        records: list[Any] = await self._control.run("status_page", *ids, retry_for=retry_for)
        while rest := ids[len(records) :]:
            records += await self._control.run("status_page", *rest, retry_for=retry_for)
        return records

    async def unfinished(self, ids: Sequence[str]) -> set[str]:
        """A quick look for a waiter that has subscribed, and so will hear of any later end."""
        states = await asyncio.gather(
            *(
                self._control.call("HGET", KEY["job"] + each, "state", retry_for=FOREVER)
                for each in ids
            )
        )
        return {each for each, state in zip(ids, states, strict=True) if state in _UNFINISHED}

    async def status(self, job_id: str, retry_for: float = RETRY_FOR) -> JobStatus:
        [status] = await self.statuses([job_id], retry_for)
        if status is None:
            raise job_is_gone(job_id)
        return status

    def hold(self, job_id: str, hold: Hold, *, release: bool = False) -> asyncio.Future[None]:
        """Sent whether or not it is awaited."""
        return self._control.run("hold", job_id, encode(hold), +release)

    async def request(
        self, job_id: str, request_id: str, request: Request, retry_for: float = RETRY_FOR
    ) -> str:
        """Return one of the answers that lua/shared/request.lua lists."""
        reply = self._control.run(
            "request", job_id, request_id, encode(request), retry_for=retry_for
        )
        return answer_about(job_id, await reply)

    async def last_probe(self, job_id: str) -> Probe | None:
        stored = await self._control.call("HGET", KEY["job"] + job_id, "probe")
        with suppress(ValueError, RecursionError):
            return decode(stored or b"", type=Probe)
        return None

    def send_secret(self, job_id: str, secret: Secret) -> None:
        # Not by a script, whose arguments an older server writes to its append-only file.
        self._control.call("PUBLISH", KEY["secret"] + job_id, encode(secret))

    async def renew_scope(self, scope: str, lease: int) -> bool:
        """Return whether it has any jobs."""
        return bool(await self._control.run("scope", scope, lease, retry_for=FOREVER))

    async def close_scope(self, scope: str) -> list[str]:
        """Kill its jobs, and return those that have yet to end."""
        while (ids := await self._control.run("scope", scope, 0)) is None:
            pass
        return list(map(from_bytes, ids))

    async def retry(
        self, job_id: str, *, force: bool, tree: tuple[str, bytes] | None = None
    ) -> str:
        """`tree` is an archive and the spec that names it. See lua/client/retry.lua for answers."""
        reply = self._control.run("retry", job_id, new_id(), +force, *tree or ())
        return answer_about(job_id, await reply)

    async def spec_and_sync(self, job_id: str) -> tuple[bytes, bytes | None]:
        """RQ's `data`, and the record's `synced`."""
        data, synced = await asyncio.gather(
            self._control.call("HGET", RQ["job"] + job_id, "data"),
            self._control.call("HGET", KEY["job"] + job_id, "synced"),
        )
        if data is None:
            raise job_is_gone(job_id)
        return data, synced

    async def pending(self, tags: Sequence[str], retry_for: float = RETRY_FOR) -> str | None:
        """Return the reply of lua/client/pending.lua."""
        found = await self._control.run("pending", *tags, retry_for=retry_for)
        return None if found is None else from_bytes(found)

    @asynccontextmanager
    async def queueing(self, batch: str | None) -> AsyncIterator[None]:
        """Meanwhile the batch of this name has not ended, even if all its jobs so far have."""
        if batch is None:
            yield
            return
        key, token = KEY["queueing"] + BATCH_PREFIX + batch, new_id()
        await asyncio.gather(
            self._control.call("SADD", key, token),
            self._control.call("EXPIRE", key, _LONGEST_QUEUEING),
        )
        try:
            yield
        finally:
            with suppress(FarhandError):
                await self._control.call("SREM", key, token, retry_for=0)

    async def remove(self, job_id: str) -> str | None:
        """Return what forbids it: the job's state, or 'reading'."""
        while (obstacle := await self._control.run("remove", job_id)) == b"again":
            pass
        return obstacle.decode() if obstacle else None

    def remove_soon(self, job_id: str) -> None:
        """Without waiting, for a job that has ended and has no dependants."""
        with suppress(FarhandError):  # The client has been closed.
            self._control.run("remove", job_id)

    async def list_ids(
        self, states: Collection[State], tags: Mapping[str, str], *, gone: bool = False
    ) -> AsyncGenerator[list[str]]:
        """In pages, newest first. `gone` adds the tagged jobs of which only the outcome is left."""
        await discover(self._control)
        filters = encode(list(states)), json.dumps([f"{k}={v}" for k, v in tags.items()])
        below: int | str = "+inf"
        while below:
            below, ids = await self._control.run("list", below, PAGE, *filters, +gone)
            if ids:
                yield list(map(from_bytes, ids))

    async def kill_tagged(self, job_ids: Sequence[str], grace: float | None) -> list[str]:
        """Return those that have yet to end."""
        start, dying = 0, []
        while page := job_ids[start : start + UPDATE_PAGE]:
            done, more = await self._control.run(
                "kill_tagged", "" if grace is None else grace, *page
            )
            start += done
            dying += more
        return list(map(from_bytes, dying))

    async def workers(self) -> list[WorkerStatus]:
        workers = map(worker_status, await self._control.run("workers"))
        return sorted(workers, key=lambda worker: worker.id)

    async def drain(self, worker_id: str) -> None:
        await self._control.run("drain", worker_id)

    async def lanes(self) -> list[Lane]:
        return await read_lanes(self._control)

    async def place(self, job_id: str) -> Place | None:
        """None unless the job is queued."""
        if not (found := await self._control.run("place", job_id)):
            return None
        return Place(found[0], bool(found[1]), found[2].decode(errors="replace") or None)

    async def route(self, job_id: str) -> str:
        """With Farhand's own labels, which a status leaves out."""
        return from_bytes(await self._control.call("HGET", KEY["job"] + job_id, "route") or b"")

    async def now(self) -> datetime:
        """By the clock that dates the jobs."""
        seconds, microseconds = await self._control.call("TIME")
        return from_milliseconds(int(seconds) * 1000 + int(microseconds) // 1000)

    async def update(
        self, ids: Sequence[str], priority: int | None, hold: bool | None, limit: int | None
    ) -> list[str | None]:
        """Take up to `UPDATE_PAGE` ids. Return the answers that lua/client/update.lua lists."""
        changes = ["" if each is None else int(each) for each in (priority, hold, limit)]
        answers: list[bytes | None] = []
        while rest := ids[len(answers) :]:
            answers += await self._control.run("update", *changes, *rest)
        return [answer.decode() if answer else None for answer in answers]

    async def limits(self) -> list[LimitStatus]:
        return _limits(await self._control.run("limits"))

    async def set_limit(self, name: str, most: int | None) -> list[LimitStatus]:
        """None removes it. Return all limits as they then are."""
        return _limits(await self._control.run("limits", name, "" if most is None else most))

    async def usage(self) -> Usage:
        size, limit, refuses = await self._control.run("usage")
        return Usage(size, limit, bool(refuses))

    async def contained(self) -> list[Contained]:
        return contained_faults(await self._control.call("HGETALL", KEY["contained"]))

    async def server_facts(self) -> dict[str, str]:
        """The fields of INFO, and `appendfsync`, as far as the server will tell."""
        facts: dict[str, str] = {}
        with suppress(CommandRefused):
            info = (await self._control.call("INFO")).decode(errors="replace")
            facts |= dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
        with suppress(CommandRefused, ValueError):
            _, policy = await self._control.call("CONFIG", "GET", "appendfsync")
            facts["appendfsync"] = policy.decode()
        return facts

    async def bury_worker(self, worker_id: str) -> None:
        """Reap a worker that is known to be dead, without waiting for its lease."""
        await self._control.run("leave", worker_id)

    async def activity(self) -> tuple[int, bool]:
        """How many jobs were ever submitted, and whether one is running or due to."""
        busy = [KEY["state"] + state for state in (State.WAITING, State.RUNNING, State.PAUSED)]
        submitted = await self._control.call("GET", KEY["sequence"])
        return int(submitted or 0), bool(await self._control.call("EXISTS", *busy))


def _limits(rows: list[list[Any]]) -> list[LimitStatus]:
    return [
        LimitStatus(name=name.decode(errors="replace"), limit=limit, running=running)
        for name, limit, running in sorted(rows)
    ]
