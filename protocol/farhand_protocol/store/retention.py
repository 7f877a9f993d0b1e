"""What a worker does in Redis to forget workspaces that are no longer used."""

from typing import NamedTuple

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import KEY


class Stale(NamedTuple):
    """A workspace that has been unused for long enough, but may have changes."""

    name: str
    id: str
    uses: int
    made: int  # 1 if it should have a folder.


class RetentionStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._run, self._call = pipeline.run, pipeline.call

    async def keep(self) -> float | None:
        """The fleet's `--keep` in seconds, once a worker has done the upkeep."""
        stored = await self._call("HGET", KEY["upkeep"], "keep")
        return float(stored) / 1000 if stored else None

    async def stale(self, disk: str, keep: float) -> list[Stale]:
        found, cursor = list[Stale](), None
        while cursor != b"0":
            cursor, page = await self._run("stale_workspaces", disk, int(keep * 1000), cursor or 0)
            found += (Stale(a.decode(), b.decode(), *rest) for a, b, *rest in page)
        return found

    async def forget(self, space: Stale, keep: float) -> bool:
        """False if it has been used meanwhile, or an unfinished job names it."""
        facts, after = (space.name, space.id, space.uses, int(keep * 1000)), 0
        while (after := await self._run("forget_workspace", *facts, after)) > 0:
            pass
        return after < 0
