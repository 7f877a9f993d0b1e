"""The program behind each helper: it imports the helper's module once, and forks for each order.

Python takes longer to start than most orders take. Only the child reads its order and takes the
job's rights, so nothing of one job is in the memory of the next one's helper.

The worker sends one byte with two descriptors, and then the order. The reply is one byte.
"""

import json
import os
import socket
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from farhand_protocol.model.errors import FarhandError
from farhand_worker.keeper.channel import Receiver
from farhand_worker.keeper.linux import become_subreaper
from farhand_worker.process.rights import take_jobs_rights

Work = Callable[[dict[str, Any]], dict[str, Any]]


# The replies after an order, which say whether every process that it started has gone.
NOTHING_LEFT, _MAY_HAVE_LEFT_SOME = b".", b"?"


def serve(work: Work) -> None:
    sees_orphans = become_subreaper()
    connection = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(connection, 1, 2)[1]:
        if not (child := os.fork()):
            try:
                _perform(work, connection, *descriptors)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        if os.waitpid(child, 0)[1]:
            return
        connection.send(NOTHING_LEFT if sees_orphans and _is_childless() else _MAY_HAVE_LEFT_SOME)


def _is_childless() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return True
    return False


def _perform(work: Work, connection: socket.socket, file: int, errors: int) -> None:
    """`file` becomes stdin and stdout. The report is the last line of `errors`, as JSON."""
    for source, target in ((file, 0), (file, 1), (errors, 2)):
        os.dup2(source, target)
    os.close(file)
    os.close(errors)
    with connection:
        receiver = Receiver(connection)
        while not receiver.messages:
            receiver.read()
    order, rights = receiver.messages.popleft()
    os.environb.update(rights)
    with open(0) as sys.stdin, open(1, "w") as sys.stdout:
        try:
            take_jobs_rights()
            report = work(json.loads(order))
            sys.stdout.flush()
        except FarhandError as error:
            report = {"error": str(error)}
        except OSError as error:
            report = {"error": error.strerror}
        print(json.dumps(report), file=sys.stderr)


if __name__ == "__main__":
    serve(import_module(sys.argv[1]).work)
