"""One fleet's part of a store. Every call ends in a bounded time, or raises StoreFailed."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import TypeVar

from obstore.exceptions import BaseError

from farhand_protocol.model.errors import StoreFailed
from farhand_protocol.model.names import new_id
from farhand_protocol.model.units import format_duration, parse_duration
from farhand_protocol.objects.bucket import Bucket
from farhand_protocol.objects.folder import Folder
from farhand_protocol.objects.location import Location

T = TypeVar("T")

_MARKER = "marker"
_AT_ONCE = 16
# However well the others fare, one request gets no more than so many times the patience.
_LONGEST = 10
_S3_ERROR = re.compile(r"<Code>(\w+)</Code>\s*<Message>([^<]*)")


class Place:
    """The objects lie under the fleet's id, so fleets that share a URL never meet."""

    def __init__(self, url: str, fleet: str) -> None:
        self.url, self.fleet = url, fleet
        self._location = Location.parse(url)
        setting = "FARHAND_STORE_TIMEOUT"
        self._patience = parse_duration(os.environ.get(setting) or "30s", setting)
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._began: dict[asyncio.Timeout, float] = {}

    @cached_property
    def _objects(self) -> Bucket | Folder:
        bucket, path = self._location
        if bucket is None:
            return Folder(path, self.fleet)
        return Bucket(bucket, path, self.fleet, self._patience)

    async def put(self, name: str, data: bytes) -> None:
        await self._request("write to", lambda: self._objects.put(name, data))

    async def get(self, name: str) -> bytes | None:
        async def get() -> bytes | None:
            try:
                return await self._objects.get(name)
            except FileNotFoundError:
                return None

        return await self._request("read from", get)

    async def delete(self, names: Sequence[str]) -> None:
        await self._request("delete from", lambda: self._objects.delete(names))

    async def sizes(self) -> dict[str, int]:
        """Of all objects, by the last part of their names."""
        found: dict[str, int] = {}
        pages = self._objects.sizes()
        while page := await self._request("list", lambda: anext(pages, None)):
            found |= page
        return found

    async def is_marked(self) -> bool:
        return await self.get(_MARKER) == self.fleet.encode()

    async def require_marker(self) -> None:
        """Without it, this is only a place of the same name as the fleet's store."""
        if not await self.is_marked():
            cure = (
                "check this machine's AWS_ENDPOINT_URL"
                if self._location.bucket
                else "every client and worker must have the same folder mounted there"
            )
            raise StoreFailed(
                f"on {os.uname().nodename}, {self.url} is not the fleet's store, since it lacks "
                f"{self.fleet}/{_MARKER}: {cure}"
            )

    async def mark(self) -> None:
        await self._request("create", lambda: self._objects.create())
        await self.put(_MARKER, self.fleet.encode())

    async def try_out(self) -> None:
        """Prove that this machine can write, read and delete."""
        name, data = f"trial-{new_id()}", os.urandom(1024)
        await self.put(name, data)
        read = await self.get(name)
        await self.delete([name])
        if read != data:
            raise StoreFailed(f"the store {self.url} does not give back what was written to it")
        if await self.get(name) is not None:
            raise StoreFailed(f"the store {self.url} keeps what was deleted from it")

    async def _request(self, verb: str, work: Callable[[], Awaitable[T]]) -> T:
        """On a slow link requests hold each other up, so each success gives the rest more time."""
        clock, timeout = asyncio.get_running_loop().time, asyncio.timeout(self._patience)
        try:
            async with timeout:
                self._began[timeout] = clock()
                async with self._turns:
                    self._began[timeout] = clock()
                    result = await work()
        except (BaseError, OSError, ValueError) as error:
            waited = f"no answer for {format_duration(self._patience)} (FARHAND_STORE_TIMEOUT)"
            cause = waited if timeout.expired() else _in_one_line(error)
            hint = self._objects.hint if "_objects" in vars(self) else ""
            raise StoreFailed(f"cannot {verb} the store {self.url}: {cause}{hint}") from None
        finally:
            self._began.pop(timeout, None)
        for other, began in self._began.items():
            if not other.expired():
                other.reschedule(min(clock() + self._patience, began + _LONGEST * self._patience))
        return result


def _in_one_line(error: Exception) -> str:
    """obstore adds a dump of its own structures, and S3 may add the request's signature."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if found := _S3_ERROR.search(text := str(error)):
        return f"{found[1]}: {' '.join(found[2].split())}"[:300]
    summary = text.partition("\n")[0].rpartition(" - ")[2]
    if found := re.search(r'kind: \w+,\s*message: "([^"]*)"', text):
        return f"{summary}: {found[1]}"[-300:] if found[1] not in summary else found[1]
    return summary[:300]
