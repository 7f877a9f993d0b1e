"""Carries an attempt's input to a named pipe, for a shell that opens its command's stdin itself."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from farhand_protocol.store.worker import AttemptId, WorkerStore
from farhand_worker.faults.owner import current_owner
from farhand_worker.streams.input import InputStream

_PAUSES = 0.001, 0.1


def feed_named_pipe(
    path: str, store: WorkerStore, attempt: AttemptId, warn: Callable[[str], None], end: ExitStack
) -> InputStream:
    """Until `end` is closed."""
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    end.callback(os.close, reader)  # It keeps the input until the shell has opened the pipe.
    stream = InputStream(store, attempt, os.open(path, os.O_WRONLY | os.O_NONBLOCK), None, warn)
    end.callback(stream.close)
    stream.count_reads(reader)
    stream.start(has_input=True)
    end.callback(current_owner().start_task(_admit_readers(path)).cancel)
    return stream


async def _admit_readers(path: str) -> None:
    """Once the input has ended, opening the pipe or /dev/stdin would wait for a writer."""
    pause, longest = _PAUSES
    while True:
        await asyncio.sleep(pause := min(pause * 1.5, longest))
        with suppress(OSError):
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
