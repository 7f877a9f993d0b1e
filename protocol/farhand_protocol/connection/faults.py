"""Sorts what can go wrong with Redis, and puts it into words."""

import re

from redis import exceptions

from farhand_protocol.connection.address import Address
from farhand_protocol.model.errors import CommandRefused, FarhandError, RedisFull, RedisUnavailable

CONNECTION_FAULTS = (exceptions.RedisError, OSError)

# A new connection loads the library of scripts if the server has lost it.
_TEMPORARY = re.compile(
    r"(LOADING|READONLY|UNBLOCKED|BUSY|MASTERDOWN|MISCONF|NOREPLICAS|ERR Function not found)\b"
)
_FULL = re.compile(r"OOM\b")


class DiskFull(RedisUnavailable, ConnectionError):
    """The local cluster's Redis cannot start. As a ConnectionError it makes callers retry."""


def is_temporary(message: str) -> bool:
    return bool(_TEMPORARY.match(message))


def is_login_fault(fault: Exception) -> bool:
    return isinstance(fault, exceptions.AuthenticationError | exceptions.NoPermissionError)


def refusal(address: Address, message: str) -> FarhandError:
    if _FULL.match(message):
        return RedisFull(
            f"Redis at {address} is full (maxmemory); "
            "remove jobs with `farhand rm`, or give it more memory"
        )
    return CommandRefused(f"Redis at {address} refused a command: {message}")


def unavailable(address: Address, fault: Exception) -> RedisUnavailable:
    match fault:
        case DiskFull():
            return RedisUnavailable(str(fault))
        case exceptions.AuthenticationError():
            return RedisUnavailable(
                f"Redis at {address} refused the login: wrong or missing password or user name"
            )
        case TimeoutError() | exceptions.TimeoutError():
            cause = "no answer in time"
        case exceptions.InvalidResponse():
            cause = "what answers there is not Redis"
        case exceptions.RedisError():
            code, text = fault.status_code or "", " ".join(str(fault).split())
            cause = text if text.startswith(code) else f"{code} {text}"
        case _:
            cause = str(fault)
    return RedisUnavailable(f"cannot reach Redis at {address}: {cause.rstrip('.')}")
