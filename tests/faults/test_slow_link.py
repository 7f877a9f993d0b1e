"""A healthy link of 1 Mbit/s is slow, and no outage."""

import random

import pytest

from tests.support.slow_link import SlowLink

# More than the link carries within a reply's usual timeout.
DATA = random.Random(1).randbytes(1_000_000).replace(b"\n", b" ")


@pytest.fixture
def slow(cluster):
    link = SlowLink(cluster.server, 1_000_000)
    cluster.callback(link.close)
    return link


@pytest.mark.slow
def test_slow_client_sends_a_tree_and_reads_output(cluster, slow, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(DATA)
    cluster.worker()
    job_id = cluster.cli("--url", slow.url, "submit", "--sync", tree, "cat", "data").stdout.strip()
    cluster.fleet.job(job_id.decode()).wait()
    logs = cluster.cli("--url", slow.url, "logs", job_id)
    assert (logs.returncode, logs.stderr, logs.stdout == DATA) == (0, b"", True)
    assert slow.connections == 4  # Two for each command: none was given up and opened again.


@pytest.mark.slow
def test_slow_worker_fetches_a_tree_and_sends_files(cluster, slow, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(DATA)
    worker = cluster.worker(url=slow.url)
    job = cluster.fleet.submit("tr a b < data > copy", sync=tree, collect="copy")
    assert job.wait().state == "succeeded"
    assert job.get(tmp_path / "out")[0].read_bytes() == DATA.replace(b"a", b"b")
    assert "WARNING" not in worker.log
    assert slow.connections <= 8  # With the scheduler's two.
