"""Connects, and kills itself as soon as Redis has taken a step of the migration."""

import os
import signal

from farhand import Client
from farhand_protocol.connection import address

call = address._call


async def call_and_die(*arguments):
    reply = await call(*arguments)
    if "SET" in arguments:
        os.kill(os.getpid(), signal.SIGKILL)
    return reply


address._call = call_and_die
with Client() as fleet:
    fleet.workers()
