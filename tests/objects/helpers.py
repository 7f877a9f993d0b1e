"""Archives for a test to send by itself, and what a fleet with a store must keep true."""

import asyncio
import hashlib
import os
from contextlib import asynccontextmanager

import zstandard

from farhand_protocol.archive.chunks import archive_id
from farhand_protocol.connection.address import Address
from farhand_protocol.keys import KEY
from farhand_protocol.store.client import ClientStore
from tests.support.waiting import until


class Pieces:
    def __init__(self, pieces):
        self.frames = {hashlib.sha256(it).hexdigest(): zstandard.compress(it) for it in pieces}
        self.digests = [hashlib.sha256(each).hexdigest() for each in pieces]
        self.id = archive_id(self.digests)
        self.upload_id = f"{self.id}:{os.urandom(8).hex()}"
        self.read = self.frames.__getitem__


@asynccontextmanager
async def opened(url):
    store = ClientStore(Address(url))
    try:
        yield store
    finally:
        await store.close()


def with_store(cluster, work):
    async def run():
        async with opened(cluster.url) as store:
            return await work(store)

    return asyncio.run(run())


def end_upload(store, pieces):
    return store.archives._transact(("end_upload", pieces.upload_id))


def move_output_now(cluster, job):
    """Spares the test the seconds for which output is left in Redis."""
    job.wait()
    attempt = job.status().attempt

    def has_moved():
        cluster.redis.zadd(KEY["unmoved"], {job.id: 0}, xx=True)
        return cluster.redis.zscore(KEY["unmoved"], job.id) is None

    until(has_moved, f"the output of attempt {attempt} to move")
    assert not cluster.redis.exists(KEY["events"] + job.id)


def wait_until_empty(cluster, place):
    until(lambda: not place.chunks(), "the store to be empty")
    names = "objects", "chunks", "garbage", "dropped", "uploads"
    until(lambda: not cluster.redis.exists(*(KEY[each] for each in names)), "Redis to be empty")
    status = cluster.fleet.store()
    assert (status.chunks, status.size, int(cluster.redis.get(KEY["usage"]))) == (0, 0, 0)
