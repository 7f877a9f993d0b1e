"""Hands jobs to Redis, and explains a refusal."""

import asyncio
import json
import math
from collections.abc import Sequence
from typing import Any

from msgspec import to_builtins
from msgspec.json import encode

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import FarhandError, InvalidInput, RedisFull, RedisUnavailable
from farhand_protocol.model.resources import CORE, format_amounts
from farhand_protocol.model.submission import Hold, Record, Submission
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX
from farhand_protocol.store.eviction import Evictor
from farhand_protocol.store.replies import accepted_id
from farhand_protocol.store.workspaces import WorkspaceStore

_PAGE = 250
_REMEDIABLE = b"full", b"unfetched", b"workspace_away"


class Submitter:
    def __init__(self, pipeline: Pipeline, workspaces: WorkspaceStore) -> None:
        self._pipeline, self._workspaces = pipeline, workspaces

    async def submit(
        self, submissions: Sequence[Submission], hold: Hold | None = None
    ) -> list[str]:
        """Return the jobs' ids. An idempotency key may make one that of an earlier job."""
        ids: list[str] = []
        held, uncounted, remedied = encode(hold) if hold else b"", 0, set[tuple[int, bytes]]()
        while page := submissions[len(ids) : len(ids) + _PAGE]:
            records = [stored_form(job.record) for job in page]
            replies = [
                self._send(*each, held, uncounted) for each in zip(page, records, strict=True)
            ]
            try:
                for job, reply in zip(page, replies, strict=True):
                    verdict, subject = await self._verdict(job, reply)
                    # Each of these has a remedy, after which the rest of the page is sent again.
                    if verdict in _REMEDIABLE and (len(ids), verdict) not in remedied:
                        remedied.add((len(ids), verdict))
                        if verdict == b"workspace_away":
                            await self._workspaces.find_worker(job.record.workspace or "")
                        else:
                            evictor = Evictor(self._pipeline, RETRY_FOR)
                            uncounted = await evictor.make_room(for_files=verdict == b"unfetched")
                        break
                    if verdict == b"no_workspace":
                        raise await self._workspaces.missing(subject.decode())
                    ids.append(accepted_id(job, verdict, subject))
            except (RedisUnavailable, RedisFull) as error:
                raise self._explain(error, submissions, len(ids)) from None
            finally:
                for reply in replies:
                    reply.cancel()
        return ids

    def _send(
        self, job: Submission, record: bytes, held: bytes, uncounted: int
    ) -> asyncio.Future[Any]:
        session = (encode(job.session), job.session_data) if job.session else ()
        arguments = job.id, job.data, job.description, record, job.delay, held, uncounted
        return self._pipeline.run("submit", *arguments, *session, adds=True)

    async def _verdict(self, job: Submission, reply: asyncio.Future[Any]) -> Any:
        try:
            return await reply
        except RedisFull:
            # A full Redis also refuses the replay of a submit that it has stored.
            state, blocked = await self._pipeline.call(
                "HMGET", KEY["job"] + job.id, "state", "blocked"
            )
            if state and (job.record.reserved or blocked != b"reserved"):
                return b"accepted", job.id.encode()
            raise

    def _explain(
        self, error: FarhandError, jobs: Sequence[Submission], accepted: int
    ) -> FarhandError:
        message = str(error)
        if accepted:
            message += f"; {accepted} of {len(jobs)} jobs were queued before that"
        elif isinstance(error, RedisUnavailable) and self._pipeline.has_sent:
            message += f"; if the job was stored, its id is {jobs[0].id}"
        return type(error)(message)


def stored_form(record: Record) -> bytes:
    """As JSON, with its resources joined as `needs`, and the names of its limits as `limits`."""
    if record.after or record.after_any:
        _check_parents(record)
    if not (record.cpus or record.memory or record.gpus or record.resources or record.limits):
        return encode(record)
    fields = to_builtins(record)
    needs = json.loads(fields.pop("resources", "{}"))
    needs["cpus"] = math.ceil(round(fields.pop("cpus", 0) * CORE, 6))
    needs |= {name: fields.pop(name, 0) for name in ("memory", "gpus")}
    if text := format_amounts(needs):
        fields["needs"] = text
    if limits := json.loads(fields.pop("limits", "{}")):
        fields |= {"limits": ",".join(sorted(limits)), "limit_sizes": limits}
    return encode(fields)


def _check_parents(record: Record) -> None:
    if BATCH_PREFIX not in f"{record.after}{record.after_any}":
        return
    own = BATCH_PREFIX + json.loads(record.tags or "{}").get("batch", "\0")
    for parent in json.loads(record.after or "[]") + json.loads(record.after_any or "[]"):
        if parent == own:
            raise InvalidInput(f"the job was refused: it would wait for ever for its own {parent}")
        if parent.startswith(BATCH_PREFIX) and parent.endswith(":dependents"):  # A key of RQ's.
            raise InvalidInput("nothing can wait for a batch whose name ends in :dependents")
