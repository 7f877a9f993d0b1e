"""The command line, with a worker that saves and retries every half second."""

from farhand.cli import main
from farhand_worker.workspaces.checkpoints import schedule

schedule.WHILE_RUNNING = schedule.RETRY_AFTER = 0.5
main()
