import asyncio
import uuid
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
from farhand_worker.sandbox.holder import Holder
from farhand_worker.sandbox.layout import Layout

from farhand_worker.sandbox.trial import find_bubblewrap
from tests.support.waiting import is_alive, until


def test_one_that_is_given_up_as_it_starts_leaves_no_process():
    marker = uuid.uuid4().hex

    async def give_up():
        with closing(Layout([])) as layout:
            layout.arguments += ["--setenv", "MARKER", marker]
            holder = Holder(SimpleNamespace(holders=set()), None)
            opening = asyncio.create_task(holder.open(find_bubblewrap(), layout))
            await asyncio.sleep(0)
            opening.cancel()
            with suppress(asyncio.CancelledError):
                await opening
            await holder.close()

    def left():
        found = psutil.process_iter(["cmdline"])
        return [each for each in found if marker in (each.info["cmdline"] or ()) and is_alive(each)]

    for _ in range(5):
        asyncio.run(give_up())
    try:
        until(lambda: not left(), timeout=10)
    finally:
        for each in left():
            each.kill()
