"""A batch's events between its results. Its jobs are held back, so that none is lost."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from farhand.aio.backend import Backend
from farhand.aio.operations.follow_many import Follower, News, batch_hold
from farhand.results.result import BatchResult
from farhand.submission.plan import Task
from farhand_protocol.model.cursor import Cursor
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.events import Event

OnEvent = Callable[[int, Event], object]
# A result, or a call of `on_event` that the reader is to make in its own thread.
Step = BatchResult[Any] | Callable[[], object]


class LiveBatch:
    def __init__(self, backend: Backend, on_event: OnEvent) -> None:
        if not callable(on_event) or asyncio.iscoroutinefunction(on_event):
            raise InvalidInput("on_event must be a plain function of a job's number and an event")
        # It is stored with each job, or a quick one could lose output before it is followed.
        self.hold = batch_hold(backend)
        self._on_event = on_event
        self._follower = Follower(backend)
        self._shards: dict[str, int] = {}

    def follow(self, tasks: Mapping[str, Task]) -> None:
        for job_id, task in tasks.items():
            self._follower.add(job_id, Cursor(), self.hold)
            self._shards[job_id] = task.shard

    def close(self) -> None:
        self._follower.close()

    async def between(
        self, groups: AsyncGenerator[list[BatchResult[Any]]]
    ) -> AsyncGenerator[list[Step]]:
        """All of a job's events come before its result."""
        follower = self._follower
        results = asyncio.ensure_future(anext(groups, None))
        try:
            while True:
                stirred = asyncio.create_task(follower.wait())
                try:
                    await asyncio.wait([results, stirred], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    stirred.cancel()
                async with aclosing(follower.read_due()) as due:
                    async for news in due:
                        yield self._calls(news)
                if not results.done():
                    continue
                if (group := results.result()) is None:
                    return
                async with aclosing(follower.read_rest([each.id for each in group])) as rest:
                    async for news in rest:
                        yield self._calls(news)
                for each in group:
                    self._shards.pop(each.id, None)
                yield list(group)
                results = asyncio.ensure_future(anext(groups, None))
        finally:
            results.cancel()
            await asyncio.gather(results, return_exceptions=True)
            await groups.aclose()

    def _calls(self, news: News) -> list[Step]:
        return [partial(self._on_event, self._shards[job_id], event) for job_id, event in news]


def take_steps(steps: Iterable[Step]) -> Iterator[BatchResult[Any]]:
    for step in steps:
        if isinstance(step, BatchResult):
            yield step
        else:
            step()
