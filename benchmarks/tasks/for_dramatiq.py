import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.tasks import capture

broker = RedisBroker(url=os.environ["FARHAND_URL"])
broker.add_middleware(Results(backend=RedisBackend(url=os.environ["FARHAND_URL"])))
dramatiq.set_broker(broker)
task = dramatiq.actor(capture, store_results=True, max_retries=0)
