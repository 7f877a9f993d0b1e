"""What a client and its jobs share."""

from functools import partial

from farhand.aio.watch import Watcher
from farhand.limits import Limits
from farhand.local.cluster import ensure_running
from farhand.local.home import Home
from farhand.options import Caller
from farhand_protocol.address import Address
from farhand_protocol.store.producer import ProducerStore


class Backend:
    """Without a URL it is the local cluster. Nothing connects until it is used."""

    def __init__(self, url: str | None) -> None:
        self.limits = Limits.from_environment()
        self._home: Home | None = None
        if url is None:
            self._home = Home.find()
            address = Address(self._home.url, revive=partial(ensure_running, self._home))
        else:
            address = Address(url)
        self.store = ProducerStore(address)
        self.held_jobs: set[str] = set()
        self.watcher = Watcher(self.store.listener)

    def caller(self) -> Caller | None:
        return Caller.capture(str(self._home.root)) if self._home else None
