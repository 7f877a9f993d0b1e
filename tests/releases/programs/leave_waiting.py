"""On a fleet whose worker has one slot and one seat, leaves work that waits for each of them.

It prints the jobs' ids. Each of them succeeds once the folder in its argument has a file `go`.
"""

import json
import sys
import time

from farhand import Client

GATE = f"until test -e {sys.argv[1]}/go; do sleep 0.05; done"

with Client() as fleet:
    limited = {"limits": {"api": 1}} if hasattr(fleet, "limits") else {}
    running = [fleet.submit(GATE, **limited), fleet.shell("busy").submit(GATE)]
    while any(job.status().state != "running" for job in running):
        time.sleep(0.05)
    queued = fleet.submit("true", **limited)
    waiting = {
        "queued": queued,
        "turn": fleet.shell("seatless").submit("true"),
        "limited turn": fleet.shell("limited", **limited).submit("true"),
        "dependant": fleet.submit("true", after=queued.id),
        "dependant of a running job": fleet.submit("true", after=running[0].id),
    }
print(json.dumps({name: job.id for name, job in waiting.items()}))
