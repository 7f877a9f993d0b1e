"""What a workspace costs, beside a plain job and rsync."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks.peers import SLOTS
from benchmarks.queues import Farhand
from benchmarks.rig import BIN, Rig, family, interleave, memory_of, show, timed, until, versus
from farhand import Client

FILES = 10_000


def warm_workspace() -> None:
    with Rig() as rig:
        fleet = _start(rig)
        space = fleet.workspace("warm")
        space.write("note", "hi\n")
        calls = {
            "plain job": partial(fleet.run, ["echo", "hi"], check=True),
            "command": partial(space.run, ["echo", "hi"], check=True),
            "read": partial(space.read, "note"),
        }
        samplers = {name: partial(_milliseconds, call) for name, call in calls.items()}
        times = interleave(samplers, rounds=10, each=20)
    notes = [versus(times, name, "plain job", "<= 1.3") for name in ("command", "read")]
    show("A warm workspace, round trip", "ms", times, notes)


def idle_workspaces() -> None:
    with Rig() as rig:
        fleet = _start(rig)
        worker = psutil.Process(fleet.workers()[0].pid)
        figures = {}
        for names in (range(20), range(20, 1020)):
            for name in names:
                fleet.workspace(f"idle-{name}").run("echo x > file", check=True)
            until(lambda: not rig.redis.keys("farhand:unsaved:*"), 900)
            processes = family(worker)
            figures[f"{names.stop}, with {len(processes)} processes"] = memory_of(processes)
    show("A worker with so many idle workspaces", "MiB", figures)


def unchanged_sync() -> None:
    if not shutil.which("rsync"):
        print("\nunchanged_sync is left out: it needs rsync")
        return
    with Rig() as rig:
        _start(rig)
        tree, run = _make_tree(rig), [BIN / "farhand", "run"]
        commands = {
            "run -w --sync": [*run, "-w", "synced", "--sync", ".", "true"],
            "rsync -a": ["rsync", "-a", "--exclude=.git", "./", f"{rig.folder}/mirror"],
            "run true": [*run, "true"],
        }
        quietly = partial(subprocess.run, cwd=tree, env=rig.env, stdin=subprocess.DEVNULL)
        samplers = {
            name: partial(_milliseconds, partial(quietly, command, check=True))
            for name, command in commands.items()
        }
        interleave(samplers, rounds=1)  # The first time, everything is sent.
        times = interleave(samplers, rounds=9)
    times["rsync and run"] = times["rsync -a"] + times["run true"]
    note = versus(times, "run -w --sync", "rsync and run", "<= 2")
    show(f"A repository of {FILES:,} unchanged files", "ms", times, [note])


def _start(rig: Rig) -> Client:
    fleet = Farhand(rig, SLOTS, "--data", f"{rig.folder}/data").fleet
    until(fleet.workers)
    return fleet


def _make_tree(rig: Rig) -> Path:
    tree = Path(rig.folder, "tree")
    for number in range(FILES):
        (folder := tree / f"package_{number // 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"module_{number}.py").write_text(f"value = {number}\n" * 50)
    git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All files"]):
        subprocess.run([*git, *arguments], cwd=tree, check=True)
    return tree


def _milliseconds(work: Callable[[], object]) -> float:
    return 1000 * timed(work)
