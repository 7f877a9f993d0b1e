"""Gets a command past the limits on one argument and one job, by storing it in the workspace."""

import hashlib
import os
import re
import shlex
from io import BytesIO

from farhand.aio.backend import Backend
from farhand.aio.workspaces.channel import operation
from farhand.submission.options import Command
from farhand_protocol.model.errors import FarhandError, InvalidInput
from farhand_protocol.model.names import new_id
from farhand_protocol.model.spec import WORD_LIMIT, from_word, to_bytes

_SHELLS = (b"sh", b"bash", b"dash", b"zsh")


def check_shell_text(text: str, what: str) -> bytes:
    if b"\0" in (raw := to_bytes(from_word(text, what))):
        raise InvalidInput(f"{what} holds a NUL byte, which no process can be given")
    return raw


async def shorten(
    backend: Backend, workspace: str, command: Command, *, once: bool, run_as: str | None = None
) -> Command:
    """A command that does the same. If it runs only `once`, the stored text deletes itself."""
    if isinstance(command, str):
        text = check_shell_text(command, "the shell text")
        return (
            command
            if len(text) < WORD_LIMIT
            else await _store(backend, workspace, text, once, run_as)
        )
    if not isinstance(command, list | tuple):
        return command
    words = [to_bytes(from_word(word, "an argument")) for word in command]
    if sum(map(len, words)) < WORD_LIMIT or any(b"\0" in word for word in words):
        return command
    if _ends_in_shell_text(words):
        return [*command[:-1], await _store(backend, workspace, words[-1], once, run_as)]
    if max(map(len, words)) >= WORD_LIMIT:
        return command  # No process can be given that, and submitting it says so.
    quoted = shlex.join(word.decode("latin-1") for word in words).encode("latin-1")
    return await _store(backend, workspace, b"exec " + quoted, once, run_as)


def _ends_in_shell_text(words: list[bytes]) -> bool:
    """As in `bash -lc TEXT`."""
    program, *flags = words[:-1] or [b""]
    are_flags = all(flag.startswith(b"-") for flag in flags)
    takes_text = bool(flags and re.fullmatch(rb"-[a-z]*c[a-z]*", flags[-1]))
    return os.path.basename(program) in _SHELLS and are_flags and takes_text


async def _store(
    backend: Backend, workspace: str, text: bytes, once: bool, run_as: str | None
) -> str:
    name = new_id() if once else hashlib.sha256(text + to_bytes(run_as or "")).hexdigest()
    async with operation(
        backend, workspace, "store_script", run_as, script=name, once=once
    ) as channel:
        await channel.send_file(BytesIO(text))
        short = await channel.receive()
    if not isinstance(short, bytes):
        raise FarhandError(f"workspace {workspace}: its worker's answer is damaged")
    return os.fsdecode(short)
