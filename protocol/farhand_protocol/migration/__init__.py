"""Converts what an earlier release stored in Redis. No other module knows an earlier format.

Every new connection that meets such data helps to convert it. Each step is one script, and the
progress is kept in Redis, so any number of processes may take part, and any may be killed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from farhand_protocol import __version__
from farhand_protocol.keys import FORMAT_VERSION
from farhand_protocol.model.errors import WrongFormat
from farhand_protocol.model.units import format_duration
from farhand_protocol.scripts import assemble

# The format key holds the second from the first step to the last, so that no release uses the data.
_CONVERTIBLE = b"1", b"1 to 2"
# After a restart of Redis, a live worker's lease may have run out. It is back within this time.
_LEAST_WATCH = 2.0
_LONGEST_WAIT = 60.0
_LOOK_EVERY = 0.1
_MOST_NAMED = 5

log = logging.getLogger("farhand")

Call = Callable[..., Awaitable[Any]]


class _OldWorker(NamedTuple):
    name: bytes
    renewed_at: int
    lease_left: int  # In milliseconds.


async def migrate(call: Call, stored_format: bytes, server: str, *, is_local: bool) -> None:
    """Return once Redis holds today's format. `call` sends a command and returns its reply."""
    if stored_format not in _CONVERTIBLE:
        raise _unknown_format(stored_format, server)
    source = assemble(Path(__file__).with_name("format_1.lua").read_text(encoding="utf-8")).source
    began, first_seen, has_told = time.monotonic(), None, False
    while True:
        has_watched = time.monotonic() - began >= _LEAST_WATCH
        match await call("EVAL", source, 0, int(has_watched)):
            case [b"workers", *rows]:
                workers = [_OldWorker(*row) for row in rows]
                first_seen = first_seen or {each[:2] for each in workers}
                wait = max(each.lease_left for each in workers) / 1000
                has_renewed = any(each[:2] not in first_seen for each in workers)
                if has_renewed or (has_watched and wait > _LONGEST_WAIT):
                    raise _still_in_use(server, workers, is_local)
                if has_watched and not has_told:
                    has_told = True
                    log.warning(
                        "waiting %s for the lease of an earlier release's worker to run out",
                        format_duration(wait),
                    )
                await asyncio.sleep(_LOOK_EVERY)
            case [b"begun"]:
                # A client of the earlier release that is still connected then finds its scripts
                # gone, reconnects, and meets the new format. An ACL user may lack this right.
                with suppress(ResponseError):
                    await call("SCRIPT", "FLUSH")
            case [b"converted"]:
                log.warning("converted the data in Redis to storage format %d", FORMAT_VERSION)
            case [b"format", found]:
                if found != b"%d" % FORMAT_VERSION:
                    raise _unknown_format(found, server)
                return


def _unknown_format(found: bytes, server: str) -> WrongFormat:
    return WrongFormat(
        f"Redis at {server} holds storage format {found.decode(errors='replace')!r:.20}, and "
        f"Farhand {__version__} reads format {FORMAT_VERSION}: upgrade Farhand on this machine "
        "to the version that the fleet runs"
    )


def _still_in_use(server: str, workers: list[_OldWorker], is_local: bool) -> WrongFormat:
    if is_local:
        return WrongFormat(
            "the local cluster of an earlier release is still busy; wait until it is idle, or run "
            "`farhand local stop`, which ends its running jobs and keeps all else"
        )
    names = sorted(each.name.decode(errors="replace") for each in workers)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return WrongFormat(
        f"Redis at {server} still has workers of an earlier release "
        f"({', '.join(names[:_MOST_NAMED])}{more}), and all machines of a fleet must run one "
        "version; stop each of them with SIGTERM, which lets its jobs finish, and upgrade it to "
        f"Farhand {__version__}. The data is then converted by itself"
    )
