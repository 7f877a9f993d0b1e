"""The pytest fixture `farhand_cluster`. Installing Farhand registers it."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

import farhand

__all__ = ["Cluster", "farhand_cluster"]


class Cluster:
    """A throwaway Redis at `url`, with one worker, and a `client` for it."""

    def __init__(self, url: str, folder: Path, cleanup: ExitStack) -> None:
        self.url = url
        self.client = cleanup.enter_context(farhand.Client(url))
        self._folder = folder
        self._cleanup = cleanup

    def add_worker(self, *options: str) -> "farhand.WorkerStatus":
        """Start `farhand worker` with these options, and return when it takes jobs."""
        command = [sys.executable, "-m", "farhand", "worker", "--url", self.url]
        # By default it would take over the workspaces of this user's real workers.
        command += ["--data", str(self._folder.with_name("workspaces")), *options]
        process = subprocess.Popen(command, cwd=self._folder, stdin=subprocess.DEVNULL)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)  # Its keepers then kill its jobs.
        while process.poll() is None:
            for worker in self.client.workers():
                if worker.pid == process.pid:
                    return worker
            time.sleep(0.02)
        raise farhand.FarhandError(f"the worker exited with {process.returncode}; see its stderr")


@pytest.fixture
def farhand_cluster(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Cluster]:
    """A Redis and a worker for one test, with FARHAND_URL set. No job outlives the test."""
    # Here, because pytest loads this module in every run of every project beside Farhand.
    from farhand.local import cluster
    from farhand.local.home import Home

    home = Home(tmp_path_factory.mktemp("farhand"))
    with ExitStack() as cleanup:
        cleanup.callback(cluster.stop, home)
        cluster.start(home)
        monkeypatch.setenv("FARHAND_URL", home.url)
        yield Cluster(home.url, home.workdir, cleanup)
