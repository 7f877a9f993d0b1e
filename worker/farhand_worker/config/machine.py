"""What the machine, or the container that the worker is in, really has."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import psutil

from farhand_protocol.model.errors import InvalidInput

_ROOT = Path("/")
_NVIDIA_SMI_TIMEOUT = 30
_GPU_ID = re.compile(r"0|[1-9][0-9]{0,3}|(GPU|MIG)-[A-Za-z0-9/-]{1,80}")


def find_cpus(root: Path = _ROOT) -> float:
    has_affinity = hasattr(os, "sched_getaffinity")
    quotas: list[float] = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for folder in _cgroups("cpu", root):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        with suppress(ValueError, ZeroDivisionError):  # No quota is `max` or -1.
            quota, period = map(int, words)
            quotas.append(quota / period)
    return min(quota for quota in quotas if quota > 0)


def find_memory(root: Path = _ROOT) -> int:
    limits: list[int] = [psutil.virtual_memory().total]
    for folder in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(ValueError):
                limits.append(int(_read(folder / name)))
        # Version 1 also shows the limits of ancestors that a container cannot see.
        stat = _read(folder / "memory.stat")
        limits += map(int, re.findall(r"(?m)^hierarchical_memory_limit ([0-9]+)$", stat))
    return min(limit for limit in limits if limit > 0)


def choose_gpus(option: str, root: Path = _ROOT) -> tuple[str, ...]:
    """The GPUs that `--gpus` means, by the names that a job's CUDA_VISIBLE_DEVICES must use."""
    named = () if option == "all" else _parse_gpus(option)
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return named or _find_gpus(root)
    # CUDA ignores the first entry that is no GPU, such as -1, and all that follow it.
    entries = (each.strip() for each in variable.split(","))
    if not (visible := tuple(dict.fromkeys(takewhile(_GPU_ID.fullmatch, entries)))):
        raise InvalidInput(
            f"--gpus {option}: the worker's CUDA_VISIBLE_DEVICES hides every GPU; "
            "start it without --gpus, or without that variable"
        )
    if set(named) <= set(visible):
        return named or visible
    # A program under that variable counts its GPUs from 0.
    by_position = {str(position): gpu for position, gpu in enumerate(visible)}
    # Under 1,2 two workers with `--gpus 0` and `--gpus 1` would both hand out GPU 1.
    is_ambiguous = len(named) < len(visible) and not by_position.keys().isdisjoint(visible)
    if is_ambiguous or not set(named) <= by_position.keys():
        raise InvalidInput(
            f"--gpus {option}: the worker's CUDA_VISIBLE_DEVICES allows only {','.join(visible)}; "
            "name some of those, or give --gpus all"
        )
    return tuple(by_position[each] for each in named)


def _parse_gpus(option: str) -> tuple[str, ...]:
    ids = tuple(each.strip() for each in option.split(","))
    for gpu in ids:
        if not _GPU_ID.fullmatch(gpu):
            raise InvalidInput(f"--gpus: {gpu!r:.60} is not a GPU's index or UUID (try 0,1)")
        if ids.count(gpu) > 1:
            raise InvalidInput(f"--gpus: the GPU {gpu} is named twice")
    return ids


def _find_gpus(root: Path) -> tuple[str, ...]:
    # CUDA counts from 0, also in a container whose only device is /dev/nvidia3.
    count = _count_listed_gpus() or len(list(root.glob("dev/nvidia[0-9]*")))
    if not count:
        raise InvalidInput(
            "--gpus all: neither `nvidia-smi -L` nor /dev shows a GPU; name them, as in --gpus 0,1"
        )
    return tuple(map(str, range(count)))


def _count_listed_gpus() -> int:
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_NVIDIA_SMI_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return len(re.findall(rb"(?m)^GPU [0-9]+:", listing.stdout))


class Cgroup(NamedTuple):
    version: int
    mount: Path
    inner: Path  # Below `mount`.


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors."""
    for _, mount, inner in own_cgroups(controller, root):
        yield from (mount / each for each in (inner, *inner.parents))


def own_cgroups(controller: str, root: Path = _ROOT) -> Iterator[Cgroup]:
    """This process's, in both versions of cgroups."""
    groups = {}
    for names, path in re.findall(r"(?m)^[0-9]+:([^:\n]*):(.*)$", _read(root / "proc/self/cgroup")):
        if not names or controller in names.split(","):
            groups["cgroup" if names else "cgroup2"] = Path(path)
    mounts = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, mounted_at, kind, options in re.findall(mounts, _read(root / "proc/self/mountinfo")):
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount may begin at its own cgroup, and so lack the start of the path.
            with suppress(ValueError):
                inner = groups[kind].relative_to(_unescape(top))
                mount = root / _unescape(mounted_at).lstrip("/")
                if ".." not in inner.parts:
                    yield Cgroup(2 if kind == "cgroup2" else 1, mount, inner)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
