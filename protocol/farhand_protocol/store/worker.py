"""What a worker can do in Redis. Unless it says otherwise, a call outlasts any outage."""

import asyncio
import json
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from msgspec.json import encode

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import FOREVER, REPLY_TIMEOUT, RETRY_FOR, Pipeline
from farhand_protocol.connection.subscriptions import Subscriptions
from farhand_protocol.connection.transport import Argument
from farhand_protocol.keys import KEY, QUEUE_PREFIX, RQ
from farhand_protocol.model.answers import Answer
from farhand_protocol.model.entries import Batch, Outcome, OutputEntry
from farhand_protocol.model.names import new_id
from farhand_protocol.model.requests import Kill, Message, Prompt, Topic
from farhand_protocol.model.resources import Amounts, format_amounts, read_amounts
from farhand_protocol.model.sandbox import SandboxSpec, decode_sandbox
from farhand_protocol.model.spec import from_bytes, to_bytes
from farhand_protocol.model.units import KIB
from farhand_protocol.scheduling.facts import SessionFacts, WorkerFacts
from farhand_protocol.scheduling.fit import DISK_FULL, could_run
from farhand_protocol.scheduling.rules import LONGEST_BACKOFF
from farhand_protocol.scripts import library
from farhand_protocol.store.archives import ArchiveStore
from farhand_protocol.store.checkpoints import CheckpointStore
from farhand_protocol.store.dependencies import Dependencies
from farhand_protocol.store.facts import read_facts, scan
from farhand_protocol.store.image_digests import ImageDigests
from farhand_protocol.store.lanes import Lane, read_lanes
from farhand_protocol.store.layers import LayerStore
from farhand_protocol.store.peers import Peers
from farhand_protocol.store.presence import AttemptId as AttemptId
from farhand_protocol.store.presence import Presence
from farhand_protocol.store.records import Contained, contained_faults
from farhand_protocol.store.retention import RetentionStore
from farhand_protocol.store.salvage import load_pairs, reader
from farhand_protocol.store.transactions import Fence, expect, transact
from farhand_protocol.store.workers import unregister

if TYPE_CHECKING:
    from farhand_protocol.archive.chunks import Spool

# A batch up to this size travels with claims and finishes.
SMALL_BATCH = 32 * KIB
_KEPT_ANSWERS = 256
# In seconds. A connection that has silently died is found after about this long. An idle worker
# can wait for longer, since its heartbeat finds most such faults, and then all are opened anew.
_BUSY_WAIT, _IDLE_WAIT = 2.0, 30.0
# A finish with no more output than this goes through even when Redis is full.
_TINY_BATCH = 4 * KIB
_INPUT_PAGE = 8
_WHILE_SUSPENDED = 1000  # A claim then asks for the next after so many milliseconds.

_decode_message = msgspec.json.Decoder(Message).decode
# It goes into an agent's arguments, where it must not pass for a flag.
_AGENT_ID = re.compile(r"[^-\x00-\x1f\ufffd\ud800-\udfff][^\x00-\x1f\ufffd\ud800-\udfff]{0,1023}")


class Seat(msgspec.Struct, frozen=True):
    """Comes with the claim of a turn, and of the job that hosts its process."""

    key: str = ""
    host: str = ""
    had_context: bool = False
    agent_id: str | None = None
    cost: Annotated[float, msgspec.Meta(ge=0, le=1e15)] = 0
    ended: str | None = None  # For a host: the reason for which the last one ended.
    afresh: bool = False  # Ignore the conversation that the command names.
    fresh: bool = False  # Ignore at least the folder's latest conversation.
    spent: Annotated[float, msgspec.Meta(ge=0, le=1e15)] = 0  # By all its turns so far.
    max_cost: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None
    folder: str | None = None  # Names the files of its sandbox, if it has one and no workspace.
    is_new_setup: bool = False  # The session returns to its earlier one if this cannot start.


class WorkspaceClaim(msgspec.Struct, frozen=True):
    """Comes with the claim of a job that runs in a workspace."""

    name: str = ""
    id: Annotated[str, msgspec.Meta(pattern=r"^[\w][\w.-]*\Z")] | None = None
    failure: str | None = None  # Why its creation failed.
    is_new: bool = False  # No job has run there, so its folder may have yet to be made.
    slotless: bool = False
    has_moved: bool = False
    checkpoint: str | None = None  # What to restore it from, unless that has been done.
    fallback: str | None = None  # The last one that is stored, and then its time.
    fallback_at: int = 0
    is_shared: bool = False  # Other forks are likely to have the same checkpoint.
    is_throwaway: bool = False  # It is the copy of one job, which no record names.
    move_after: int = 120_000  # In milliseconds.
    missing: str = ""  # What an earlier restore has left out.
    moved_unsaved: bool = False  # Its last move came before all of its work was saved.
    may_lack_work: bool = False  # Any of its moves did.
    needs_whole: bool = False  # Its jobs must then fail.
    restored_from: int = 0  # The time of the checkpoint that it came here with, in milliseconds.
    idle_expiry: Annotated[float, msgspec.Meta(ge=0)] = 3_600_000  # In milliseconds.
    env: str = "{}"  # JSON, with names and values in hexadecimal.
    sandbox: str = ""  # JSON.
    secrets: str = ""  # With spaces between them.
    covered: str = ""  # The job's own cores and memory, which the workspace's booking includes.

    @property
    def problem(self) -> str | None:
        """Why the job cannot run there."""
        if self.failure is not None and not self.slotless:
            return f"cannot be used: {self.failure}"
        return None if self.id else "has been removed"

    @property
    def asked_sandbox(self) -> SandboxSpec | None:
        """Raises InvalidInput."""
        return decode_sandbox(self.sandbox)

    @property
    def secret_names(self) -> list[str]:
        return self.secrets.split()

    @property
    def variables(self) -> dict[bytes, bytes]:
        return {bytes.fromhex(k): bytes.fromhex(v) for k, v in load_pairs(self.env).items()}


class Claim(NamedTuple):
    attempt: AttemptId
    data: bytes
    held: bool
    has_retries: bool
    seat: Seat | None
    needs: Amounts
    workspace: WorkspaceClaim | None = None


class Unreadable(msgspec.Struct, frozen=True):
    """A message in the inbox that cannot be read, and the request that it may hold."""

    job: str = ""
    id: str = ""


_decode_seat, _decode_unreadable = reader(Seat), reader(Unreadable)
_decode_workspace = reader(WorkspaceClaim)


class WorkerStore:
    def __init__(self, address: Address, worker_id: str, lease: float) -> None:
        library()  # Now: later it may have no descriptor to spare, or have been upgraded.
        self.address = address
        self.worker_id = worker_id
        timeout = min(REPLY_TIMEOUT, lease / 3)
        self._lease = Pipeline(address, timeout)
        self._inbox = Pipeline(address, timeout)
        self._jobs = Pipeline(address)
        self._bulk = Pipeline(address)
        self._input = Pipeline(address)  # Keystrokes must not wait behind other jobs' output.
        self.subscriptions = Subscriptions(address, self._patience)
        self.checkpoints = CheckpointStore(self._bulk)
        self.layers = LayerStore(self._bulk)
        self._pieces = Subscriptions(address, lambda: _IDLE_WAIT)
        self.peers = Peers(self._bulk, self.subscriptions, self._pieces)
        self.retention = RetentionStore(self._bulk)
        self.archives = ArchiveStore(self._bulk, FOREVER)
        self.image_digests = ImageDigests(self._jobs)
        self._answers: deque[tuple[str, str, str]] = deque(maxlen=_KEPT_ANSWERS)
        self._lease.on_reconnect = self._after_reconnect
        self._busy_until = 0.0
        self.is_suspended = False
        self.presence = Presence(self._lease, worker_id, self._look_for_lost_news)
        self.totals = self.presence.totals
        self.claim_wanted = asyncio.Event()
        self._chores: list[asyncio.Event] = []

    async def close(self) -> None:
        await self.subscriptions.close()
        await self._pieces.close()
        for pipeline in (self._inbox, self._input, self._bulk, self._jobs, self._lease):
            await pipeline.close()

    def listen_for_pokes(self) -> None:
        """Each poke sets `claim_wanted`, and so does subscribing, in case one was missed."""
        self.subscriptions.add(KEY["poke"] + self.worker_id, self._on_poke)

    def _on_poke(self, channel: str, message: bytes | None) -> None:
        self.claim_wanted.set()

    def chores(self) -> asyncio.Event:
        """A new event, which is set whenever its disk may have something to delete or to save."""
        self._chores.append(event := asyncio.Event())
        return event

    def note_chores(self) -> None:
        for event in self._chores:
            event.set()

    def note_busy(self) -> None:
        self._busy_until = time.monotonic() + _BUSY_WAIT

    def _patience(self) -> float:
        return _BUSY_WAIT if time.monotonic() < self._busy_until else _IDLE_WAIT

    def _look_for_lost_news(self) -> None:
        self.claim_wanted.set()
        self.note_chores()

    def _after_reconnect(self) -> None:
        """The server may be another one now, which lacks the latest writes."""
        self.presence.refresh_soon()
        self._inbox.reconnect()
        self.subscriptions.reconnect()
        self._pieces.reconnect()
        # It may have a request as delivered, but lack its answer.
        for arguments in self._answers:
            self._jobs.run("acknowledge", *arguments)

    async def leave(self) -> None:
        await unregister(self._lease, self.worker_id, retry_for=0)

    async def claim(
        self, number: int, free_slots: int, free: Amounts, problem: str | None
    ) -> tuple[list[Claim], float | None]:
        """Return the jobs, and the seconds until it should claim again.

        -1 slots means draining. With a `problem` the worker is unhealthy, and gets no jobs.
        """
        room = free_slots, format_amounts(free), (problem or "").encode(errors="replace")
        reply = self._jobs.run("claim", self.worker_id, number, *room, retry_for=FOREVER)
        due_in, *jobs = await reply
        self.is_suspended = due_in == _WHILE_SUSPENDED
        claims = [
            Claim(
                AttemptId(from_bytes(job), attempt),
                data,
                bool(held),
                bool(has_retries),
                _read_seat(seat) if seat else None,
                read_amounts(from_bytes(needs)) if needs else {},
                _decode_workspace(workspace) if workspace else None,
            )
            for job, attempt, data, held, has_retries, seat, workspace, needs in jobs
        ]
        return claims, due_in / 1000 if due_in >= 0 else None

    async def other_disks(self) -> list[str]:
        """Those of the workers that share a queue with this one, have room, and are staying."""
        ids = map(from_bytes, await self._jobs.call("HVALS", KEY["disks"]))
        _, facts = await read_facts(self._jobs, [f"worker {each}" for each in ids], RETRY_FOR)
        workers = [each for each in facts.values() if isinstance(each, WorkerFacts)]
        queues = {it for each in workers if each.id == self.worker_id for it in each.profile.queues}
        return [
            each.profile.disk
            for each in sorted(workers, key=lambda it: it.attempts)
            if each.id != self.worker_id and not (each.is_silent or each.is_draining)
            if queues & {*each.profile.queues} and f"{DISK_FULL}=1" not in each.profile.labels
        ]

    async def lanes(self) -> list[Lane]:
        return await read_lanes(self._jobs, self.worker_id, retry_for=FOREVER)

    async def has_work_ahead(self) -> bool:
        """Whether a job or a turn that it could take is waiting, or a retry is backing off."""
        await Dependencies(self._jobs, FOREVER).review_marked()
        call, lanes = partial(self._jobs.call, retry_for=FOREVER), await self.lanes()
        latest = int((await call("TIME"))[0]) + 1 + LONGEST_BACKOFF // 1000
        due_soon = "-inf", latest, "LIMIT", 0, 1000
        for lane in lanes:
            delayed = "ZRANGEBYSCORE", RQ["scheduled"] + QUEUE_PREFIX + lane.name, *due_soon
            keys = (
                [KEY["job"] + from_bytes(it) for it in await call(*delayed)] if lane.delayed else []
            )
            if lane.queued or any(
                await asyncio.gather(*(call("HEXISTS", it, "retried") for it in keys))
            ):
                return True
        keys = await scan(self._jobs, KEY["waiting_sessions"], FOREVER)
        subjects = [f"worker {self.worker_id}", *(f"session {each}" for each in keys)]
        own, *facts = (await read_facts(self._jobs, subjects, FOREVER))[1].values()
        demands = (each.demand for each in facts if isinstance(each, SessionFacts))
        if not (isinstance(own, WorkerFacts) and own.profile.sessions):
            return False
        return any(could_run(own.profile, each) for each in demands)

    async def trash(self, disk: str, deleted: Sequence[str]) -> list[str]:
        """The ids of the removed workspaces that this disk has yet to delete."""
        if deleted:
            await self._bulk.call("SREM", KEY["trash"] + disk, *deleted, retry_for=FOREVER)
        return await scan(self._bulk, KEY["trash"] + disk, FOREVER)

    async def append(self, attempt: AttemptId, batch: Batch, *, squeeze: bool) -> int | None:
        """Return the reply of lua/worker/append.lua."""
        pipeline = self._jobs if batch.size <= SMALL_BATCH else self._bulk
        arguments = *self._fence(attempt), +squeeze, *_flatten(batch)
        room: int | None = await pipeline.run(
            "append", *arguments, retry_for=FOREVER, adds=not squeeze
        )
        return room

    async def finish(self, attempt: AttemptId, outcome: Outcome, batch: Batch) -> None:
        arguments = *self._fence(attempt), _as_json(outcome), *_flatten(batch)
        await self._jobs.run("finish", *arguments, retry_for=FOREVER, adds=batch.size > _TINY_BATCH)

    async def upload(self, attempt: AttemptId, spool: "Spool") -> None:
        """The files that an attempt has collected."""
        await self.archives.upload(spool, self._fence(attempt))

    async def files_of(self, job_id: str) -> tuple[str | None, str | None]:
        """A job's state, and the archive of the files that it has collected."""
        key = to_bytes(KEY["job"] + job_id)
        state, archive = await self._bulk.call("HMGET", key, "state", "files", retry_for=FOREVER)
        return state and from_bytes(state), archive and from_bytes(archive)

    def store_answer(
        self, attempt: AttemptId, answer: Answer, agent_id: str | None, total_cost: float | None
    ) -> None:
        """Call before `finish`, whose round trip it shares."""
        # msgspec refuses the lone surrogates that an agent's JSON may hold.
        stored, cost = (
            json.dumps(msgspec.to_builtins(answer)),
            "" if total_cost is None else total_cost,
        )
        arguments = (*self._fence(attempt), "", "", "", to_bytes(agent_id or ""), stored, cost)
        self._jobs.run("progress", *arguments, retry_for=FOREVER)

    def note_background(self, host: AttemptId, key: str, is_busy: bool) -> None:
        """While a shell has processes in the background, it is not idle.

        On the connection for finishes, so that it arrives before the end of the turn.
        """
        # The job's id, so that the mark never counts for a later process.
        session = KEY["session"] + key
        mark = "HSET", session, "background", host.job if is_busy else ""
        guards = *self._fence(host).guards, expect(host.job, "HGET", session, "job")
        transact(self._jobs, *guards, mark, ("advance_session", key), retry_for=FOREVER)

    def store_progress(
        self,
        attempt: AttemptId,
        tool: str | None,
        question: object,
        spent: float | None,
        agent_id: str | None,
    ) -> None:
        """What a session's status shows of its running turn."""
        facts = to_bytes(tool or ""), json.dumps(question) if question else ""
        arguments = (*self._fence(attempt), *facts, "" if spent is None else spent)
        self._jobs.run("progress", *arguments, to_bytes(agent_id or ""), retry_for=FOREVER)

    async def input(self, attempt: AttemptId, after: int) -> tuple[list[tuple[int, bytes]], bool]:
        """Return entries, each with the position of its end, and whether more are stored."""
        key = to_bytes(KEY["input"] + attempt.job)
        first, last = f"({attempt.number}-{after}", attempt.number
        entries = await self._input.call(
            "XRANGE", key, first, last, "COUNT", _INPUT_PAGE, retry_for=FOREVER
        )
        found = [(int(entry_id.split(b"-")[1]), fields[1]) for entry_id, fields in entries]
        return found, len(found) == _INPUT_PAGE

    def consume(self, attempt: AttemptId, position: int, *, closed: bool) -> None:
        self._jobs.run("consume", *self._fence(attempt), position, +closed, retry_for=FOREVER)

    def input_taken(self, attempt: AttemptId, size: int) -> None:
        """Tells a client whose stdin a job inherits how much of it the job has read."""
        key = KEY["job"] + attempt.job
        transact(
            self._jobs,
            *self._fence(attempt).guards,
            ("HSET", key, "input_taken", f"{attempt.number} {size}"),
            ("PUBLISH", KEY["settled"] + attempt.job, ""),
            retry_for=FOREVER,
        )

    def acknowledge(self, job: str, request_id: str, answer: str) -> None:
        # On the connection for finishes, so that a signal is acknowledged before the end it causes.
        self._jobs.run("acknowledge", job, request_id, answer, retry_for=FOREVER)
        if not answer.startswith("{"):  # A probe is large, and its asker does not wait for ever.
            self._answers.append((job, request_id, answer))

    def prompt(self, topic: Topic, job: str, prompt: Prompt) -> asyncio.Future[int]:
        """Sent whether or not it is awaited. Gives the number of listeners."""
        return self._input.call("PUBLISH", KEY[topic] + job, _as_json(prompt))

    def kill(self, job: str) -> None:
        """Record a kill that came by another way than a client."""
        self._jobs.run("request", job, new_id(), encode(Kill()), retry_for=FOREVER)

    def note_contained(self, kind: str, message: str) -> None:
        """Sent once, without waiting. The log has it in any case."""
        transact(self._input, ("contained", kind, message.encode(errors="replace")), retry_for=0)

    async def contained(self) -> list[Contained]:
        return contained_faults(await self._input.call("HGETALL", KEY["contained"]))

    async def inbox(self) -> AsyncIterator[Message | Unreadable]:
        """Each message, in order. One comes twice only if Redis forgets that it was deleted."""
        key = KEY["inbox"] + self.worker_id
        deletion: asyncio.Future[int] | None = None
        while True:
            # Always from the start: a cursor could be ahead of a server that has failed over.
            reading = "XREAD", "COUNT", 500, "BLOCK", int((wait := self._patience()) * 1000)
            read = self._inbox.call(*reading, "STREAMS", key, 0, blocks_for=wait, retry_for=FOREVER)
            if deletion is not None:
                await deletion
            entries = streams[0][1] if (streams := await read) else []
            for _, fields in entries:
                self.note_busy()
                yield _read_message(fields[1])
            ids = [entry_id for entry_id, _ in entries]
            deletion = self._inbox.call("XDEL", key, *ids, retry_for=FOREVER) if ids else None

    def _fence(self, attempt: AttemptId) -> Fence:
        return Fence(attempt.job, self.worker_id, attempt.number)


def _read_seat(stored: bytes) -> Seat:
    """Without its id a conversation is lost, and the turn says so."""
    seat = _decode_seat(stored)
    if seat.agent_id is None or _AGENT_ID.fullmatch(seat.agent_id):
        return seat
    return msgspec.structs.replace(seat, agent_id=None, cost=0, had_context=True)


def _read_message(stored: bytes) -> Message | Unreadable:
    try:
        message: Message = _decode_message(stored)
    except (ValueError, RecursionError):
        return _decode_unreadable(stored)
    return message


def _as_json(value: msgspec.Struct) -> bytes:
    """A message may quote a job's bytes as lone surrogates, which msgspec and Lua refuse."""
    try:
        return encode(value)
    except UnicodeError:
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


def _flatten(batch: Batch) -> list[Argument]:
    flat: list[Argument] = [
        *(batch.number, batch.stdout, batch.stderr, batch.tail_limit, +batch.truncated)
    ]
    for number, section, entry, data in batch.drafts:
        position = entry.stdout + entry.stderr if isinstance(entry, OutputEntry) else 0
        flat += (number, section, position, _as_json(entry), data)
    return flat
