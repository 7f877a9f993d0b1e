"""What a client can do in Redis."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from itertools import compress
from typing import Any

from msgspec.json import decode, encode

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import FOREVER, RETRY_FOR, Pipeline
from farhand_protocol.connection.subscriptions import Subscriptions
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.errors import (
    CommandRefused,
    FarhandError,
)
from farhand_protocol.model.names import new_id
from farhand_protocol.model.probes import Probe
from farhand_protocol.model.requests import Request, Secret
from farhand_protocol.model.sequences import pages
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.states import State
from farhand_protocol.model.status import (
    JobStatus,
    LimitStatus,
    WorkerStatus,
    from_milliseconds,
)
from farhand_protocol.model.submission import Hold
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX
from farhand_protocol.scheduling.rules import DEFAULT_MOST, FULL
from farhand_protocol.store.archives import ArchiveStore
from farhand_protocol.store.dependencies import Dependencies
from farhand_protocol.store.discovery import discover
from farhand_protocol.store.eviction import Evictor
from farhand_protocol.store.garbage import GarbageCollector
from farhand_protocol.store.lanes import Lane, read_lanes, read_place
from farhand_protocol.store.listing import list_ids, resolve
from farhand_protocol.store.overview import OverviewStore
from farhand_protocol.store.records import (
    BatchMember,
    Contained,
    Place,
    Usage,
    batch_member,
    contained_faults,
    job_status,
)
from farhand_protocol.store.replies import answer_about, job_is_gone
from farhand_protocol.store.scopes import kill_scope, renew_scope
from farhand_protocol.store.sessions import SessionStore
from farhand_protocol.store.snapshots import SnapshotStore
from farhand_protocol.store.streams import StreamStore
from farhand_protocol.store.submitting import Submitter
from farhand_protocol.store.transactions import milliseconds, transact
from farhand_protocol.store.workers import drain, list_workers, unregister
from farhand_protocol.store.workspaces import WorkspaceStore

_LONGEST_QUEUEING = 30  # In seconds, for a client that dies meanwhile.
# Redis serves nobody else while a script runs, so each takes a bounded number of jobs.
PAGE = 250
UPDATE_PAGE = 100  # So many jobs are changed in one round trip, each by a script of its own.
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
        self.snapshots = SnapshotStore(self._control)
        self.submit = Submitter(self._control, self.workspaces).submit
        self._dependencies = Dependencies(self._control, RETRY_FOR)
        self.overview = OverviewStore(self._control)
        self.sessions = SessionStore(self._control, self._bulk)
        self.archives = ArchiveStore(self._bulk, RETRY_FOR)
        self.streams = StreamStore(self._bulk, self._input, self.archives)
        self.garbage = GarbageCollector(self._control, RETRY_FOR, self.archives.setting)

    def on_reconnect(self, callback: Callable[[], None]) -> None:
        """The server may then be another one, which lacks the latest writes."""
        for pipeline in (self._control, self._bulk, self._input):
            pipeline.on_reconnect = callback

    async def close(self) -> None:
        await self.subscriptions.close()
        await self._input.close()
        await self._bulk.close()
        await self._control.close(linger=1)

    async def resolve(self, reference: str) -> str:
        return await resolve(self._control, reference)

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
        async def read() -> list[Any]:
            records: list[Any] = await self._control.run("status", *ids, retry_for=retry_for)
            while rest := ids[len(records) :]:
                records += await self._control.run("status", *rest, retry_for=retry_for)
            return records

        records = await read()
        found = ((each, record[0]) for each, record in zip(ids, records, strict=True) if record)
        is_behind = await Dependencies(self._control, retry_for).catch_up(found)
        return await read() if is_behind else records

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
        return await renew_scope(self._control, scope, lease, FOREVER)

    async def close_scope(self, scope: str) -> list[str]:
        """Kill its jobs, and return those that have yet to end."""
        return await kill_scope(self._control, scope, "scope_closed", RETRY_FOR)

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
        """The id of a job with these tags that has not ended, or '' while a `map` queues more."""
        found, is_queueing = await transact(
            self._control,
            ("unfinished", *(KEY["tag"] + each for each in tags)),
            ("EXISTS", *(KEY["queueing"] + each for each in tags)),
            retry_for=retry_for,
        )
        return from_bytes(found) if found else "" if is_queueing else None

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
        if isinstance(obstacle := await self._control.run("remove", job_id), list):
            for parent in obstacle:
                await self._dependencies.review(from_bytes(parent))
            obstacle = await self._control.run("remove", job_id, 1)
        return obstacle.decode() if obstacle else None

    def remove_soon(self, job_id: str) -> None:
        """Without waiting, for a job that has ended and has no dependants."""
        with suppress(FarhandError):  # The client has been closed.
            self._control.run("remove", job_id)

    async def list_ids(
        self, states: Collection[State], tags: Mapping[str, str], *, gone: bool = False
    ) -> AsyncGenerator[list[str]]:
        """In pages, newest first. `gone` adds the tagged jobs of which only the outcome is left."""
        await asyncio.gather(
            self._control.run("status"),  # It reaps an expired lease and obeys timers.
            discover(self._control),
            self._dependencies.review_marked(unless_led=True),
        )
        async for page in list_ids(self._control, states, tags, gone=gone):
            yield page

    async def kill_tagged(self, job_ids: Sequence[str], grace: float | None) -> list[str]:
        """Return those that have yet to end."""
        terms, dying = ("killed", "" if grace is None else grace, ""), list[str]()
        for page in pages(job_ids, UPDATE_PAGE):
            dying += compress(page, await self._run_for_each("kill", page, *terms))
        return dying

    def _run_for_each(
        self, script: str, ids: Sequence[str], *terms: Argument
    ) -> Awaitable[list[Any]]:
        return asyncio.gather(*(self._control.run(script, each, *terms) for each in ids))

    async def workers(self) -> list[WorkerStatus]:
        return await list_workers(self._control)

    async def drain(self, worker_id: str) -> None:
        await drain(self._control, worker_id)

    async def lanes(self) -> list[Lane]:
        return await read_lanes(self._control)

    async def place(self, job_id: str) -> Place | None:
        """None unless the job is queued."""
        return await read_place(self._control, job_id)

    async def route(self, job_id: str) -> str:
        """With Farhand's own labels, which a status leaves out."""
        return from_bytes(await self._control.call("HGET", KEY["job"] + job_id, "route") or b"")

    async def now(self) -> datetime:
        """By the clock that dates the jobs."""
        return from_milliseconds(milliseconds(await self._control.call("TIME")))

    async def update(
        self, ids: Sequence[str], priority: int | None, hold: bool | None, limit: int | None
    ) -> list[str | None]:
        """Take up to `UPDATE_PAGE` ids. Return the answers that lua/client/update.lua lists."""
        changes = ["" if each is None else int(each) for each in (priority, hold, limit)]
        answers = await self._run_for_each("update", ids, *changes)
        return [answer.decode() if answer else None for answer in answers]

    async def limits(self) -> list[LimitStatus]:
        _, flat = await transact(self._control, ("reap",), ("HGETALL", KEY["limits"]))
        sizes = dict(sorted(zip(map(from_bytes, flat[::2]), flat[1::2], strict=True)))
        held = await asyncio.gather(
            *(self._control.call("SCARD", KEY["holders"] + it) for it in sizes)
        )
        return [
            LimitStatus(name=name, limit=int(size) if size.isdigit() else 0, running=running)
            for (name, size), running in zip(sizes.items(), held, strict=True)
        ]

    async def set_limit(self, name: str, most: int | None) -> list[LimitStatus]:
        """None removes it. Return all limits as they then are."""
        change = (
            ("HDEL", KEY["limits"], name) if most is None else ("HSET", KEY["limits"], name, most)
        )
        await transact(self._control, change, ("changed", "limit", name))
        return await self.limits()

    async def usage(self) -> Usage:
        size, most = await transact(
            self._control, ("GET", KEY["usage"]), ("HGET", KEY["upkeep"], "most")
        )
        size, most = int(size or 0), int(most or DEFAULT_MOST)
        live = await Evictor(self._control, RETRY_FOR).live_bytes() if size > FULL * most else 0
        return Usage(size, most, size - live > FULL * most)

    async def has_scheduler(self) -> bool:
        """It waits for as long as an election takes."""
        for _ in range(20):
            if await self._control.call("EXISTS", KEY["scheduler"]):
                return True
            await asyncio.sleep(0.1)
        return False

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
        await unregister(self._control, worker_id)

    async def activity(self) -> tuple[int, bool]:
        """How many jobs were ever submitted, and whether one is running or due to."""
        busy = [KEY["state"] + state for state in (State.WAITING, State.RUNNING, State.PAUSED)]
        submitted = await self._control.call("GET", KEY["sequence"])
        return int(submitted or 0), bool(await self._control.call("EXISTS", *busy))
