"""What a sandbox costs, beside a container, a plain job and a direct connection."""

import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from itertools import count
from typing import Any
from uuid import uuid4

import psutil

from benchmarks.peers import SLOTS
from benchmarks.queues import Farhand
from benchmarks.rig import MIB, Rig, family, interleave, memory_of, show, timed, until, versus
from farhand import Client, Result
from tests.support.images import machine_layout

IDLE = 200
AT_ONCE = 50
_DOCKER = "docker run true"
DOWNLOAD = 256 * MIB


def _with_worker(measure: Callable[[Rig, Client], None]) -> Callable[[], None]:
    @wraps(measure)
    def run() -> None:
        with Rig() as rig:
            fleet = Farhand(rig, SLOTS, "--data", f"{rig.folder}/data").fleet
            until(fleet.workers)
            [worker] = fleet.workers()
            if worker.sandbox:
                measure(rig, fleet)
            else:
                print(f"\n{measure.__name__} is left out: {worker.sandbox_problem}", flush=True)

    return run


@_with_worker
def new_sandbox(rig: Rig, fleet: Client) -> None:
    names = (f"new-{number}" for number in count())
    own = "new sandboxed workspace and `true`"
    calls: dict[str, Callable[[], object]] = {
        own: lambda: fleet.workspace(next(names), sandbox=True).run(["true"], check=True),
        "the same without a sandbox": lambda: fleet.workspace(next(names)).run(
            ["true"], check=True
        ),
        "sandboxed job": partial(fleet.run, ["true"], sandbox=True, check=True),
    }
    times = _beside_docker(rig, calls)
    note = (
        versus(times, own, _DOCKER, "<= 0.15") if _DOCKER in times else "no Docker engine answers"
    )
    show("A new sandbox", "ms", times, [note])


@_with_worker
def new_image_sandbox(rig: Rig, fleet: Client) -> None:
    names, image = (f"new-{number}" for number in count()), machine_layout()

    def in_workspace(**options: Any) -> object:
        return fleet.workspace(next(names), **options).run(["true"], check=True)

    calls: dict[str, Callable[[], object]] = {}
    for suffix, options in _kinds(image).items():
        calls[f"job{suffix}"] = partial(fleet.run, ["true"], check=True, **options)
        calls[f"workspace{suffix}"] = partial(in_workspace, **options)
    times = _beside_docker(rig, calls)
    notes = [
        versus(times, name, _DOCKER, "<= 0.2" if "public" in name else "<= 0.1")
        for name in calls
        if _DOCKER in times
    ]
    show("A new sandbox on a Debian image, with limits, and `true` in it", "ms", times, notes)


@_with_worker
def idle_image_sandboxes(rig: Rig, fleet: Client) -> None:
    figures, notes = {}, []
    for (suffix, options), target in zip(_kinds(machine_layout()).items(), (5, 10), strict=True):
        figures[name := f"workspace{suffix}"], _, processes = _idle_cost(rig, fleet, 50, **options)
        verdict = "met" if figures[name] <= target else "MISSED"
        notes.append(f"{name}: {processes:.1f} processes; target <= {target} MiB: {verdict}")
    show("Each of 50 idle sandboxes on a Debian image, with limits", "MiB", figures, notes)


def sandboxes_at_once() -> None:
    with Rig() as rig:
        capacity = f"--cpus={AT_ONCE}", f"--memory={AT_ONCE}G"
        fleet = Farhand(rig, AT_ONCE, "--data", f"{rig.folder}/data", *capacity).fleet
        kinds = _kinds(machine_layout())
        fleet.run(["true"], check=True, **kinds[""])  # The first unpacks the image.

        def start(options: dict[str, Any]) -> None:
            def one(_: int) -> None:
                fleet.workspace(uuid4().hex, **options).run(["true"], check=True)

            with ThreadPoolExecutor(AT_ONCE) as pool:
                list(pool.map(one, range(AT_ONCE)))

        times = {
            f"workspaces{suffix}": _milliseconds(partial(start, options))
            for suffix, options in kinds.items()
        }
        title = f"{AT_ONCE} new sandboxes at once, until `true` has run in the last"
        show(title, "ms", times, ["none failed"])


@_with_worker
def warm_sandbox(rig: Rig, fleet: Client) -> None:
    places: dict[str, Callable[..., Result[bytes]]] = {
        "plain job": fleet.run,
        "workspace": fleet.workspace("plain").run,
        "sandboxed workspace": fleet.workspace("warm", sandbox=True).run,
    }
    samplers = {
        name: partial(_milliseconds, partial(run, ["echo", "hi"], check=True))
        for name, run in places.items()
    }
    times = interleave(samplers, rounds=15, each=20)
    note = versus(times, "sandboxed workspace", "plain job", "<= 1.3")
    show("A command in a warm sandbox, round trip", "ms", times, [note])


@_with_worker
def idle_sandboxes(rig: Rig, fleet: Client) -> None:
    whole, own, processes = _idle_cost(rig, fleet, IDLE, sandbox=True)
    figures = {"memory": whole, "of that, the worker's own growth": own}
    verdict = "met" if whole <= 5 else "MISSED"
    notes = [f"{processes:.1f} processes each", f"target <= 5 MiB: {verdict}"]
    show(f"Each of {IDLE} idle sandboxed workspaces", "MiB", figures, notes)


@_with_worker
def proxy_throughput(rig: Rig, fleet: Client) -> None:
    if not shutil.which("curl", path="/usr/local/bin:/usr/bin"):
        print("\nproxy_throughput is left out: it needs curl in /usr", flush=True)
        return
    listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=_serve_zeros, args=(listener,), daemon=True).start()
    host = f"127.0.0.1:{listener.getsockname()[1]}"
    direct = fleet.workspace("direct", network="host")
    proxied = fleet.workspace("proxied", allow_hosts=[host])

    def download(run: Callable[..., Result[bytes]], *options: str) -> float:
        report = "--write-out", "%{size_download} %{time_total}"
        curl = ["curl", "--silent", "--fail", "--output", "/dev/null", *report, *options]
        size, seconds = map(float, run([*curl, f"http://{host}/"], check=True).stdout.split())
        assert size == DOWNLOAD
        return size / seconds / 1e6

    samplers = {
        "direct": partial(download, direct.run),
        "proxy, CONNECT": partial(download, proxied.run, "--proxytunnel"),
        "proxy, plain HTTP": partial(download, proxied.run),
    }
    rates = interleave(samplers, rounds=5)
    notes = [f"{name} / direct = {rates[name] / rates['direct']:.2f}" for name in list(rates)[1:]]
    show("256 MiB from a server on loopback to curl in a sandbox", "MB/s", rates, notes)


def _kinds(image: str) -> dict[str, dict[str, Any]]:
    """The options of a sandbox with limits, by the end of its name in a table."""
    limited = {"image": image, "real_root": True, "memory": "512M", "cpus": 1, "disk": "5G"}
    return {"": limited, ", public network": limited | {"network": "public"}}


def _beside_docker(rig: Rig, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Milliseconds for each, and for `docker run true` if an engine answers."""
    if image := _docker_image():
        # Without --rm, which would count the removal. A workspace's is not counted either.
        label = f"farhand-bench={rig.folder}"
        rig.callback(_remove_containers, label)
        calls = {**calls, _DOCKER: partial(_docker, "run", "--label", label, image, "true")}

    def sample(call: Callable[[], object]) -> float:
        _wait_for_checkpoints(rig)  # Or one candidate would pay for another's.
        return _milliseconds(call)

    samplers = {name: partial(sample, call) for name, call in calls.items()}
    interleave(samplers, rounds=1)
    return interleave(samplers, rounds=20)


def _idle_cost(rig: Rig, fleet: Client, number: int, **options: Any) -> list[float]:
    """For each workspace: all memory, the worker's own part of it, and the processes."""
    worker = psutil.Process(fleet.workers()[0].pid)

    def add(more: int) -> tuple[float, float, int]:
        for _ in range(more):
            fleet.workspace(uuid4().hex, **options).run("echo x > file", check=True)
        _wait_for_checkpoints(rig)
        processes = family(worker)
        return memory_of(processes), memory_of([worker]), len(processes)

    before, after = add(1), add(number)  # The first loads what all of them share.
    return [(new - old) / number for old, new in zip(before, after, strict=True)]


def _serve_zeros(listener: socket.socket) -> None:
    piece = bytes(MIB)
    while True:
        connection, _ = listener.accept()
        with suppress(OSError), connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % DOWNLOAD)
            for _ in range(DOWNLOAD // MIB):
                connection.sendall(piece)


def _wait_for_checkpoints(rig: Rig) -> None:
    until(lambda: not rig.redis.keys("farhand:unsaved:*"), 900)


def _docker(*arguments: str) -> str:
    return subprocess.check_output(["docker", *arguments], stdin=subprocess.DEVNULL, text=True)


def _docker_image() -> str | None:
    try:
        _docker("version")
    except (OSError, subprocess.CalledProcessError):
        return None
    return subprocess.check_output(["scripts/build-debian-image"], text=True).strip()


def _remove_containers(label: str) -> None:
    if containers := _docker("ps", "--all", "--quiet", f"--filter=label={label}").split():
        _docker("rm", "--force", *containers)


def _milliseconds(work: Callable[[], object]) -> float:
    return 1000 * timed(work)
