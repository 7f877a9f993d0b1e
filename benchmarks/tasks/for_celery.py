import os

from celery import Celery

from benchmarks.tasks import capture

app = Celery(broker=os.environ["FARHAND_URL"], backend=os.environ["FARHAND_URL"])
task = app.task(capture, name="capture")
