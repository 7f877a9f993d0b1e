"""Tests against the real frameworks. `make test-integrations` has an environment with them."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.images import PROGRAMS, build_layout
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"
SECRET = "sk-0123456789abcdef"

# No framework may report to its makers, fetch a table of prices, or read its user's settings.
_SETTINGS = tempfile.TemporaryDirectory(prefix="farhand-test-frameworks-")
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    HF_HUB_OFFLINE="1",
    MSWEA_SILENT_STARTUP="1",
    MSWEA_GLOBAL_CONFIG_DIR=_SETTINGS.name,
    XDG_DATA_HOME=_SETTINGS.name,
    INSPECT_DISPLAY="none",
)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def place():
    """Open to all, since a root worker's sandboxes have another user."""
    with tempfile.TemporaryDirectory(prefix="farhand-test-frameworks-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def image(place):
    more = ("chmod", "grep", "head", "mv", "printf", "rmdir", "touch", "wc", "whoami", "ps")
    return build_layout(place / "layout", programs=(*PROGRAMS, *more))


@pytest.fixture(scope="session")
def boxes(tmp_path_factory, place):
    (secrets := place / "secrets").mkdir()
    (secrets / "API_KEY").write_text(SECRET)
    with Cluster(tmp_path_factory.mktemp("boxes")) as cluster:
        cluster.worker("--data", place / "data", "--secrets", secrets, "--label", "pool=agents")
        yield cluster


@pytest.fixture(autouse=True)
def fleet(boxes, monkeypatch, tmp_path):
    """Every test also shows that its integration leaves nothing behind."""
    monkeypatch.setenv("FARHAND_URL", boxes.url)
    monkeypatch.chdir(tmp_path)
    yield boxes.fleet
    running = boxes.fleet.jobs(states=["queued", "running"])
    left = [each.name for each in boxes.fleet.workspaces()]
    for name in left:
        boxes.fleet.workspace(name).remove(force=True)
    assert (left, running) == ([], [])


@pytest.fixture
def example():
    def run(name):
        done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def interrupt(fleet, tmp_path):
    """Runs a program, and presses Ctrl-C once `count` of its commands are `sleep 600`."""

    def sleeping():
        jobs = fleet.jobs(states=["running"])
        return sum("sleep 600" in " ".join(job.command) for job in jobs)

    def run(source, count=1):
        (tmp_path / "program.py").write_text(source)
        # A shell's background job starts with SIGINT ignored.
        command = ["env", "--default-signal=INT", sys.executable, "program.py"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                until(lambda: sleeping() >= count or process.poll() is not None, "a sleep", 90)
                assert process.poll() is None
                process.send_signal(signal.SIGINT)
                process.wait(60)
            finally:
                process.kill()
        assert (fleet.workspaces(), sleeping()) == ([], 0)

    return run
