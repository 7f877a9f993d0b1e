"""Keeps what Redis stores within its limits."""

import asyncio
import logging

from farhand_protocol.errors import FarhandError
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.settings import Settings

_EVERY = 1.0
_AFTER_AN_ERROR = 30.0

log = logging.getLogger("farhand")


async def keep_tidy(store: WorkerStore, settings: Settings) -> None:
    while True:
        try:
            await store.tidy(settings.keep, settings.max_data)
        except FarhandError as error:
            log.warning("cannot remove old jobs: %s", error)
            await asyncio.sleep(_AFTER_AN_ERROR)
        await asyncio.sleep(_EVERY)
