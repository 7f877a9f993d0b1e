"""Where Redis is, and how to open a connection that Farhand can use."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection

from farhand_protocol import keys
from farhand_protocol.connection.transport import Argument, as_command
from farhand_protocol.connection.url import read_url
from farhand_protocol.model.errors import FarhandError, InvalidInput, RedisFull
from farhand_protocol.model.sequences import pairs
from farhand_protocol.model.units import KIB
from farhand_protocol.scripts import Step, library

CONNECT_TIMEOUT = 3.0
_STEP_TIMEOUT = 30.0
OLDEST_SERVER = (7, 0)

_OWN_OPTIONS = {
    # Pipelines time whole exchanges and replay commands themselves.
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "retry_on_timeout": False,
    "retry_on_error": (),
    "health_check_interval": 0,
    "protocol": 2,
    "decode_responses": False,
    "socket_read_size": 64 * KIB,
    "driver_info": None,
}


class Address:
    """`revive` starts the local cluster's Redis. It is awaited first, and if nothing answers."""

    def __init__(self, url: str, revive: Callable[[], Awaitable[None]] | None = None) -> None:
        options, self._sentinels = read_url(url)
        self._options: dict[str, Any] = options | _OWN_OPTIONS
        self._connection_class = self._options.pop("connection_class")
        self._revive = revive
        self.has_answered = False
        self._migrating = asyncio.Lock()
        try:
            self._connection_class(**self._options)
        except TypeError as error:
            option = str(error).rpartition(" ")[2]
            raise InvalidInput(
                f"the Redis URL has an option that its scheme lacks: {option}"
            ) from None
        except (ValueError, exceptions.RedisError):
            raise InvalidInput("the Redis URL has an option with a wrong value") from None

    @property
    def socket_path(self) -> str | None:
        return self._options.get("path")

    def __str__(self) -> str:
        if self._sentinels:
            return str(self._sentinels)
        options = self._options
        return options.get("path") or f"{options['host']}:{options.get('port', 6379)}"

    async def connect(self) -> AbstractConnection:
        if self._revive is None:
            return await self._open()
        if self.has_answered:
            try:
                return await self._open()
            except exceptions.ConnectionError:
                pass
        await self._revive()
        self.has_answered = True
        return await self._open()

    @property
    def needs_confirming(self) -> bool:
        return self._sentinels is not None

    async def confirm(self, connection: AbstractConnection) -> None:
        """Raise if the connection no longer leads to the primary."""
        if not (self._sentinels and isinstance(connection, Connection)):
            return
        if not await self._sentinels.is_primary((connection.host, connection.port)):
            raise exceptions.ConnectionError("the Sentinels have chosen another primary")

    async def _open(self) -> AbstractConnection:
        if not self._sentinels:
            return await self._open_with(self._options)
        faults: list[Exception] = []
        async with aclosing(self._sentinels.primaries()) as primaries:
            async for host, port in primaries:
                try:
                    return await self._open_with(self._options | {"host": host, "port": port})
                except (exceptions.RedisError, OSError) as fault:
                    faults.append(fault)
        raise faults[0]

    async def _open_with(self, options: dict[str, Any]) -> AbstractConnection:
        connection: AbstractConnection = self._connection_class(**options)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await connection.connect()  # type: ignore[no-untyped-call]
                stored_format, has_library = await self._check_server(connection)
            if not has_library:
                await self._load_library(connection)
            if stored_format not in (None, b"%d" % keys.FORMAT_VERSION):
                await self._migrate(connection)
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    async def _load_library(self, connection: AbstractConnection) -> None:
        try:
            await _call(connection, "FUNCTION", "LOAD", "REPLACE", library().source)
        except exceptions.OutOfMemoryError:
            raise RedisFull(
                f"Redis at {self} is full (maxmemory), and cannot load Farhand's functions; "
                "give it more memory"
            ) from None

    async def _migrate(self, connection: AbstractConnection) -> None:
        from farhand_protocol.migration import migrate  # Seldom needed.

        async with self._migrating:
            is_local = self._revive is not None
            await migrate(partial(_call, connection), str(self), is_local=is_local)

    async def _greet(self, connection: AbstractConnection) -> tuple[dict[bytes, bytes], list[Any]]:
        """Return what the server says of itself, its storage format, and an empty call's reply."""
        commands: list[Step] = [
            ("HELLO", 2),
            ("GET", keys.KEY["format"]),
            ("FCALL", library().function, 0),
        ]
        await connection.send_packed_command(connection.pack_commands(commands))
        hello, *replies = [await _read_reply_or_error(connection) for _ in commands]
        if not isinstance(hello, Exception):
            return dict(pairs(hello)), replies
        if "unknown command" not in str(hello):
            raise hello
        return await self._read_info(connection), replies

    async def _read_info(self, connection: AbstractConnection) -> dict[bytes, bytes]:
        """What HELLO would say, from a server that is too old for it or has it disabled."""
        await connection.send_command("INFO")
        try:
            info = dict(re.findall(rb"(\w+):(\S*)", await connection.read_response()))
        except exceptions.ResponseError:
            raise FarhandError(
                f"the server at {self} allows neither HELLO nor INFO; Farhand needs one of them "
                "to see that it is a primary, and Redis 7.0 or later"
            ) from None
        return {
            b"version": info.get(b"redis_version", b""),
            b"mode": info.get(b"redis_mode") or info.get(b"server_mode", b"standalone"),
            b"role": info.get(b"role", b"master"),
        }

    async def _check_server(self, connection: AbstractConnection) -> tuple[bytes | None, bool]:
        """Raise if it cannot be used. Return its storage format, and whether it has our scripts."""
        server, (stored, called) = await self._greet(connection)
        self.has_answered = True
        if tuple(map(int, re.findall(rb"\d+", server.get(b"version", b"")))) < OLDEST_SERVER:
            raise FarhandError(f"the server at {self} is too old: Farhand needs Redis 7.0 or later")
        if server[b"mode"] == b"sentinel":
            raise FarhandError(f"the server at {self} is a Sentinel; use a redis+sentinel:// URL")
        if server[b"mode"] != b"standalone":
            raise FarhandError(
                f"the server at {self} is part of a cluster; "
                "Farhand needs a single primary, and does not support Redis Cluster"
            )
        if server[b"role"] != b"master":
            raise exceptions.ConnectionError("it is a read-only replica")
        if isinstance(stored, Exception):
            raise stored
        if isinstance(called, exceptions.NoPermissionError):
            raise FarhandError(
                f"the Redis user at {self} may not call functions; give it the rights that the "
                f"manual lists, with +fcall and +function|load ({called})"
            )
        return stored, "Function not found" not in str(called)


async def _read_reply_or_error(connection: AbstractConnection) -> Any:
    try:
        return await connection.read_response()
    except exceptions.ResponseError as error:
        return error


async def _call(connection: AbstractConnection, *command: Argument) -> Any:
    async with asyncio.timeout(_STEP_TIMEOUT):
        await connection.send_command(*as_command(command))
        return await connection.read_response()
