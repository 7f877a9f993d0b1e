"""Keeps a scope's lease alive while it has jobs, and ends them when it closes."""

import asyncio
import os
from contextlib import suppress

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.operations.wait import wait_until_ended
from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.names import new_id
from farhand_protocol.model.submission import Submission
from farhand_protocol.model.units import Duration, parse_duration

# Well within the time that the protocol's store/upkeep.py allows after an outage.
_RENEW_EVERY = 2.0


class Scope:
    def __init__(self, backend: Backend, lease: Duration) -> None:
        if (seconds := parse_duration(lease, "lease")) < 1:
            raise InvalidInput("lease: the duration must be at least 1s")
        self._backend = backend
        self._id = new_id()
        self._lease = int(seconds * 1000)
        self._pid = os.getpid()
        self._was_used = self._closed = False
        self._submitted = asyncio.Event()
        self._renewing = asyncio.create_task(self._keep_alive())

    def enrol(self, submission: Submission) -> Submission:
        if self._closed or self._pid != os.getpid():
            raise FarhandError("the scope is closed, or belongs to another process")
        self._was_used = True
        self._submitted.set()
        record = replace(submission.record, scope=self._id, scope_lease=self._lease)
        return replace(submission, record=record)

    def stop_renewing(self) -> None:
        self._closed = True
        self._renewing.cancel()

    async def close(self) -> None:
        """Return when its jobs have ended. If Redis is away, the lease ends them."""
        self.stop_renewing()
        while self._was_used and (job_ids := await self._backend.store.close_scope(self._id)):
            await wait_until_ended(self._backend, job_ids)

    async def _keep_alive(self) -> None:
        # Not while it is empty, so that an idle owner lets the local cluster exit.
        while await self._submitted.wait():
            await asyncio.sleep(min(_RENEW_EVERY, self._lease / 5000))
            self._submitted.clear()
            with suppress(FarhandError):
                if not await self._backend.store.renew_scope(self._id, self._lease):
                    continue
            self._submitted.set()
