"""The scheduler stays right when RQ's tools move a job, or Redis loses its record."""

from rq.job import Job


def test_a_requeued_job_that_fits_no_worker_holds_up_no_other(cluster, queue, puppet):
    [large] = queue(cpus=8)
    big = puppet("big", cpus=8)
    big.finish(*big.claim(), "failed")
    Job.fetch(large, cluster.redis, serializer="json").requeue()
    plain = queue(2)
    assert puppet("small", slots=2, cpus=1).run_all() == plain
    assert big.claim() == [large]


def test_a_requeued_job_keeps_its_priority_to_itself(cluster, queue, puppet):
    [lowest] = queue(priority=-10)
    worker = puppet()
    worker.finish(*worker.claim(), "failed")
    Job.fetch(lowest, cluster.redis, serializer="json").requeue()
    plain, low = queue(), queue(2, priority=-5)
    assert worker.run_all() == [*plain, *low, lowest]


def test_a_job_whose_record_is_lost_gives_back_its_limit(cluster, queue, puppet):
    first, second = queue(2, limits={"api": 1})
    worker = puppet(slots=2)
    assert worker.claim() == [first]
    cluster.redis.delete(f"farhand:job:{first}", f"rq:job:{first}")
    worker.renew()
    assert worker.claim() == [second]


def test_a_dead_worker_whose_record_is_lost_frees_its_disk(cluster, puppet):
    worker = puppet(more={"disk": "d"})
    assert cluster.redis.hexists("farhand:disks", "d")
    cluster.redis.delete(f"farhand:worker:{worker.id}")
    cluster.redis.zadd("farhand:leases", {worker.id: 1})
    worker.stage.schedule()
    assert not cluster.redis.exists("farhand:disks")
