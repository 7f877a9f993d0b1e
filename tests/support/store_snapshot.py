"""Everything that a Redis holds, as plain data, read in one round trip."""

import json

from farhand_protocol.keys import KEY

_DUMP = """
local READ = {string = {'GET'}, hash = {'HGETALL'}, set = {'SMEMBERS'}, list = {'LRANGE', 0, -1},
  zset = {'ZRANGE', 0, -1, 'WITHSCORES'}, stream = {'XRANGE', '-', '+'}}
local found = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  local kind = redis.call('TYPE', key).ok
  found[key] = {kind, redis.call(READ[kind][1], key, unpack(READ[kind], 2))}
end
return cjson.encode(found)
"""
_CONVERT = {
    "hash": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    "zset": lambda flat: dict(zip(flat[::2], map(float, flat[1::2]), strict=True)),
    "set": set,
}


class Snapshot(dict):
    """By key. A hash or a sorted set is a dict, a set is a set, and a list or a stream a list."""

    def __init__(self, redis):
        for key, (kind, value) in json.loads(redis.eval(_DUMP, 0)).items():
            self[key] = _CONVERT[kind](value) if kind in _CONVERT else value
        self.jobs = self.under(KEY["job"])

    def under(self, prefix):
        """The keys that have this prefix, by the rest of their names."""
        return {key.removeprefix(prefix): self[key] for key in self if key.startswith(prefix)}


def scheduler_keys(keys):
    """Those of `keys` that may exist only while jobs are queued or running."""
    prefixes = tuple(KEY[kind] for kind in ("room", "holders", "ready", "contested"))
    return sorted(key for key in keys if key.startswith(prefixes))
