"""Tells jobs how their parents have ended. The scheduler does it, or a client that finds none."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY, RQ
from farhand_protocol.model.errors import CommandRefused
from farhand_protocol.model.sequences import pages, pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX, Verdict, judge_batch, judge_job
from farhand_protocol.store.salvage import load_pairs
from farhand_protocol.store.transactions import Step, expect, milliseconds, transact

_PAGE, _FEW_PARENTS = 40, 8
# In milliseconds. A batch can end without a job's end: when its `map` stops queueing.
_BATCH_REVIEWED_EVERY = 1000


class Dependencies:
    def __init__(self, pipeline: Pipeline, retry_for: float) -> None:
        self._call = partial(pipeline.call, retry_for=retry_for)
        self._run = partial(pipeline.run, retry_for=retry_for)
        self._transact = partial(transact, pipeline, retry_for=retry_for)

    async def review_marked(self, *, unless_led: bool = False) -> None:
        """The parents that scripts have marked, until none is left.

        With `unless_led`, it does nothing while there is a scheduler.
        """
        guards = [expect(0, "EXISTS", KEY["scheduler"])] * unless_led
        oldest = "ZRANGE", KEY["awaited"], 0, _PAGE - 1, "WITHSCORES"
        while replies := await self._transact(*guards, ("TIME",), oldest):
            now, marks = milliseconds(replies[0]), pairs(replies[1])
            if not (due := [(from_bytes(it), at) for it, at in marks if float(at) < now + 1]):
                return
            await asyncio.gather(*(self._review_mark(*each, now) for each in due))

    async def catch_up(self, records: Iterable[tuple[str, bytes]]) -> bool:
        """For a client that has read these jobs. Returns whether any waited for its parents."""
        if blocked := [job_id for job_id, record in records if b'"blocked":"parents"' in record]:
            await self.review_marked(unless_led=True)
            await self.review_parents_of(blocked)
        return bool(blocked)

    async def review(self, parent: str) -> None:
        """Tell all of its dependants, if it has ended or failed."""
        verdict, witness = await self._judge(parent)
        progress = KEY["progress"] + parent
        if not verdict.has_ended and (not verdict.failure or await self._call("EXISTS", progress)):
            return
        cursor = None
        while cursor != b"0":
            scanning = "SSCAN", _dependants(parent), cursor or 0, "COUNT", _PAGE
            cursor, ids = await self._call(*scanning)
            await self._tell(parent, verdict, witness, ids)
        if not verdict.has_ended:  # Those that are left wait for its end, and need no more of this.
            await self._transact(("HSET", progress, "failed", 1))

    async def review_parents_of(self, job_ids: Sequence[str]) -> None:
        """For these jobs alone. It also finds a parent that RQ's tools have canceled or deleted."""
        unmet = await asyncio.gather(*map(self._some_unmet_parents, job_ids))
        waiting: dict[str, list[str]] = {}
        for job_id, parents in zip(job_ids, unmet, strict=True):
            for parent in parents:
                waiting.setdefault(from_bytes(parent), []).append(job_id)

        async def consult(parent: str) -> None:
            with suppress(CommandRefused):  # One of its keys has the wrong type.
                verdict, witness = await self._judge(parent)
                if verdict.has_ended or verdict.failure:
                    await self._tell(parent, verdict, witness, waiting[parent])

        await asyncio.gather(*map(consult, waiting))

    async def _some_unmet_parents(self, job_id: str) -> list[bytes]:
        try:
            key = f"{RQ['job']}:{job_id}:dependencies"
            return list(await self._call("SRANDMEMBER", key, _FEW_PARENTS))
        except CommandRefused:
            # The key has the wrong type. The script fails too, and sets the job aside.
            await self._tell("", Verdict(False), ("", ""), [job_id])
            return []

    async def _review_mark(self, parent: str, mark: bytes, now: int) -> None:
        try:
            await self.review(parent)
        except CommandRefused:  # One of its keys has the wrong type.
            if not parent.startswith(BATCH_PREFIX):  # The script fails too, and repairs the job.
                await self._tell(parent, Verdict(False), ("", ""), [parent])
        unchanged = expect(mark, "ZSCORE", KEY["awaited"], parent)
        unmark: Step = "ZREM", KEY["awaited"], parent
        if not parent.startswith(BATCH_PREFIX):
            await self._transact(unchanged, unmark)
            return
        # To RQ's tools a batch is a job that never ends. That stand-in goes when the batch has.
        is_unused = expect(0, "EXISTS", _dependants(parent), *_keys_of_batch(parent))
        await asyncio.gather(
            self._transact(
                is_unused, unmark, ("DEL", RQ["job"] + parent, KEY["progress"] + parent)
            ),
            self._transact(
                unchanged, ("ZADD", KEY["awaited"], now + _BATCH_REVIEWED_EVERY, parent)
            ),
        )

    async def _tell(
        self, parent: str, verdict: Verdict, witness: tuple[str, str], ids: Sequence[str | bytes]
    ) -> None:
        news = parent, verdict.failure, +verdict.has_ended, *witness
        await asyncio.gather(*(self._run("parent_ended", *news, *it) for it in pages(ids, _PAGE)))

    async def _judge(self, parent: str) -> tuple[Verdict, tuple[str, str]]:
        """Also returns the job on which the verdict rests, and its status in RQ."""
        if not parent.startswith(BATCH_PREFIX):
            status, is_running, gone = await self._transact(
                ("HGET", RQ["job"] + parent, "status"),
                ("HEXISTS", KEY["job"] + parent, "owner"),
                ("HGET", KEY["gone"], parent),
            )
            status, state = (
                from_bytes(status or b""),
                load_pairs(from_bytes(gone or b"")).get("state"),
            )
            verdict = judge_job(parent, status, is_running=bool(is_running), remembered=state or "")
            return verdict, (parent, status)
        exists, is_queueing, unfinished, failed, gone_failed = await self._transact(
            ("EXISTS", *_keys_of_batch(parent)),
            ("EXISTS", KEY["queueing"] + parent),
            ("unfinished", KEY["tag"] + parent),
            ("unsuccessful", KEY["tag"] + parent),
            ("ZRANGE", KEY["gone_failed"] + parent, 0, 0),
        )
        failed = from_bytes(failed or b"".join(gone_failed))
        verdict = judge_batch(
            parent,
            exists=bool(exists),
            is_queueing=bool(is_queueing),
            has_unfinished=bool(unfinished),
            failed_job=failed,
        )
        if not failed:
            await self._call("DEL", KEY["progress"] + parent)  # A failure may have been retried.
            return verdict, ("", "")
        of_failed, witness = await self._judge(failed)
        return verdict if of_failed.failure else Verdict(False), witness  # It may be retried.


def _dependants(parent: str) -> str:
    return f"{RQ['job']}{parent}:dependents"


def _keys_of_batch(batch: str) -> list[str]:
    """It exists while any of them does."""
    return [KEY[kind] + batch for kind in ("tag", "queueing", "gone_with")]
