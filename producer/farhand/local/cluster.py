"""Starts, finds and stops the local cluster."""

import asyncio
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from farhand.local.home import Home
from farhand.local.server import find_server
from farhand_protocol import __version__
from farhand_protocol.model.errors import FarhandError, RedisUnavailable
from farhand_protocol.model.units import MIB

# Loading a large append-only file, or ending jobs with a long grace, takes a while.
_TIMEOUT = 120.0
_RETIRE_TIMEOUT = 5.0
_LOOK_EVERY = 0.01
_LOOK_FOR_ROOM_EVERY = 1.0
_LARGEST_LOG = 5 * MIB


async def ensure_running(home: Home) -> None:
    home.prepare()
    if not home.is_open() or _is_outdated(home):
        await asyncio.to_thread(start, home)
    _show_notices(home)


def start(home: Home) -> None:
    """Return when the cluster takes work. Of simultaneous callers, one gets the lock."""
    home.prepare()
    if home.is_open() and _is_outdated(home):
        _ask_to_retire(home)
    spawned, look_for_room_at = False, time.monotonic()
    deadline = time.monotonic() + _TIMEOUT
    while not home.is_open():
        if time.monotonic() >= look_for_room_at:
            home.require_room()
            look_for_room_at = time.monotonic() + _LOOK_FOR_ROOM_EVERY
        if (lock := home.try_lock()) is not None:
            try:
                if spawned:
                    home.require_room()
                    raise _failure(home, "failed to start")
                _spawn_supervisor(home, lock, "serve")
                spawned = True
            finally:
                os.close(lock)
        if time.monotonic() > deadline:
            raise _failure(home, "does not answer")
        time.sleep(_LOOK_EVERY)
    _show_notices(home)


def stop(home: Home) -> bool:
    """End its running jobs and return when it has gone. Return whether it was running."""
    home.require_access()
    if was_running := home.is_locked():
        _stop_supervisor(home)
    try:
        _purge(home)
    except (FarhandError, OSError) as error:
        logging.getLogger("farhand").warning(
            "the local cluster has stopped, but removed jobs may still be in its files: %s; "
            "`farhand local stop` tries again",
            error,
        )
    _show_notices(home)
    return was_running


def _purge(home: Home) -> None:
    """After a crash, say. It starts the server alone, so no queued job runs."""
    if home.is_purged() or (lock := home.try_lock()) is None:
        return  # If another command has started the cluster again, its supervisor does this.
    try:
        _spawn_supervisor(home, lock, "purge")
    finally:
        os.close(lock)
    _wait_until(lambda: not home.is_locked() or home.is_open(), _TIMEOUT)
    if not (home.is_purged() or home.is_open()):
        raise FarhandError(f"{home.last_log_line()} (see {home.log})")


def _stop_supervisor(home: Home) -> None:
    # A supervisor that is just starting has not yet written down its pid.
    _wait_until(
        lambda: (
            _signal(home, "pid", signal.SIGTERM)
            or _signal(home, "server_pid", signal.SIGTERM)
            or not home.is_locked()
        ),
        _TIMEOUT,
    )
    old_pid = home.read_facts().get("pid")
    if not _wait_until(
        lambda: not home.is_locked() or home.read_facts().get("pid") != old_pid, _TIMEOUT
    ):
        raise _failure(home, "does not stop")


def _show_notices(home: Home) -> None:
    for notice in home.take_notices():
        logging.getLogger("farhand").warning("%s", notice)


def _spawn_supervisor(home: Home, lock: int, mode: str) -> None:
    server = find_server()
    with suppress(OSError):
        if home.log.stat().st_size > _LARGEST_LOG:
            home.log.replace(home.log.with_suffix(".old"))
    env = {k: v for k, v in os.environ.items() if k not in ("FARHAND_URL", "FARHAND_JOB_ID")}
    arguments = str(home.root), server, str(lock), mode
    with home.log.open("ab") as log:
        subprocess.run(
            [sys.executable, "-m", "farhand.local.supervisor", *arguments],
            env=env,
            cwd=home.folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )


def _is_outdated(home: Home) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)]

    return numbers(home.read_facts().get("version", __version__)) < numbers(__version__)


def _ask_to_retire(home: Home) -> None:
    """The supervisor exits if it is idle. Otherwise it records a refusal, and keeps running."""
    before = home.read_facts()
    if _signal(home, "pid", signal.SIGUSR1):
        _wait_until(lambda: home.read_facts() != before or not home.is_open(), _RETIRE_TIMEOUT)


def _signal(home: Home, which: str, number: int) -> bool:
    import psutil

    with suppress(psutil.Error, KeyError, OSError):
        process = psutil.Process(home.read_facts()[which])
        # The pid may be from before a reboot. Ours hold the lock and work in the folder.
        holds_lock = any(file.path.endswith("cluster.lock") for file in process.open_files())
        if holds_lock and os.path.samefile(process.cwd(), home.folder):
            process.send_signal(number)
            return True
    return False


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
    return met


def _failure(home: Home, what: str) -> FarhandError:
    return RedisUnavailable(f"the local cluster {what}: {home.last_log_line()} (see {home.log})")
