"""Asks Redis Sentinels which server is the primary."""

import asyncio
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.utils import str_if_bytes

_TIMEOUT = 1.0


class Sentinels:
    def __init__(
        self, service: str, endpoints: list[tuple[str, int]], options: dict[str, Any]
    ) -> None:
        self._service = service
        self._endpoints = endpoints
        self._options: dict[str, Any] = options | {"protocol": 2, "retry": Retry(NoBackoff(), 0)}

    def __str__(self) -> str:
        endpoints = ",".join(f"{host}:{port}" for host, port in self._endpoints)
        return f"{endpoints}/{self._service}"

    async def find_primary(self) -> dict[str, Any]:
        """Return its `host` and `port`. Whoever connects checks that it still is the primary."""
        cause = ""
        for host, port in tuple(self._endpoints):
            try:
                primary = await self._ask(host, port)
            except exceptions.AuthenticationError:
                cause = "a Sentinel refused the login (sentinel_password)"
            except (exceptions.RedisError, OSError) as error:
                cause = cause or f"no Sentinel answers: {str(error) or 'no answer in time'}"
            else:
                if primary:
                    # The one that answers is asked first next time.
                    self._endpoints.sort(key=lambda endpoint: endpoint != (host, port))
                    return {"host": str_if_bytes(primary[0]), "port": primary[1]}
                cause = "the Sentinels know no such service"
        raise exceptions.ConnectionError(cause)

    async def _ask(self, host: str, port: int) -> Any:
        async with asyncio.timeout(_TIMEOUT), Redis(host=host, port=port, **self._options) as asked:
            return await asked.sentinel_get_master_addr_by_name(
                self._service, return_responses=True
            )
