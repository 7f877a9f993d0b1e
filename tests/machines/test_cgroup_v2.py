"""The tests of limits that depend on the kind of cgroup, on a kernel that has version 2."""

import os
import re
import shlex
import sys

import pytest

from tests.machines.emulator import CHECKOUT, run_in_emulator

CASES = (
    "(promise_15 and programs)",
    "read_their_limits",
    "cpus_cover",
    "what_it_leaves_behind",
    "what_is_enforced",
    "outlasts_its_worker",
)


@pytest.mark.xdist_group("emulator")
@pytest.mark.timeout(1300)
def test_limits_hold_for_root_and_in_a_delegated_group(tmp_path):
    chosen = f"not bare and ({' or '.join(CASES)})"
    tests = [sys.executable, "-m", "pytest", "tests/sandbox/test_limits.py", "-k", chosen]
    tests += ["-q", "--no-skips", "--color=no", "--tb=short", "--timeout=600", "-pno:cacheprovider"]
    text = f"""cd {shlex.quote(str(CHECKOUT))}
        export PATH={shlex.quote(os.environ["PATH"])} HOME=/tmp TEST_PATIENCE=300
        stat -f -c %T /sys/fs/cgroup; {shlex.join(tests)}; sleep 1"""
    printed = run_in_emulator(text, tmp_path, timeout=900)
    print(printed)
    assert "cgroup2fs" in printed
    assert re.search(r"^16 passed, \d+ deselected in", printed, re.MULTILINE)
