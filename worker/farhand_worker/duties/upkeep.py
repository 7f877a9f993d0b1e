"""Keeps what Redis stores within its limits."""

import asyncio

from farhand_protocol.store.worker import WorkerStore
from farhand_worker.config.settings import Settings


async def keep_tidy(store: WorkerStore, settings: Settings) -> None:
    keep = None if "keep" in settings.defaults else settings.keep
    most_bytes = None if "max_data" in settings.defaults else settings.max_data
    while True:
        pause = await store.tidy(keep, most_bytes)
        await asyncio.sleep(pause)
