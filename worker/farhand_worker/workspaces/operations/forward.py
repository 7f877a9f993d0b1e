"""Relays all the connections of one forward to a port of this machine's loopback.

It first sends None. The client then sends `open` for each connection, and the answer is `opened`,
or `refused` with the cause. The other messages are in the protocol's `connection/multiplexing.py`.
"""

import asyncio
import os
import resource
import socket
from contextlib import suppress
from threading import Thread

from farhand_protocol.connection.multiplexing import Stream, Value, prepare
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home


def run(home: Home, channel: Channel, port: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Each connection takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    relay, loop = _Relay(channel, port), asyncio.new_event_loop()
    channel.send(None)
    Thread(target=loop.run_forever, daemon=True).start()
    while True:  # Until it is killed.
        loop.call_soon_threadsafe(relay.deliver, *channel.receive())


class _Relay:
    def __init__(self, channel: Channel, port: int) -> None:
        self._send, self._port = channel.send, port
        self._streams: dict[int, Stream] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def deliver(self, number: int, kind: str, value: Value) -> None:
        if kind == "open":
            self._streams[number] = Stream(number, self._send)
            self._tasks.add(task := asyncio.create_task(self._serve(number)))
            task.add_done_callback(self._tasks.discard)
        elif stream := self._streams.get(number):  # Otherwise it crossed the connection's end.
            stream.deliver(kind, value)

    async def _serve(self, number: int) -> None:
        try:
            peer = await _connect(self._port)
        except OSError as error:
            self._send((number, "refused", os.strerror(error.errno or 0)))
        else:
            with peer:
                self._send((number, "opened", None))
                await self._streams[number].carry(peer)
        finally:
            del self._streams[number]


async def _connect(port: int) -> socket.socket:
    try:
        return await _dial(socket.AF_INET, "127.0.0.1", port)
    except OSError:
        with suppress(OSError):  # A server on `localhost` may have only this.
            return await _dial(socket.AF_INET6, "::1", port)
        raise


async def _dial(family: int, address: str, port: int) -> socket.socket:
    # By number: a name's lookup imports a codec, which the jobs' user may not be allowed to read.
    prepare(peer := socket.socket(family))
    try:
        await asyncio.get_running_loop().sock_connect(peer, (address, port))
    except OSError:
        peer.close()
        raise
    return peer
