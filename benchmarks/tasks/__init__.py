"""The one task that every peer's workers import."""

import subprocess

Captured = tuple[int, str, str]


def capture(argv: list[str]) -> Captured:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr
