"""Leaves jobs of every kind behind, and prints the status of each that has a name.

Those that have yet to end wait for the file `gate` in the current folder.
"""

import json
import os
from pathlib import Path

from farhand import Client, Output

here = Path.cwd()
Path("tree").mkdir()
Path("tree/data").write_text("synced\n")

with Client() as fleet:
    fleet.run("echo out; echo err >&2", name="succeeded", tags={"a": "b"}, idempotency_key="once")
    fleet.run('echo $FARHAND_ATTEMPT; [ "$FARHAND_ATTEMPT" != 1 ]', name="failed")
    fleet.run("cp data copy; cat data", name="collected", sync="tree", collect="copy")
    fleet.shell("shell").run("word=kept")
    fleet.session("agent", json.loads(os.environ["AGENT"]), cwd=here).ask("hello", name="turn")

    limited = {"limits": {"pair": 2}} if hasattr(fleet, "limits") else {}
    gated = f"echo before; until [ -e '{here}/gate' ]; do sleep 0.05; done; echo after"
    for name, retries in [("running", 0), ("retried", 1)]:
        job = fleet.submit(gated, name=name, retries=retries, **limited)
        next(event for event in job.events(follow=True) if isinstance(event, Output))

    # No worker serves this queue yet.
    queued = fleet.submit("echo $WORD", name="queued", queue="later", env={"WORD": "é"})
    fleet.submit("echo child", name="dependent", after=queued)
    fleet.submit("echo never", name="delayed", delay="1h")
    fleet.submit("cat data", name="synced", queue="later", sync="tree", collect="data")
    fleet.submit("cat", name="fed", queue="later", stdin=True).write("early\n")
    if hasattr(fleet, "limits"):  # The first release has no scheduler.
        fleet.submit("echo core", name="sized", queue="later", cpus=0.5, limits={"api": 1})
        fleet.submit("cat copy", name="needing", queue="later", needs="collected")
        fleet.submit("echo held", name="held", queue="later", memory="1M").update(hold=True)
    with fleet.batch(
        "echo {}", list("abc"), concurrency=1, queue="later", tags={"batch": "b"}
    ) as batch:
        batch.detach()

    print(json.dumps({job.name: job.to_dict() for job in fleet.jobs() if job.name}))
