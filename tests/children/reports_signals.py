"""Prints each signal that it gets, and exits with 42 on TERM. Real-time signals never merge."""

import signal
import sys

WATCHED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
WATCHED.add(signal.SIGRTMIN)

signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
print("armed", flush=True)
while True:
    number = signal.sigwait(WATCHED)
    print(number.name, flush=True)
    if number == signal.SIGTERM:
        sys.exit(42)
