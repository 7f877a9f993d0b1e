"""Runs a command, says how it is going, and kills it once it is stuck for good.

Usage: python watchdog.py SECONDS CMD [ARG]...

Silence alone proves nothing: a compiler may be busy for minutes without a word.
"""

import sys

from farhand import Client

# Nobody is going to type, or to release a lock that a job's own threads hold.
STUCK = {"waiting_for_input", "waiting_on_lock"}
STRIKES = 3


def supervise(every: float, command: list[str]) -> int:
    # If this script dies, the scope's lease ends the job.
    with Client() as fleet, fleet.scope() as scope:
        job, strikes = scope.submit(command, stdin=True), 0
        for report in job.watch(every):
            print(report.output, end="", flush=True)
            print(f"watchdog: {report.summary}", file=sys.stderr)
            strikes = strikes + 1 if report.activity in STUCK and not report.output else 0
            if strikes == STRIKES:
                print("watchdog: it is stuck; killing it", file=sys.stderr)
                job.kill()
        return 0 if job.status().state == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(supervise(float(sys.argv[1]), sys.argv[2:]))
