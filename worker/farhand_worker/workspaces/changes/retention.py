"""Forgets this disk's workspaces that have no changes, once they have been unused for `--keep`."""

import time

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.store.retention import RetentionStore, Stale
from farhand_worker.config.logs import log
from farhand_worker.workspaces.disk import Disk
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import Tools

_PROBE = "farhand_worker.workspaces.changes.probe"
_LONGEST_PAUSE = 600


class Retention:
    def __init__(self, store: RetentionStore, tools: Tools, keep: float | None) -> None:
        self._store = store
        self._tools = tools
        self._given_keep = keep
        self._keep = 0.0
        self._next_round = 0.0
        self._due: list[Stale] = []
        self._with_work: set[Stale] = set()  # Each use makes another `Stale` of a workspace.

    @property
    def idle_for(self) -> float:
        """Seconds until it has anything to look at."""
        return self._next_round - time.monotonic()

    async def step(self, disk: Disk) -> bool:
        """Judges one at most. Says if more are due."""
        if not self._due and time.monotonic() >= self._next_round:
            if (keep := self._given_keep or await self._store.keep()) is None:
                return False
            self._keep = keep
            stale = set(await self._store.stale(disk.id, self._keep))
            self._with_work &= stale
            self._due = list(stale - self._with_work)
            self._next_round = time.monotonic() + min(self._keep / 10, _LONGEST_PAUSE)
        if not self._due:
            return False
        space = self._due.pop()
        if await self._may_have_work(space, Home(disk.path / space.id)):
            self._with_work.add(space)
        elif await self._store.forget(space, self._keep):
            log.info("workspace %s is forgotten: it was unused, and had no changes", space.name)
        return bool(self._due)

    async def _may_have_work(self, space: Stale, home: Home) -> bool:
        try:
            if not home.files.exists():
                return bool(space.made)  # Its checkpoint may be all that is left.
            report = await self._tools.run(
                _PROBE, home, None, self._tools.parts_of(home), ready_at=space.ready_at
            )
        except (FarhandError, OSError) as error:
            log.warning("workspace %s is kept, as it may have changes: %s", space.name, error)
            return True
        return report["has_work"] is not False
