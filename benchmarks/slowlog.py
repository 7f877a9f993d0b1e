"""Finds the command for which Redis served nobody else the longest."""

from redis import Redis

_KEPT = 10**5


def watch(redis: Redis) -> None:
    redis.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", _KEPT)
    redis.slowlog_reset()


def longest(redis: Redis) -> tuple[float, str]:
    """Since `watch`: its milliseconds, and the name of its script or command."""
    entries = redis.slowlog_get(_KEPT)
    if not entries:
        return 1, "none over 1 ms"
    entry = max(entries, key=lambda each: each["duration"])
    command, *words = entry["command"].decode(errors="replace").split()
    return entry["duration"] / 1000, words[2] if command == "FCALL" else command
