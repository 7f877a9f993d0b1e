"""Which store a fleet uses for its large data, as Redis records it."""

from functools import partial
from typing import TYPE_CHECKING

from farhand_protocol.connection.pipeline import Pipeline
from farhand_protocol.keys import FORMAT_VERSION, KEY
from farhand_protocol.model.errors import RequestRefused
from farhand_protocol.model.names import new_id
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.model.status import StoreStatus
from farhand_protocol.model.units import format_size
from farhand_protocol.objects.location import Location
from farhand_protocol.store.transactions import Step, expect, transact, write

if TYPE_CHECKING:
    from farhand_protocol.objects.place import Place

# The fields in which the scheduler's upkeep says why it has failed.
PROBLEMS = "cannot_collect", "cannot_move"
# A change holds only if these fields are as they were. The last counts the chunks ever written.
_WATCHED = "url", "fleet", "writes"
_PAGE = 1000


class StoreSetting:
    def __init__(self, pipeline: Pipeline, retry_for: float) -> None:
        self._call = partial(pipeline.call, retry_for=retry_for)
        self._transact = partial(transact, pipeline, retry_for=retry_for)
        self._place: Place | None = None

    async def exists(self) -> bool:
        return bool(await self._call("HEXISTS", KEY["store"], "url"))

    async def is_own(self) -> bool:
        """Whether it is the folder that `keep_own` has chosen."""
        return bool(await self._call("HGET", KEY["store"], "own") == b"1")

    async def place(self) -> "Place | None":
        """Asks Redis each time, since the URL can change under a worker."""
        url, fleet = await self._call("HMGET", KEY["store"], "url", "fleet")
        if not (url and fleet):
            return None
        names = from_bytes(url), from_bytes(fleet)
        if not (self._place and (self._place.url, self._place.fleet) == names):
            self._place = _open(*names)
        return self._place

    async def status(self) -> StoreStatus:
        fields = await self._fields()
        return StoreStatus(
            url=fields.get("url"),
            chunks=_number(fields.get("chunks")),
            size=_number(fields.get("bytes")),
            problem=next(filter(None, map(fields.get, PROBLEMS)), None),
        )

    async def check(self) -> None:
        """Raises unless this machine can use the store, if there is one."""
        if place := await self.place():
            await place.require_marker()
            await place.try_out()

    async def change(self, url: str, *, force: bool = False, is_own: bool = False) -> None:
        """With `force`, what the new place lacks is given up. `is_own` is for `keep_own`."""
        url, old = Location.parse(url).url, await self._fields()
        steps: list[Step] = [expect(old.get(it, ""), "HGET", KEY["store"], it) for it in _WATCHED]
        place = _open(url, old["fleet"]) if "fleet" in old else None
        if place and await place.is_marked():
            if url == old["url"] or force or is_own:
                steps.pop()
            else:
                await self._require_whole_copy(place, old["url"])
        else:
            if place and not force and await self._call("EXISTS", KEY["objects"]):
                raise RequestRefused(_would_strand(old, url))
            # Under a new id, no machine can take the old place for the new one.
            place = _open(url, new_id() + new_id())
            await place.mark()
            steps += [] if force else [expect(0, "EXISTS", KEY["objects"])]
            steps.append(("DEL", KEY["store"], KEY["objects"], KEY["garbage"]))
        await place.try_out()
        is_own = is_own or (old.get("url"), old.get("own")) == (url, "1")
        steps.append(write(KEY["store"], {"url": url, "fleet": place.fleet, "own": +is_own}))
        if not await self._transact(*steps, ("SET", KEY["format"], FORMAT_VERSION, "NX")):
            now = await self._fields()  # The first reply may have been lost.
            if (now.get("url"), now.get("fleet")) != (url, place.fleet):
                raise RequestRefused("the old store was written to meanwhile; try again")
        if "url" not in old:
            await self._queue_ended_jobs()

    async def keep_own(self, folder: str) -> bool:
        """Has a cluster use this folder, wherever it has moved, unless its user chose a store.

        Returns whether data was lost, because the folder has been deleted.
        """
        url, old = Location(None, folder).url, await self._fields()
        if old.get("own") == "0":
            return False
        is_marked = "fleet" in old and await _open(url, old["fleet"]).is_marked()
        if not (is_marked and old["url"] == url):
            await self.change(url, force=True, is_own=True)
        return not is_marked and _number(old.get("chunks")) > 0

    async def _fields(self) -> dict[str, str]:
        flat = await self._call("HGETALL", KEY["store"])
        return {from_bytes(name): from_bytes(value) for name, value in pairs(flat)}

    async def _require_whole_copy(self, place: "Place", old_url: str) -> None:
        present, cursor, lacking = await place.sizes(), b"", 0
        while cursor != b"0":
            cursor, flat = await self._call("HSCAN", KEY["objects"], cursor or 0, "COUNT", _PAGE)
            for digest, entry in pairs(list(map(from_bytes, flat))):
                token, _, size = entry.partition(" ")
                lacking += bool(size and not present.get(f"{digest}.{token}"))
        if lacking:
            raise RequestRefused(
                f"{place.url} lacks {lacking} of the chunks in {old_url}: copy them again, or "
                "give them up with --force"
            )

    async def _queue_ended_jobs(self) -> None:
        """So that the output of the jobs that ended before there was a store moves too."""
        for index in (KEY["ended"], KEY["unfetched"]):
            start = 0
            while ids := await self._call("ZRANGE", index, start, start + _PAGE - 1):
                await self._call("ZADD", KEY["unmoved"], *(x for it in ids for x in (0, it)))
                start += _PAGE


def _open(url: str, fleet: str) -> "Place":
    from farhand_protocol.objects.place import Place  # Slow to import.

    return Place(url, fleet)


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def _would_strand(old: dict[str, str], url: str) -> str:
    held = f"{format_size(_number(old.get('bytes')))} that jobs or workspaces need"
    if url == old["url"]:
        return (
            f"{url} should hold {held}, but from this machine it lacks {old['fleet']}/marker: "
            "mount or restore it, or give that data up with --force"
        )
    return (
        f"{old['url']} holds {held}: copy all of it to {url} first, remove those jobs and "
        "workspaces, or give that data up with --force"
    )
