import signal

import pytest

from tests.compose.containers import execute, why_no_engine
from tests.compose.stack import CHECKOUT, Stack


def pytest_itemcollected(item):
    # The first set-up builds images, which may outlast a test's limit. Each step has its own.
    item.add_marker(pytest.mark.timeout(func_only=True))


def printed_by(script):
    return execute(CHECKOUT / "scripts" / script, timeout=900).stdout.splitlines()


@pytest.fixture(scope="session")
def session_stack():
    if reason := why_no_engine():
        pytest.skip(f"no Docker engine answers: {reason}")
    # Containers outlive this process, so a TERM must unwind it as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    base_images = dict(line.split("=") for line in printed_by("build-base-images"))
    with Stack(printed_by("ensure-compose"), base_images) as stack:
        stack.start()
        yield stack


@pytest.fixture
def stack(session_stack):
    """Redis and three idle workers. They are shared, because starting them is slow."""
    session_stack.repair()
    yield session_stack
    print(session_stack.compose("logs", "--no-color", "--tail=30").stdout)
