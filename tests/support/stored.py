"""All that a Redis holds, to search for what must not be in it."""

import contextlib
import zlib

import zstandard

_READ = {
    b"string": ["GET"],
    b"hash": ["HGETALL"],
    b"list": ["LRANGE", 0, -1],
    b"set": ["SMEMBERS"],
    b"zset": ["ZRANGE", 0, -1],
    b"stream": ["XRANGE", "-", "+"],
}


def everything_in(redis):
    """Every key and value, with archives' chunks and jobs' specs unpacked."""
    found = []
    for key in redis.scan_iter(count=1000):
        if read := _READ.get(redis.type(key)):
            found += _unpacked([key, redis.execute_command(read[0], key, *read[1:])])
    return b"\n".join(found)


def _unpacked(value):
    if isinstance(value, bytes):
        yield value
        for unpack in (zlib.decompress, zstandard.ZstdDecompressor().decompressobj().decompress):
            with contextlib.suppress(zlib.error, zstandard.ZstdError):
                yield unpack(value)
    elif isinstance(value, dict | list | set | tuple):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _unpacked(each)
