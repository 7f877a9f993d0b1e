"""A process that keeps changing its pid and session, beside one that stays."""

import os
import signal
import time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    for _ in range(5000):
        if os.fork():
            os._exit(0)
        os.setsid()
        time.sleep(0.005)
    os._exit(0)
print("armed", flush=True)
time.sleep(300)
