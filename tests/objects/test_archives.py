"""Archives' chunks in a store, and their deletion."""

import asyncio
import os
import random

import pytest

from farhand import InvalidInput, RedisFull
from farhand_protocol.keys import KEY
from farhand_protocol.store import archives
from tests.objects.helpers import Pieces, end_upload, opened, wait_until_empty, with_store
from tests.support.s3 import TestStore
from tests.support.waiting import until


@pytest.fixture
def tree(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(os.urandom(6 << 20))
    return tree


def in_redis(cluster):
    return [key for key in cluster.stored_keys() if key.startswith(KEY["chunk"])]


def test_files_go_through_the_store_and_leave_it_with_their_job(cluster, any_store, tree, tmp_path):
    cluster.worker("--max-data", "2M")
    job = cluster.fleet.submit("tr a b <data >out", sync=tree, collect=["out"])
    assert job.wait().returncode == 0
    assert cluster.cli("get", job.id, "--out", tmp_path / "got").returncode == 0
    assert (tmp_path / "got/out").read_bytes() == (tree / "data").read_bytes().replace(b"a", b"b")
    status, chunks = cluster.fleet.store(), any_store.chunks()
    assert (status.chunks, status.size) == (len(chunks), sum(chunks.values()))
    assert in_redis(cluster) == []
    again = cluster.fleet.submit("true", sync=tree)
    assert any_store.chunks() == chunks
    for each in (job, again):
        each.wait()
        each.remove()
    wait_until_empty(cluster, any_store)


def test_chunks_in_redis_stay_readable(cluster, disks, monkeypatch, tree):
    old = cluster.fleet.submit("wc -c <data", sync=tree)
    place = TestStore.in_folder(disks / "store").attach(cluster, monkeypatch)
    (tree / "more").write_bytes(os.urandom(1 << 20))
    mixed = cluster.fleet.submit("cat data more | wc -c", sync=tree)
    assert 1 << 20 < sum(place.chunks().values()) < 5 << 20
    cluster.worker()
    assert [int(each.wait().stdout) for each in (old, mixed)] == [6 << 20, 7 << 20]
    for each in (old, mixed):
        each.remove()
    wait_until_empty(cluster, place)
    assert in_redis(cluster) == []


def test_explicit_limit_still_applies(cluster, folder_store, monkeypatch, tree):
    monkeypatch.setenv("FARHAND_MAX_SYNC", "1M")
    with pytest.raises(InvalidInput, match="FARHAND_MAX_SYNC"):
        cluster.client().submit("true", sync=tree)


@pytest.mark.slow
def test_files_may_pass_the_default_limits(cluster, folder_store, tree, tmp_path):
    with (tree / "data").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(270))
    cluster.worker("--max-data", "10M")
    options = "--sync", tree, "--collect", "copy", "--out", tmp_path / "got"
    done = cluster.cli("run", *options, "cp", "data", "copy")
    assert (done.returncode, (tmp_path / "got/copy").stat().st_size) == (0, 270 << 20)
    assert cluster.redis.info()["used_memory_peak"] < 20 << 20


def test_many_chunks_are_counted_and_released_in_pages(cluster, folder_store):
    pieces = [b"%d" % (n % 700) for n in range(1600)]

    async def work(store):
        both = Pieces(pieces), Pieces(pieces)
        await asyncio.gather(*map(store.archives.upload, both))
        assert await store.archives.digests(both[0].id) == both[0].digests
        assert sum(map(int, cluster.redis.hvals(KEY["chunks"]))) == len(pieces)
        assert len(folder_store.chunks()) == 700
        await asyncio.gather(*(end_upload(store, each) for each in both))

    with_store(cluster, work)
    assert cluster.redis.llen(KEY["dropped"]) == 4
    cluster.worker()
    wait_until_empty(cluster, folder_store)


def test_late_deletion_spares_a_chunk_that_is_used_again(cluster, folder_store):
    async def work(store):
        await store.archives.upload(first := Pieces([b"shared"]))
        [doomed] = folder_store.chunks()
        await end_upload(store, first)
        await store.archives.upload(second := Pieces([b"shared"]))
        await store.garbage.collect()
        assert doomed not in folder_store.chunks()
        assert await store.archives.chunks(second.digests) == [*second.frames.values()]

    with_store(cluster, work)


@pytest.mark.parametrize("seed", range(2))
def test_collection_never_takes_what_an_upload_needs(cluster, any_store, seed):
    async def use(choices):
        async with opened(cluster.url) as store:
            for _ in range(15):
                pieces = Pieces([b"%d" % choices.randrange(12) for _ in range(4)])
                await store.archives.upload(pieces)
                await store.garbage.collect()
                found = await store.archives.chunks(pieces.digests)
                assert found == list(map(pieces.read, pieces.digests))
                await end_upload(store, pieces)
                await store.garbage.collect()

    async def work(_):
        await asyncio.gather(*(use(random.Random(10 * seed + n)) for n in range(4)))

    with_store(cluster, work)
    wait_until_empty(cluster, any_store)


def test_long_upload_is_renewed(cluster, folder_store, monkeypatch):
    monkeypatch.setattr(archives, "UPLOAD_EXPIRY", 200)
    pieces = Pieces([b"slow"])

    def read(digest):
        first = cluster.redis.zscore(KEY["uploads"], pieces.upload_id)
        until(lambda: cluster.redis.zscore(KEY["uploads"], pieces.upload_id) > first + 200)
        return pieces.frames[digest]

    pieces.read = read
    with_store(cluster, lambda store: store.archives.upload(pieces))


def test_upload_that_has_expired_begins_again(cluster, folder_store):
    pieces, reads = Pieces([b"a", b"b"]), []

    def read(digest):
        if not reads:
            with_store(cluster, lambda store: end_upload(store, pieces))
        reads.append(digest)
        return pieces.frames[digest]

    async def work(store):
        await store.archives.upload(pieces)
        await store.garbage.collect()
        return await store.archives.chunks(pieces.digests)

    pieces.read = read
    assert with_store(cluster, work) == [*pieces.frames.values()]
    assert (len(reads), len(folder_store.chunks())) == (4, 2)


def test_without_a_store_an_upload_that_yields_leaves_room_for_jobs(cluster):
    cluster.redis.hset(KEY["upkeep"], mapping={"budget": 1_000_000, "most": 1_000_000})
    data = [os.urandom(99_000) for _ in range(10)]
    with pytest.raises(RedisFull):
        with_store(cluster, lambda store: store.archives.upload(Pieces(data), yields=True))
    assert (in_redis(cluster), cluster.redis.get(KEY["usage"])) == ([], b"0")
    with_store(cluster, lambda store: store.archives.upload(Pieces(data)))
