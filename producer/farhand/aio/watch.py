"""Waiting for news of jobs without polling them."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal

from farhand_protocol.keys import KEY
from farhand_protocol.listener import Listener
from farhand_protocol.store.producer import PAGE

# A job whose worker has died makes no news, so a quiet watch looks by itself now and then.
_LOOK_EVERY = 1.0
_MOST_LOOKS_A_SECOND = 200

Topic = Literal["news", "settled"]


class Watcher:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._open = 0

    @property
    def look_every(self) -> float:
        return max(_LOOK_EVERY, self._open / _MOST_LOOKS_A_SECOND)

    @contextmanager
    def watch(self, topic: Topic, job_ids: Iterable[str]) -> Iterator["Watch"]:
        """`news` is any event; `settled` is an attempt's end or a request's answer."""
        watch = Watch(self, KEY[topic], job_ids)
        self._open += 1
        try:
            yield watch
        finally:
            self._open -= 1
            for job_id in tuple(watch.jobs):
                watch.drop(job_id)


class Watch:
    def __init__(self, watcher: Watcher, prefix: str, job_ids: Iterable[str]) -> None:
        self._watcher = watcher
        self._prefix = prefix
        self._stirred: dict[str, None] = {}
        self._wake = asyncio.Event()
        self.jobs: dict[str, None] = {}
        self.add(job_ids)

    def add(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self.jobs[job_id] = None
            self._watcher.listener.add(self._prefix + job_id, self._stir)

    def drop(self, job_id: str, *, at_once: bool = False) -> None:
        del self.jobs[job_id]
        self._stirred.pop(job_id, None)
        self._watcher.listener.discard(self._prefix + job_id, self._stir, at_once=at_once)

    async def stirred(self) -> list[str]:
        """Wait, then return jobs to read again. Each job is returned once at the start."""
        if not self._stirred:
            self._wake.clear()
            timer = asyncio.get_running_loop().call_later(self._watcher.look_every, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()
        if self._stirred:
            return _take(self._stirred)
        page = _take(self.jobs)
        self.jobs.update(dict.fromkeys(page))  # To the back, so that every job has its turn.
        return page

    def _stir(self, channel: str, message: bytes | None) -> None:
        self._stirred[channel.removeprefix(self._prefix)] = None
        self._wake.set()


def _take(job_ids: dict[str, None]) -> list[str]:
    page = list(islice(job_ids, PAGE))
    for job_id in page:
        del job_ids[job_id]
    return page
