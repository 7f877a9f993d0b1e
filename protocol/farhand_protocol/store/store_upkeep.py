"""What the scheduler's worker does for the store, on a connection that delays nothing else."""

from collections.abc import Awaitable, Callable
from functools import partial

from farhand_protocol.connection.address import Address
from farhand_protocol.connection.pipeline import FOREVER, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.errors import StoreFailed
from farhand_protocol.store.archives import ArchiveStore
from farhand_protocol.store.garbage import GarbageCollector
from farhand_protocol.store.output_mover import OutputMover
from farhand_protocol.store.store_setting import PROBLEMS


class StoreUpkeep:
    """Each method works until nothing is due. `doctor` shows why one last raised StoreFailed."""

    def __init__(self, address: Address) -> None:
        self._pipeline = Pipeline(address)
        archives = ArchiveStore(self._pipeline, FOREVER)
        collector = GarbageCollector(self._pipeline, FOREVER, archives.setting)
        mover = OutputMover(self._pipeline, archives)
        self.collect_garbage = partial(self._repeat, PROBLEMS[0], collector.collect)
        self.move_output = partial(self._repeat, PROBLEMS[1], mover.move_due)

    async def close(self) -> None:
        await self._pipeline.close()

    async def _repeat(self, field: str, work: Callable[[], Awaitable[bool]]) -> None:
        call = partial(self._pipeline.call, retry_for=FOREVER)
        try:
            while await work():
                await call("HDEL", KEY["store"], field)
        except StoreFailed as error:
            await call("HSET", KEY["store"], field, str(error).encode(errors="replace"))
            raise
