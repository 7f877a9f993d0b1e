"""Deletes from the store what nothing refers to any longer."""

from functools import partial

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.store.store_setting import StoreSetting
from farhand_protocol.store.transactions import milliseconds, transact

_PAGE = 500


class GarbageCollector:
    """No name in `farhand:garbage` is ever used again, so any process may do this at any time."""

    def __init__(self, pipeline: Pipeline, retry_for: float, setting: StoreSetting) -> None:
        self._call = partial(pipeline.call, retry_for=retry_for)
        self._transact = partial(transact, pipeline, retry_for=retry_for)
        self._setting = setting

    async def collect(self) -> bool:
        """Returns whether it has deleted anything."""
        while await self._transact(("release_dropped",)) != [None]:
            pass
        due = "ZRANGEBYSCORE", KEY["garbage"], 0, milliseconds(await self._call("TIME"))
        has_deleted = False
        while names := await self._call(*due, "LIMIT", 0, _PAGE):
            if not (place := await self._setting.place()):
                break
            from farhand_protocol.store.stored_chunks import object_name  # Slow to import.

            await place.require_marker()
            parts = (from_bytes(each).partition(".") for each in names)
            # Another client of Redis could have put a path there.
            await place.delete([object_name(a, b) for a, _, b in parts if (a + b).isalnum()])
            await self._call("ZREM", KEY["garbage"], *names)
            has_deleted = True
        return has_deleted
