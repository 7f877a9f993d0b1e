import signal

signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("armed", flush=True)
while True:
    signal.pause()
