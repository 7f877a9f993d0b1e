"""Copies a kept archive to stdout, as the command of the job by which `get` fetches it."""

import shutil
import sys

from farhand_worker.process.rights import take_jobs_rights

if __name__ == "__main__":
    with open(sys.argv[1], "rb") as archive:  # Only the worker's user may open it.
        take_jobs_rights()
        shutil.copyfileobj(archive, sys.stdout.buffer)
