"""Prints its job's id, each line that it reads in capitals, and its terminal's size on WINCH."""

import os
import signal


def show_size(number, frame):
    os.write(1, b"size=%dx%d\n" % tuple(os.get_terminal_size()))


signal.signal(signal.SIGWINCH, show_size)
os.write(1, f"job={os.environ['FARHAND_JOB_ID']}.\n".encode())
while line := os.read(0, 4096):
    os.write(1, line.upper())
