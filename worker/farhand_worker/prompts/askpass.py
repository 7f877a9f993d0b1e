"""The worker's end of `farhand-askpass`. An answer is only ever in memory and in pub/sub."""

import asyncio
import os
import secrets
import shutil
import socket
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.spec import from_bytes
from farhand_protocol.store.worker import WorkerStore
from farhand_worker.prompts.askpass_helper import GRANTED, VARIABLE
from farhand_worker.prompts.questions import NobodyThere, ask
from farhand_worker.sandbox.access import Access

_LONGEST_PROMPT = 1000
# What askpass_helper.py does, for where the worker's Python is out of sight.
_IN_SANDBOX = rf"""#!/usr/bin/env bash
exec 3<>"/dev/tcp/127.0.0.1/${{{VARIABLE}%:*}}" || exit
printf '%s%s\0' "${{{VARIABLE}#*:}}" "${{*:-Password: }}" >&3
IFS= read -r -d '' answer <&3
[[ $answer == {GRANTED.decode()}* ]] && printf '%s\n' "${{answer:1}}"
"""


class AskpassServer:
    """`warn` adds a notice to the job's events. `hide` gets each answer, to mask it in probes."""

    def __init__(
        self,
        store: WorkerStore,
        job: str,
        warn: Callable[[str], None],
        hide: Callable[[str], None],
        mask: Callable[[str], str],
    ) -> None:
        self._mask = mask  # Git's prompt has the URL, and so any secret in that.
        self._hide = hide
        self._store = store
        self._job = job
        self._warn = warn
        self._token = secrets.token_hex(16).encode()
        self._lock = asyncio.Lock()
        self.prompt: str | None = None

    async def open(self, parts: ExitStack, sandbox: Access | None) -> dict[bytes, bytes]:
        """Serve until `parts` is closed. Returns the variables that lead a job's programs here."""
        if sandbox:
            program = sandbox.offer_program("askpass", _IN_SANDBOX)
            server = await sandbox.sandbox.keepers.listen(0)
        else:
            server, program = socket.create_server(("127.0.0.1", 0)), _find_program()
        serving = asyncio.create_task(self._serve(server))
        serving.add_done_callback(lambda _: server.close())
        parts.callback(serving.cancel)
        return {
            **dict.fromkeys([b"SUDO_ASKPASS", b"SSH_ASKPASS", b"GIT_ASKPASS"], program),
            b"SSH_ASKPASS_REQUIRE": b"force",
            VARIABLE.encode(): b"%d:%s" % (server.getsockname()[1], self._token),
        }

    async def _serve(self, server: socket.socket) -> None:
        # A copy, since the server closes its socket, but only if it gets to start.
        with closing(await asyncio.start_server(self._answer, sock=server.dup())):
            await asyncio.Event().wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        faults = OSError, EOFError, asyncio.LimitOverrunError, FarhandError
        with closing(writer), suppress(*faults):
            async with asyncio.timeout(10):
                token, text = await reader.readexactly(32), await reader.readuntil(b"\0")
            if secrets.compare_digest(token, self._token):
                async with self._lock:
                    shown = self._mask(text[:-1].decode(errors="replace"))[:_LONGEST_PROMPT]
                    self.prompt = shown
                    try:
                        value = await ask(self._store, "prompt", self._job, shown, reader.at_eof)
                    except NobodyThere:
                        return self._warn("it asked for a password, and nobody was there to answer")
                    finally:
                        self.prompt = None
                    if value is not None:
                        self._hide(from_bytes(value))
                        writer.write(GRANTED + value)
        return None


def _find_program() -> bytes:
    places = [os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = shutil.which("farhand-askpass", path=os.pathsep.join(filter(None, places)))
    return os.fsencode(os.path.abspath(found) if found else "farhand-askpass")
