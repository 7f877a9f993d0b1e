"""`AsyncBatch`, for callers that block."""

from collections.abc import Generator
from typing import Any

from farhand.aio.batch import AsyncBatch
from farhand.aio.operations.live_batch import take_steps
from farhand.blocking.facade import Facade, awaited, called
from farhand.blocking.portal import Portal
from farhand.results.result import BatchResult
from farhand_protocol.model.spec import Word


class Batch(Facade[AsyncBatch]):
    """Get one from `Client.batch`. `ended` counts results also before they are reported."""

    def __init__(self, portal: Portal, batch: AsyncBatch) -> None:
        super().__init__(portal, batch)
        self.tags = batch.tags
        self.total = batch.total

    commands = called(AsyncBatch.commands)
    detach = awaited(AsyncBatch.detach)

    @property
    def submitted(self) -> int:
        return self._twin.submitted

    @property
    def ended(self) -> int:
        return self._twin.ended

    def results(
        self,
        *,
        keep_order: bool = False,
        halt_on_error: bool = False,
        out: Word | None = None,
        text: bool = False,
    ) -> Generator[BatchResult[Any]]:
        """Yield each job's result once. With `out`, its files go to `out/<shard>` first."""
        # Results change threads in groups, and `on_event` is called in the caller's thread.
        steps = self._portal.iterate(
            lambda: self._twin._steps(keep_order, halt_on_error, out, text)
        )
        return (result for group in steps for result in take_steps(group))
