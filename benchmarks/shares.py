"""Which process spends the CPU time of a short job, and of a shell's turn."""

import time
from collections.abc import Callable

from benchmarks.peers import JOBS, SLOTS, jobs_a_second
from benchmarks.queues import Farhand
from benchmarks.rig import Rig, cpu_seconds, show


def cpu_shares() -> None:
    def spent() -> dict[str, float]:
        helpers = farhand.worker.children(recursive=True)
        reaped = (each.cpu_times() for each in helpers)
        return {
            "client": time.process_time(),
            "Redis": cpu_seconds(rig.server),
            "worker": cpu_seconds(farhand.worker),
            "keepers and bash": sum(map(cpu_seconds, helpers)),
            "the commands": sum(each.children_user + each.children_system for each in reaped),
        }

    def report(title: str, work: Callable[[], object]) -> None:
        before = spent()
        work()
        show(
            title, "µs", {name: 1e6 * (now - before[name]) / JOBS for name, now in spent().items()}
        )

    with Rig() as rig:
        farhand = Farhand(rig, SLOTS)
        jobs_a_second(farhand, 100)
        report("CPU time for each /bin/true", lambda: jobs_a_second(farhand))
        (shell := farhand.fleet.shell("shell")).run("true")
        report("CPU time for each shell turn", lambda: [shell.run("echo hi") for _ in range(JOBS)])
        shell.close()
