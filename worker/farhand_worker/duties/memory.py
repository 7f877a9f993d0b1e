"""Ends the jobs that use more memory than they may."""

import asyncio
import time
from contextlib import suppress

from farhand_worker.diagnosis.survey import Survey
from farhand_worker.job import outcomes
from farhand_worker.job.running import Running
from farhand_worker.lifecycle.active_jobs import ActiveJobs
from farhand_worker.process.proc_reader import ProcReader

_LOOK_EVERY = 0.1
# However many jobs have a limit, looking takes no more than this share of a core.
_MOST_EFFORT = 0.2


async def limit_memory(active: ActiveJobs) -> None:
    reader, efforts = ProcReader(), list[float]()

    async def check(execution: Running, limit: int, survey: Survey) -> None:
        subject = execution.subject

        def measure() -> tuple[int, bool]:
            began = time.thread_time()  # Not the time that passes: a read may hang.
            found = survey.measure_memory(subject, limit)
            efforts.append(time.thread_time() - began)
            return found

        with suppress(OSError):  # With no descriptor free, say. The next round tries again.
            rss, is_over_limit = await reader.read(execution, measure)
            execution.note_rss(rss)
            if is_over_limit:
                execution.expire(outcomes.outgrew(limit), grace=0)

    while True:
        await asyncio.sleep(_LOOK_EVERY)
        if (rest := sum(efforts) / _MOST_EFFORT - _LOOK_EVERY) > 0:
            await asyncio.sleep(rest)
        efforts.clear()
        survey = Survey()
        for execution in active.executions:
            if (limit := execution.spec.max_memory) and not reader.is_reading(execution):
                execution.owner.start_task(check(execution, limit, survey))
