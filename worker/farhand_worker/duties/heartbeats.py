"""Measures the running jobs."""

import asyncio

from farhand_protocol.model.sequences import pages
from farhand_worker.diagnosis.examiner import HANGS, look_at
from farhand_worker.diagnosis.survey import Survey
from farhand_worker.job.running import Running
from farhand_worker.lifecycle.active_jobs import ActiveJobs
from farhand_worker.process.proc_reader import ProcReader

# So many at a time, so that no heartbeat is old when it is sent, and the loop is never long away.
_GROUP = 25
# After this the next group goes ahead, and a look that is not over sends its heartbeat late.
_WAIT_FOR_GROUP = 0.5


async def send_heartbeats(active: ActiveJobs, every: float) -> None:
    reader = ProcReader()
    while True:
        await asyncio.sleep(every)
        running = active.executions
        for group in pages(running, _GROUP):
            surveys, looks = (Survey(), Survey()), []
            for execution in group:
                if reader.is_reading(execution):
                    execution.owner.call(execution.beat, HANGS)
                else:
                    looks.append(execution.owner.start_task(_measure(execution, reader, surveys)))
            if looks:
                await asyncio.wait(looks, timeout=_WAIT_FOR_GROUP)


async def _measure(execution: Running, reader: ProcReader, surveys: tuple[Survey, Survey]) -> None:
    execution.beat(await look_at(execution.subject, reader, execution, surveys))
