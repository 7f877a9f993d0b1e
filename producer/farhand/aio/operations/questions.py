"""Answers jobs' questions: for a password, or for an agent's permission."""

import asyncio
import inspect
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from farhand.aio.backend import Backend
from farhand.results.turn import OnPermission
from farhand.submission.keywords import OnAskpass
from farhand_protocol.keys import KEY
from farhand_protocol.model.answers import CANNOT_ASK
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.requests import Prompt, Secret, Topic
from farhand_protocol.model.spec import to_bytes
from farhand_protocol.model.status import Permission

log = logging.getLogger("farhand")


class Responder(NamedTuple):
    topic: Topic
    respond: Callable[[str], Awaitable[bytes | None]]
    on_error: bytes | None = None  # The answer if `respond` raises.


def for_passwords(on_askpass: OnAskpass | None) -> Responder | None:
    async def respond(prompt: str) -> bytes | None:
        answer = await _call_back(on_askpass, prompt)
        return None if answer is None else to_bytes(answer)

    return Responder("prompt", respond) if on_askpass else None


def for_permissions(on_permission: OnPermission | None) -> Responder | None:
    async def respond(request: str) -> bytes | None:
        # Nothing but True: the string "deny" is true too.
        return (
            b""
            if await _call_back(on_permission, Permission(**json.loads(request))) is True
            else None
        )

    return Responder("permission", respond, CANNOT_ASK) if on_permission else None


async def _cannot_ask(request: str) -> bytes:
    return CANNOT_ASK


# For a caller who waits for a turn and cannot answer its questions. Without it both would wait.
NOBODY_TO_ASK = Responder("permission", _cannot_ask)


@asynccontextmanager
async def answering(
    backend: Backend, job_ids: Iterable[str], responder: Responder | None
) -> AsyncIterator[None]:
    """Enters once the subscriptions stand, since a question that nobody hears fails at once."""
    answerers = [_Answerer(backend, job_id, responder) for job_id in job_ids] if responder else []
    try:
        for answerer in answerers:
            while not answerer.subscribed.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(answerer.subscribed.wait(), 1)
                    break
                await backend.store.statuses([])  # Raises if Redis cannot be reached.
        yield
    finally:
        if answerers:
            await asyncio.gather(*(answerer.close() for answerer in answerers))


async def _call_back(callback: Any, argument: object) -> Any:
    """A plain function gets a thread, since it may block."""
    if inspect.iscoroutinefunction(callback):
        return await callback(argument)
    result = await asyncio.to_thread(callback, argument)
    return await result if inspect.isawaitable(result) else result


class _Answerer:
    def __init__(self, backend: Backend, job_id: str, responder: Responder) -> None:
        self._store = backend.store
        self._job_id = job_id
        self._channel = KEY[responder.topic] + job_id
        self._responder = responder
        self._prompt_id = ""
        self._secret: Secret | None = None
        self._asking: asyncio.Task[None] | None = None
        self.subscribed = asyncio.Event()
        self._store.subscriptions.add(self._channel, self._hear)

    async def close(self) -> None:
        self._store.subscriptions.discard(self._channel, self._hear, at_once=True)
        if self._asking:
            self._asking.cancel()
            await asyncio.wait([self._asking])

    def _hear(self, channel: str, message: bytes | None) -> None:
        if message is None:
            return self.subscribed.set()
        try:
            prompt = msgspec.json.decode(message, type=Prompt)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
        if prompt.id == self._prompt_id and prompt.text is not None:
            return self._send()  # Our answer may have been lost.
        earlier, self._prompt_id, self._secret = self._asking, prompt.id, None
        if earlier:
            earlier.cancel()
        if prompt.text is not None:
            self._asking = asyncio.create_task(self._ask(prompt.text, earlier))
        return None

    async def _ask(self, text: str, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        value = self._responder.on_error
        try:
            value = await self._responder.respond(text)
        except Exception as error:  # Its message may hold the secret.
            log.warning(
                "job %s: the callback for its question failed with %s",
                self._job_id,
                type(error).__name__,
            )
        self._secret = Secret(self._prompt_id, value)
        self._send()

    def _send(self) -> None:
        if self._secret:
            with suppress(FarhandError):
                self._store.send_secret(self._job_id, self._secret)
