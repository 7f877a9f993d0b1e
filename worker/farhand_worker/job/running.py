"""An attempt while it has processes: its clock, its probes and its heartbeats."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property

import msgspec

from farhand_protocol.model.entries import (
    HeartbeatEntry,
    NoticeEntry,
    Outcome,
    PausedEntry,
    ResumedEntry,
)
from farhand_protocol.model.probes import Probe
from farhand_protocol.model.requests import CheckLongLine, Examine, Order, Resize
from farhand_protocol.model.signals import signal_name
from farhand_protocol.model.spec import Spec
from farhand_worker.diagnosis.examiner import HANGS, Circumstances, Examiner, Look, look_at
from farhand_worker.diagnosis.survey import Subject, Survey
from farhand_worker.faults.owner import current_owner
from farhand_worker.job.timeouts import Timeouts
from farhand_worker.process.handle import Keeper
from farhand_worker.process.proc_reader import ProcReader
from farhand_worker.streams.output import OutputStream

Stop = Callable[[Outcome, float | None], None]
Reply = Callable[[str], None]

# A process that hangs on a dead file server can hang whoever looks at it.
_PROBE_TIMEOUT, _LAST_PROBE_TIMEOUT = 3.0, 1.0


class Running(ABC):
    """`stop` is called when a limit is passed, with the outcome and a grace."""

    keeper: Keeper
    is_over = False
    _paused = _expired = _has_been_stopped = False
    _peak_rss = 0
    _timeouts: Timeouts | None = None

    def __init__(
        self, spec: Spec, output: OutputStream, stop: Stop, secrets: Iterable[str]
    ) -> None:
        self.spec = spec
        self.owner = current_owner()
        self._output = output
        self._stop = stop
        self._secrets = secrets
        self._started = time.monotonic()
        if spec.timeout or spec.idle_timeout:
            self._timeouts = Timeouts(spec, output, self.expire)

    # Most jobs end before anyone looks at them, so these two are made on first use.
    @cached_property
    def _reader(self) -> ProcReader:
        return ProcReader()

    @cached_property
    def _examiner(self) -> Examiner:
        masked = self._output.masker.secrets if self._output.masker else ()
        return Examiner([*self._secrets, *map(os.fsdecode, masked)], self._started)

    @property
    @abstractmethod
    def subject(self) -> Subject: ...

    @abstractmethod
    def stop(self, grace: float | None) -> None: ...

    @property
    def question(self) -> str | None:
        """What it is asking a person, in words."""
        return None

    @property
    def has_all_input(self) -> bool:
        return False

    def note_input(self) -> None:
        """There is more in its input stream."""
        return

    def apply(self, order: Order, answer: Reply) -> None:
        async def answer_with_probe(window: float) -> None:
            answer(await self._probe(window, _PROBE_TIMEOUT) or "ended")

        match order:
            case Examine(window=window):
                self.owner.start_task(answer_with_probe(window))
            case Resize() | CheckLongLine():
                answer("no_terminal")
            case _:
                answer("unsupported")

    def expire(self, outcome: Outcome, grace: float | None = None) -> None:
        """End the job for passing a limit, after a last look at what it was doing."""

        async def look_and_stop() -> None:
            probe = await self._probe(0, _LAST_PROBE_TIMEOUT)
            self._has_been_stopped = True
            self._stop(msgspec.structs.replace(outcome, probe=probe), grace)

        if grace == 0 and self._has_been_stopped and not self.is_over:
            self.stop(0)  # It passed its memory limit while it was being stopped for a timeout.
        elif not self._expired and not self.is_over:
            self._expired = True
            self.owner.start_task(look_and_stop())

    def beat(self, look: Look) -> None:
        if self.is_over:
            return
        found = self._conclude(self._examiner.last, look, has_all_input=False)
        self._output.add_heartbeat(
            HeartbeatEntry(
                found.cpu_percent, found.rss, found.process_count, found.silent_for, found.activity
            )
        )

    def note_rss(self, rss: int) -> None:
        """A look has found this much in all its processes together."""
        self._peak_rss = max(self._peak_rss, rss)

    def on_pause(self, number: int, requested: bool) -> None:
        self._paused = True
        if self._timeouts:
            self._timeouts.pause()
        self._output.add_mark(PausedEntry(signal_name(number), requested))

    def on_resume(self) -> None:
        self._paused = False
        if self._timeouts:
            self._timeouts.resume()
        self._output.add_mark(ResumedEntry())

    def warn(self, message: str) -> None:
        self._output.add_mark(NoticeEntry(message))

    def _ask_keeper(self, verb: str, answer: Reply) -> None:
        """Answer only once Redis has stored the pause or resume, so that the status agrees."""
        self.keeper.ask((verb,), lambda text: self._output.after_marks(lambda: answer(text)))

    def _end(self) -> None:
        self.is_over = True
        if self._timeouts:
            self._timeouts.cancel()

    async def _look(self, timeout: float) -> Look:
        try:
            async with asyncio.timeout(timeout):
                return await look_at(self.subject, self._reader, "look", (Survey(), Survey()))
        except TimeoutError:
            return HANGS

    async def _probe(self, window: float, timeout: float) -> str | None:
        """As JSON. Without a window, CPU use is that since the last look."""
        before: Look = self._examiner.last
        has_all_input = self.has_all_input
        if window and (before := await self._look(timeout)) != HANGS:
            await asyncio.sleep(window)
        after = HANGS if before == HANGS else await self._look(timeout)
        if self.is_over:
            return None  # Its keeper may have another job by now.
        self._output.pipes.read_now()
        return msgspec.json.encode(self._conclude(before, after, has_all_input)).decode()

    def _conclude(self, before: Look, after: Look, has_all_input: bool) -> Probe:
        silent_for, output_bytes = self._output.silent_for, self._output.output_bytes
        known = Circumstances(self._paused, self.question, silent_for, output_bytes, has_all_input)
        probe = self._examiner.conclude(before, after, known)
        self.note_rss(probe.rss)
        return probe
