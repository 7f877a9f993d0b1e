"""Answers jobs' questions for a password."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

import msgspec

from farhand.aio.backend import Backend
from farhand.options import OnAskpass
from farhand_protocol.errors import FarhandError
from farhand_protocol.keys import KEY
from farhand_protocol.requests import Prompt, Secret
from farhand_protocol.spec import to_bytes

log = logging.getLogger("farhand")


@asynccontextmanager
async def answering(
    backend: Backend, job_ids: Iterable[str], on_askpass: OnAskpass | None
) -> AsyncIterator[None]:
    """Enters once the subscriptions stand, since a prompt that nobody hears fails at once."""
    answerers = [_Answerer(backend, job_id, on_askpass) for job_id in job_ids] if on_askpass else []
    try:
        for answerer in answerers:
            while not answerer.subscribed.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(answerer.subscribed.wait(), 1)
                    break
                await backend.store.statuses([])  # Raises if Redis cannot be reached.
        yield
    finally:
        await asyncio.gather(*(answerer.close() for answerer in answerers))


async def call_back(callback: Callable[[str], object], argument: str) -> object:
    """A plain function gets a thread, since it may block."""
    if inspect.iscoroutinefunction(callback):
        return await callback(argument)
    result = await asyncio.to_thread(callback, argument)
    return await result if inspect.isawaitable(result) else result


class _Answerer:
    def __init__(self, backend: Backend, job_id: str, on_askpass: OnAskpass) -> None:
        self._store = backend.store
        self._job_id = job_id
        self._on_askpass = on_askpass
        self._prompt_id = ""
        self._secret: Secret | None = None
        self._asking: asyncio.Task[None] | None = None
        self.subscribed = asyncio.Event()
        self._store.listener.add(KEY["prompt"] + job_id, self._hear)

    async def close(self) -> None:
        self._store.listener.discard(KEY["prompt"] + self._job_id, self._hear, at_once=True)
        if self._asking:
            self._asking.cancel()
            await asyncio.wait([self._asking])

    def _hear(self, channel: str, message: bytes | None) -> None:
        if message is None:
            return self.subscribed.set()
        try:
            prompt = msgspec.json.decode(message, type=Prompt)
        except msgspec.DecodeError:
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
        value = None
        try:
            if (answer := await call_back(self._on_askpass, text)) is not None:
                value = to_bytes(answer)  # type: ignore[arg-type]
        except Exception as error:  # Its message may hold the secret.
            log.warning("job %s: on_askpass failed with %s", self._job_id, type(error).__name__)
        self._secret = Secret(self._prompt_id, value)
        self._send()

    def _send(self) -> None:
        if self._secret:
            with suppress(FarhandError):
                self._store.send_secret(self._job_id, self._secret)
