"""Sends a pipe or a file to the job's stdin."""

import os
import stat

from farhand import FarhandError, JobNotFound, RequestRefused
from farhand.cli.foreground.context import Context
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import STDIN
from farhand.submission.own_stdin import ReadAhead


def has_piped_input() -> bool:
    """Whether stdin is anything but a terminal or /dev/null."""
    found = os.fstat(STDIN)
    is_null = stat.S_ISCHR(found.st_mode) and found.st_rdev == os.stat(os.devnull).st_rdev
    return not (is_null or os.isatty(STDIN))


async def send_piped_input(context: Context, *, then_close: bool) -> None:
    stdin = ReadAhead()
    try:
        while data := await stdin.take():
            await context.job.write(data)
        if then_close:
            await context.job.close_stdin()
    except RequestRefused:
        # The job reads no more, so whoever writes to us should get SIGPIPE.
        with open(os.devnull) as null:
            os.dup2(null.fileno(), STDIN)
    except JobNotFound:
        pass  # The reader of its output says so.
    except FarhandError as error:
        context.leave(OWN_FAILURE, str(error))
