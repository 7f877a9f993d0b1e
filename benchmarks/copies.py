"""What forks, checkpoints and moves cost, beside cp, git and tar."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from benchmarks.rig import BIN, MIB, Rig, interleave, show, timed, until, versus
from farhand import Client, Workspace
from tests.support.namespaces import AS_TESTER, TESTER, in_namespace, open_python_to_all

_GIT = ["git", "-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]


def fork_of_snapshot() -> None:
    for kind in ("root", "unprivileged") if os.geteuid() == 0 else ("unprivileged",):
        _forks(kind, 100_000)


def _forks(kind: str, files: int) -> None:
    with Rig() as rig:
        fleet, _ = _start(rig, "a", is_unprivileged=kind != "root")
        tree, names = _make_tree(rig, files), (f"copy-{number}" for number in count())
        (space := fleet.workspace("base")).upload(f"{tree}/.")
        taken = timed(space.snapshot, "ready")

        def fork() -> None:
            fleet.workspace(next(names), source="ready").run(["true"], check=True)

        def used() -> int:
            _settle(rig)
            listing = subprocess.check_output(["du", "-sxB1", f"{rig.folder}/a"], text=True)
            return int(listing.split()[0])

        first, before = timed(fork), used()
        own, rounds = "a fork and its first command", 3
        calls = {
            own: fork,
            "a job with --from": partial(fleet.run, ["true"], source="ready", check=True),
            "cp -a": lambda: subprocess.run(
                ["cp", "-a", tree, f"{tree}-{next(names)}"], check=True
            ),
        }
        times = interleave({it: partial(_settled, rig, calls[it]) for it in calls}, rounds)
        until(lambda: not list(Path(rig.folder).glob("a/*/+job-*")))
        each = (used() - before) / rounds / MIB
    notes = [f"each fork takes {each:,.2f} MiB of disk"]
    if kind == "root":
        notes = [versus(times, own, "cp -a", "<= 0.02"), f"{notes[0]} (target < 1)"]
    times |= {"taking the snapshot": 1000 * taken, "this worker's first fork": 1000 * first}
    show(f"A snapshot of {files:,} files, on a worker that is {kind}", "ms", times, notes)


def spread_forks() -> None:
    """Each fork's job sleeps for two seconds, and each worker has four slots."""
    times = {}
    for workers in (1, 3):
        with Rig() as rig:
            for number in range(workers):
                fleet, _ = _start(rig, f"w{number}")
            fleet.workspace("base", sync=_make_tree(rig, 1000)).snapshot("ready")

            def work(number: int, fleet: Client = fleet) -> None:
                fleet.workspace(f"try-{number}", source="ready").run("sleep 2", check=True)

            with ThreadPoolExecutor(60) as pool:
                times[f"{workers} worker(s)"] = timed(lambda: list(pool.map(work, range(60))))
    show("60 forks, each with a job", "s", times, [versus(times, *times, ">= 2")])


def small_checkpoint() -> None:
    with Rig() as rig:
        fleet, _ = _start(rig, "a")
        tree = _make_tree(rig, 50_000)
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"], ["gc", "-q"]):
            subprocess.run([*_GIT, *arguments], cwd=tree, check=True)
        (space := fleet.workspace("base", sync=tree)).checkpoint()
        folder, sent = Path(space.status().path or ""), []

        def edit(root: Path) -> None:
            with open(root / "package_7/module_700.py", "a") as file:
                file.write("value += 1\n")

        def checkpoint() -> float:
            _settle(rig)
            edit(folder)
            before = rig.redis.info("stats")["total_net_input_bytes"]
            seconds = timed(space.checkpoint)
            sent.append(rig.redis.info("stats")["total_net_input_bytes"] - before)
            return 1000 * seconds

        def status() -> float:
            edit(tree)
            run = partial(subprocess.run, cwd=tree, check=True, stdout=subprocess.DEVNULL)
            return 1000 * timed(run, ["git", "status"])

        times = interleave({"checkpoint": checkpoint, "git status": status}, rounds=15)
    size = f"at most {max(sent) / 1000:.0f} kB were sent, with all requests (target < 100)"
    notes = [versus(times, "checkpoint", "git status", "<= 3"), size]
    show("One changed line among 50,000 files", "ms", times, notes)


def large_move() -> None:
    for has_store in (True, False):
        _move(has_store)


def _move(has_store: bool) -> None:
    """2 GB: sixteen files that do not compress, and 10,000 of source."""
    with Rig() as rig:
        fleet, first = _start(rig, "a")
        if has_store:
            fleet.set_store(Path(rig.folder, "store").as_uri())
        space = fleet.workspace("large", sync=_make_tree(rig, 10_000))
        space.checkpoint()
        _start(rig, "b")
        _settle(rig)
        folder, copy = Path(space.status().path or ""), Path(rig.folder, "copy")
        for number in range(16):
            (folder / f"weights-{number}").write_bytes(os.urandom(125_000_000))
        copy.mkdir()
        os.sync()
        pipeline = f"tar -C {folder} -c . | tar -C {copy} -x"
        times = {"tar | tar": timed(partial(subprocess.run, pipeline, shell=True, check=True))}
        os.sync()
        space.run("true")  # Its end starts a checkpoint, which the drain must wait for.
        before = rig.redis.info("memory")["used_memory"]
        times["the drain, with nothing saved before"] = timed(_drain, first)
        times["the first command elsewhere"] = timed(_check_moved, space)
        growth = rig.redis.info("memory")["used_memory_peak"] - before
    times["move"] = sum(times.values()) - times["tar | tar"]
    notes = [versus(times, "move", "tar | tar", "<= 3")]
    notes.append(f"Redis grew by at most {growth / 1e6:.0f} MB (target < 100)")
    how = "a store in a folder" if has_store else "no store"
    show(f"A workspace of 2 GB moves, with {how}", "s", times, notes)


def _drain(worker: psutil.Process) -> None:
    worker.terminate()
    worker.wait()


def _check_moved(space: Workspace) -> None:
    result = space.run("test -s weights-15", check=True)
    assert (result.status.worker, space.status().missing) == ("b", None)


def _start(rig: Rig, name: str, *, is_unprivileged: bool = False) -> tuple[Client, psutil.Process]:
    (data := Path(rig.folder, name)).mkdir()
    prefix = []
    if is_unprivileged and os.geteuid() == 0:
        os.chmod(rig.folder, 0o755)
        os.chown(data, TESTER, TESTER)
        prefix = [*in_namespace(open_python_to_all()), *AS_TESTER]
    options = "--name", name, "--slots", "4", "--data", data, "--workdir", "/"
    worker = rig.start(*prefix, BIN / "farhand", "worker", *options)
    rig.callback(_drain_if_alive, worker)  # So that it undoes its mounts.
    fleet = rig.enter_context(Client(rig.url))
    until(lambda: name in [each.name for each in fleet.workers()])
    return fleet, worker


def _drain_if_alive(worker: psutil.Process) -> None:
    if worker.is_running():
        _drain(worker)


def _make_tree(rig: Rig, files: int) -> Path:
    tree = Path(rig.folder, "tree")
    for number in range(files):
        (folder := tree / f"package_{number // 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"module_{number}.py").write_text(f"value = {number}\n" * 50)
    return tree


def _settle(rig: Rig) -> None:
    """Until no checkpoint runs beside what is timed."""
    until(lambda: not rig.redis.keys("farhand:unsaved:*"), 900)


def _settled(rig: Rig, work: Callable[[], object]) -> float:
    _settle(rig)
    until(lambda: not list(Path(rig.folder).glob("a/*/+job-*")))
    return 1000 * timed(work)
