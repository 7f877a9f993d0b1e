"""The worker's end of `farhand-askpass`. An answer is only ever in memory and in pub/sub."""

import asyncio
import os
import secrets
import shutil
import socket
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from farhand_protocol.errors import FarhandError
from farhand_protocol.keys import KEY
from farhand_protocol.names import new_id
from farhand_protocol.requests import Prompt, Secret
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.askpass.program import GRANTED, VARIABLE

_REPEAT_EVERY = 0.5
# Once someone has heard the prompt, they may be reconnecting.
_UNHEARD_REPEATS = 6
_LONGEST_PROMPT = 1000


class Desk:
    """`warn` tells the job's readers something."""

    def __init__(self, store: WorkerStore, job: str, warn: Callable[[str], None]) -> None:
        self._store = store
        self._job = job
        self._warn = warn
        self._token = secrets.token_hex(16).encode()
        self._turn = asyncio.Lock()
        self.prompt: str | None = None

    @contextmanager
    def open(self) -> Iterator[dict[bytes, bytes]]:
        """Give the variables that lead a job's programs here."""
        door, program = socket.create_server(("127.0.0.1", 0)), _find_program()
        serving = asyncio.create_task(self._serve(door))
        serving.add_done_callback(lambda _: door.close())
        try:
            yield {
                **dict.fromkeys([b"SUDO_ASKPASS", b"SSH_ASKPASS", b"GIT_ASKPASS"], program),
                b"SSH_ASKPASS_REQUIRE": b"force",
                VARIABLE.encode(): b"%d:%s" % (door.getsockname()[1], self._token),
            }
        finally:
            serving.cancel()

    async def _serve(self, door: socket.socket) -> None:
        # A copy, since the server closes its socket, but only if it gets to start.
        with closing(await asyncio.start_server(self._attend, sock=door.dup())):
            await asyncio.Event().wait()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        faults = OSError, EOFError, asyncio.LimitOverrunError, FarhandError
        with closing(writer), suppress(*faults):
            async with asyncio.timeout(10):
                token, text = await reader.readexactly(32), await reader.readuntil(b"\0")
            if secrets.compare_digest(token, self._token):
                async with self._turn:
                    shown = text[:-1].decode(errors="replace")[:_LONGEST_PROMPT]
                    if (value := await self._ask(Prompt(new_id(), shown), reader)) is not None:
                        writer.write(GRANTED + value)

    async def _ask(self, prompt: Prompt, asker: asyncio.StreamReader) -> bytes | None:
        answers: list[Secret] = []
        stirred = asyncio.Event()

        def hear(channel: str, message: bytes | None) -> None:
            with suppress(msgspec.DecodeError):
                if (
                    message
                    and (secret := msgspec.json.decode(message, type=Secret)).prompt == prompt.id
                ):
                    answers.append(secret)
            stirred.set()

        self.prompt, channel, chances = prompt.text, KEY["secret"] + self._job, 0
        self._store.listener.add(channel, hear)
        try:
            while not answers and not asker.at_eof():
                stirred.clear()
                if await self._store.prompt(self._job, prompt):
                    chances = _UNHEARD_REPEATS
                elif (chances := chances - 1) < 0:
                    self._warn("it asked for a password, and nobody was there to answer")
                    return None
                with suppress(TimeoutError):
                    await asyncio.wait_for(stirred.wait(), _REPEAT_EVERY)
            return answers[0].value if answers else None
        finally:
            self.prompt = None
            self._store.listener.discard(channel, hear)
            self._store.prompt(self._job, Prompt(prompt.id))


def _find_program() -> bytes:
    places = [os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = shutil.which("farhand-askpass", path=os.pathsep.join(filter(None, places)))
    return os.fsencode(os.path.abspath(found) if found else "farhand-askpass")
