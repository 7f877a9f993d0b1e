"""CI runs every test."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test(): pytest.skip('no vim')", False),
        ("@pytest.mark.skipif(True, reason='no vim')\ndef test(): pass", False),
        ("pytest.skip('no vim', allow_module_level=True)", False),
        ("@pytest.mark.xfail(strict=True)\ndef test(): assert False", True),
    ],
    ids=["in the test", "by a mark", "of a module", "an expected failure"],
)
def test_a_skip_fails_and_says_what_was_missing(tmp_path, source, passes):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--no-skips", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode == 0, "no vim" not in done.stdout) == (passes, passes), done.stdout
