"""Looks up names for one proxy, in a few threads of its own.

A lookup cannot be cancelled. In the loop's executor, a sandbox's slow ones would hold up other
jobs, and the worker's exit.
"""

import asyncio
import socket
from contextlib import suppress
from threading import Thread

MOST_LOOKUPS = 4


class Resolver:
    def __init__(self) -> None:
        self._free_threads = asyncio.Semaphore(MOST_LOOKUPS)

    async def look_up(self, name: str) -> list[str]:
        """The name's addresses, best first. Raises OSError."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[list[str] | OSError] = loop.create_future()

        def finish(result: list[str] | OSError) -> None:
            self._free_threads.release()  # Only now, even if the caller gave up long ago.
            if not answer.done():
                answer.set_result(result)

        def work() -> None:
            result = _ask_system(name)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finish, result)

        await self._free_threads.acquire()
        try:
            Thread(target=work, name="proxy lookup", daemon=True).start()
        except RuntimeError as error:
            finish(OSError(str(error)))
        if isinstance(result := await answer, OSError):
            raise result
        return result


def _ask_system(name: str) -> list[str] | OSError:
    try:
        found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except OSError as error:
        return error
    return list(dict.fromkeys(str(address[0]) for *_, address in found))
