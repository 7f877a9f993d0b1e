"""Obeys RQ's own command channel. It is pub/sub, so a command sent during a reconnect is lost."""

import asyncio
import json
from contextlib import suppress

from farhand_protocol.keys import RQ
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.lifecycle.active_jobs import ActiveJobs


async def obey_rq(store: WorkerStore, active: ActiveJobs) -> None:
    def obey(channel: str, message: bytes | None) -> None:
        with suppress(ValueError, RecursionError):
            match json.loads(message or "null"):
                case {"command": "stop-job" | "stop-execution", "job_id": str() as job}:
                    store.kill(job)
                case {"command": "kill-horse"}:
                    for attempt in active.attempts:
                        store.kill(attempt.job)
                case {"command": "shutdown"}:
                    active.drain()

    store.subscriptions.add(RQ["commands"] + store.worker_id, obey)
    await asyncio.Future()
