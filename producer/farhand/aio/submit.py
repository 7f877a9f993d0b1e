"""Hands jobs in: to run by themselves, or held for one reader."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)

from farhand.aio.backend import Backend
from farhand.aio.job import AsyncJob
from farhand.aio.operations.end_report import listen_for_end
from farhand.aio.operations.hold import Holder
from farhand.aio.operations.questions import Responder, answering, for_passwords
from farhand.aio.operations.tracking import tracking
from farhand.aio.operations.wait import wait_until_ended
from farhand.aio.operations.write_input import Writer
from farhand.submission.keywords import JobOptions
from farhand_protocol.model.errors import FarhandError, InvalidInput, JobNotFound
from farhand_protocol.model.submission import Hold, Submission
from farhand_protocol.model.units import Size

# How long an interrupted `run` waits to see its job gone. The kill is stored by then.
_KILL_TIMEOUT = 10.0

log = logging.getLogger("farhand")


async def launch(
    backend: Backend,
    submissions: list[Submission],
    responder: Responder | None,
    hold: Hold | None = None,
) -> list[AsyncJob]:
    """`responder` answers their questions until they have ended or the client closes."""
    async with AsyncExitStack() as listening:
        if responder:
            job_ids = [submission.id for submission in submissions]
            await listening.enter_async_context(answering(backend, job_ids, responder))
        job_ids = await backend.store.submit(submissions, hold)
        if responder:
            earlier = set(job_ids) - {submission.id for submission in submissions}
            await listening.enter_async_context(answering(backend, earlier, responder))
            backend.start_task(_close_after(listening.pop_all(), backend, job_ids))
    return [AsyncJob(backend, job_id, is_new=True) for job_id in job_ids]


@asynccontextmanager
async def launch_held(
    backend: Backend,
    submission: Submission,
    responder: Responder | None,
    max_unread: Size | None,
    *,
    waits_at_once: bool = False,
    inherits_stdin: bool = False,
) -> AsyncIterator[AsyncJob]:
    """Leaving the block kills the job if it has not ended.

    A block that `waits_at_once` can trust a report of the end from before its wait.
    """
    # Such a block needs nothing after the report, unless there are files to fetch.
    outlasts_report = not waits_at_once or bool(submission.record.collects)
    holder = Holder(backend, max_unread, until_released=outlasts_report)
    job = AsyncJob(backend, submission.id, holder, is_new=True)
    job._has_stdin, job._has_terminal = bool(submission.record.stdin), bool(submission.record.tty)
    async with answering(backend, [job.id], responder):
        # What the block will need is asked for now, to share the submit's round trip.
        with listen_for_end(backend, job.id) if waits_at_once else nullcontext() as end_report:
            if not waits_at_once:
                backend.store.streams.prepare_to_read()
            if job._has_stdin:
                backend.store.streams.prepare_to_write()
            try:
                [job.id] = await backend.store.submit([submission], holder.hold)
            except asyncio.CancelledError:
                await _abandon(job)  # It may have been stored.
                raise
            holder.begin(job.id)
            # An idempotency key may have led to an earlier job.
            earlier = {job.id} - {submission.id}
            job._end_report = None if earlier else end_report
            # An earlier job has its input from whoever started it.
            feeding = _inherit(job, submission) if inherits_stdin and not earlier else nullcontext()
            tracked = tracking(backend, submission) if submission.record.slotless else nullcontext()
            try:
                async with answering(backend, earlier, responder), feeding, tracked:
                    yield job
            finally:
                heard = job._end_report
                holder.release(heard.result() if heard and heard.done() else None)
                if job._kill_on_leaving:
                    await _abandon(job)


@asynccontextmanager
async def launch_command(
    backend: Backend,
    submission: Submission,
    options: JobOptions,
    max_unread: Size | None,
    waits_at_once: bool,
) -> AsyncIterator[AsyncJob]:
    """`launch_held` for a caller's own command, which was built from these `options`."""
    inherits = options.get("stdin") == "inherit"
    if submission.record.stdin and submission.record.idempotency_key and not inherits:
        raise InvalidInput("with an idempotency key the job could get its input (-i) twice")
    responder = for_passwords(options.get("on_askpass"))
    async with launch_held(
        backend,
        submission,
        responder,
        max_unread,
        waits_at_once=waits_at_once,
        inherits_stdin=inherits,
    ) as job:
        if (
            backend.is_local
            and options.get("sync") is None
            and not any(map(options.get, ("workspace", "needs", "source")))
        ):
            job._local_folder = os.path.abspath(os.fsdecode(options.get("cwd") or "."))
        yield job


def _inherit(job: AsyncJob, submission: Submission) -> AbstractAsyncContextManager[None]:
    from farhand.aio.operations.inherit_stdin import Write, inherit_stdin

    def write_to(attempt: int) -> Write:
        handle = AsyncJob(job._backend, job.id)
        handle._has_stdin, handle._has_terminal = True, job._has_terminal
        handle._writer = Writer(job._backend, job.id, attempt)
        return handle._write

    return inherit_stdin(
        job._backend,
        job.id,
        write_to,
        job.kill,
        has_terminal=job._has_terminal,
        has_retries=bool(submission.record.retries),
    )


async def _close_after(stack: AsyncExitStack, backend: Backend, job_ids: list[str]) -> None:
    with suppress(FarhandError):
        async with stack:
            await wait_until_ended(backend, job_ids)


async def _abandon(job: AsyncJob) -> None:
    try:
        with suppress(JobNotFound, TimeoutError):
            async with asyncio.timeout(_KILL_TIMEOUT):
                await job.kill()
    except FarhandError as error:
        log.warning("job %s may still be running: %s", job.id, error)
