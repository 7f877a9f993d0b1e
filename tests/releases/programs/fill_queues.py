"""Queues jobs of several users, shapes and priorities, and prints their ids, flow by flow.

The jobs of one flow must start in the order that is printed. A release that has no scheduler
queues only plain and routed jobs.
"""

import json
import os

from farhand import Client

flows = {}
with Client() as fleet:

    def queue(flow, count, user="ann", **options):
        os.environ["FARHAND_USER"] = user
        flows[flow] = [job.id for job in fleet.map([["true"]] * count, **options)]

    queue("plain", 300)
    queue("routed", 5, on={"os": "linux"})
    queue("expiring", 2, queue_timeout="1h", on={"os": "linux", "worker": "p"})
    if hasattr(fleet, "limits"):
        queue("bob", 300, "bob")
        queue("routed bob", 5, "bob", on={"os": "linux"})
        queue("urgent", 5, priority=3)
        queue("cores", 300, cpus=1)
        queue("routed cores", 5, cpus=2, on={"os": "linux"}, queue_timeout="1h")
        queue("front", 3, "cy", front=True, cpus=1)
        queue("limited", 5, limits={"api": 1})
        queue("expanded", 2, "di", expand_env=True)
        queue("needing", 1, needs=flows["plain"][0])
        queue("dependent", 1, after=flows["cores"][0], cpus=1)
print(json.dumps(flows))
