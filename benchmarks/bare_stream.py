"""A pipe's bytes through a Redis stream, and nothing else. One process writes, and one reads."""

import os
import subprocess
import sys

from redis import Redis

role, chunk_size, *argv = sys.argv[1:]
redis = Redis.from_url(os.environ["FARHAND_URL"], protocol=2)

if role == "write":
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as command:
        while chunk := command.stdout.read(int(chunk_size)):
            redis.xadd("bare", {"data": chunk})
    redis.xadd("bare", {"data": b""})
else:
    last, chunk = "0", True
    while chunk:
        [(_, entries)] = redis.xread({"bare": last}, count=16, block=0)
        for _, fields in entries:
            os.write(1, chunk := fields[b"data"])
        last = entries[-1][0]
        redis.xtrim("bare", minid=last, approximate=False)
    redis.delete("bare")
