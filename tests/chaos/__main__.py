"""`python -m tests.chaos`: the full run. Exits with 1 if a promise was broken."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from tests.chaos.run import run_chaos


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description="Run jobs under faults.")
    parser.add_argument("--jobs", type=int, default=5000, metavar="N", help="default: 5000")
    parser.add_argument("--seed", type=int, default=1, metavar="S", help="default: 1")
    options = parser.parse_args()
    if options.jobs < 0:
        parser.error("--jobs must not be negative")
    for name in [name for name in os.environ if name.startswith("FARHAND_")]:
        del os.environ[name]
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that the fleet is ended too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    folder = Path(tempfile.mkdtemp(prefix="farhand-chaos-"))
    print(f"working in {folder}, which is kept unless the run passes", flush=True)
    with redirect_stdout(None):  # A cluster prints its workers' logs, which are in the folder.
        report = run_chaos(folder, options.jobs, options.seed)
    print(report)
    if report.violations:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
