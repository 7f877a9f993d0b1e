"""What a worker does in Redis to forget workspaces that are no longer used."""

import asyncio
from typing import NamedTuple

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.scheduling.retention import is_stale
from farhand_protocol.scheduling.rules import WORKSPACE_TAG
from farhand_protocol.store.facts import scan
from farhand_protocol.store.transactions import transact
from farhand_protocol.store.workspace_records import copies_of, read_workspaces, removal, unchanged


class Stale(NamedTuple):
    """A workspace that has been unused for long enough, but may have changes."""

    name: str
    id: str
    uses: int
    made: bool  # It should have a folder.
    ready_at: int  # When its creation ended, in milliseconds.


class RetentionStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._call = pipeline, pipeline.call

    async def keep(self) -> float | None:
        """The fleet's `--keep` in seconds, once the scheduler has done the upkeep."""
        stored = await self._call("HGET", KEY["upkeep"], "keep")
        return float(stored) / 1000 if stored else None

    async def stale(self, disk: str, keep: float) -> list[Stale]:
        found = await self._stale(await scan(self._pipeline, KEY["on_disk"] + disk), keep)
        return [Stale(each.name, each.id, each.uses, each.made, each.ready_at) for each in found]

    async def forget(self, stale: Stale, keep: float) -> bool:
        """False if it has been used meanwhile, or an unfinished job names it."""
        for space in await self._stale([stale.name], keep):
            if (space.id, space.uses) == (stale.id, stale.uses) and not await self._is_named(space):
                # A job that is submitted or retried from now on changes `used_at`.
                return bool(
                    await transact(self._pipeline, *unchanged(space, "used_at"), *removal(space))
                )
        return False

    async def _stale(self, names: list[str], keep: float) -> list[WorkspaceFacts]:
        now, found = await read_workspaces(self._pipeline, names)
        old = [each for each in found.values() if is_stale(each, now, keep * 1000)]
        return [each for each in old if not await self._has_unseen_copy(each)]

    async def _has_unseen_copy(self, space: WorkspaceFacts) -> bool:
        """A copy that a move left behind would go with it, so each must prove to be unchanged."""
        looks = (
            self._call("HEXISTS", KEY["left_behind"] + a, b) for a, b in copies_of(space.copies)
        )
        return any(await asyncio.gather(*looks))

    async def _is_named(self, space: WorkspaceFacts) -> bool:
        index = f"{KEY['tag']}{WORKSPACE_TAG}={space.name}"
        [job_id] = await transact(self._pipeline, ("unfinished", index))
        return bool(job_id)
