"""The nursery: forks a keeper for each socket that the worker sends it.

Arguments: the descriptor of its own socket, the soft limit on open files that jobs get, and
`portable` or `linux`.
"""

import gc
import os
import resource
import signal
import socket
import sys
import traceback


def main() -> None:
    # Last on the path, so that nothing installed beside Farhand shadows the standard library.
    sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    from farhand_worker.process.keeper.serve import serve

    worker = socket.socket(fileno=int(sys.argv[1]))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]), hard_limit))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the keepers.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # It ends when the worker does, and no sooner.
    gc.freeze()  # A collection would touch, and so copy, every page that the keepers share.

    while True:
        message, descriptors, _, _ = socket.recv_fds(worker, 1, 1)
        if not message:
            return
        for descriptor in descriptors:
            if _fork() == 0:
                try:
                    worker.close()
                    serve(socket.socket(fileno=descriptor), portable=sys.argv[3] == "portable")
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            os.close(descriptor)


def _fork() -> int | None:
    try:
        return os.fork()
    except OSError as error:
        print(f"farhand: cannot fork a keeper: {error.strerror}", file=sys.stderr)
        return None  # The worker sees the socket close.


if __name__ == "__main__":
    main()
