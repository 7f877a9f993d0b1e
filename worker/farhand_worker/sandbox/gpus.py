"""The devices and the driver's files of a worker's NVIDIA GPUs."""

import os
import re
import shutil
from collections.abc import Sequence
from functools import cache
from glob import glob
from pathlib import Path
from typing import NamedTuple

from farhand_worker.sandbox.places import DRIVER

_OF_THE_DRIVER = "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"
_FOLDERS = "/usr/lib/*-linux-gnu", "/usr/lib/*-linux-gnu/nvidia/current", "/usr/lib64", "/usr/lib"
_LIBRARIES = "libcuda.so*", "libcudadebugger.so*", "libnvidia-*.so*", "libnvcuvid.so*"


class Gpu(NamedTuple):
    device: str
    uuid: str | None


class Granted(NamedTuple):
    devices: list[str]
    visible: str  # For CUDA_VISIBLE_DEVICES. CUDA's numbers count only the devices that are there.


def grant(booked: Sequence[str]) -> Granted:
    """`booked` are indexes or UUIDs. Those that have no device here keep their names."""
    known, found = _list_gpus(), []
    for name in booked:
        by_uuid = (each for each in known if each.uuid and each.uuid.startswith(name))
        by_index = known[int(name) : int(name) + 1] if name.isdecimal() else []
        found += by_index or list(by_uuid)[:1]
    if len(found) < len(booked):
        return Granted([], ",".join(booked))
    devices = [*(each.device for each in found), *filter(os.path.exists, _OF_THE_DRIVER)]
    return Granted(devices, ",".join(it.uuid or str(index) for index, it in enumerate(found)))


@cache
def driver_files() -> dict[str, str]:
    """By their paths in an image. They must match the worker's kernel, so no image has them."""
    paths = (it for folder in _FOLDERS for name in _LIBRARIES for it in glob(f"{folder}/{name}"))
    files = {
        f"{DRIVER}/lib/{os.path.basename(path)}": path for path in paths if os.path.isfile(path)
    }
    if program := shutil.which("nvidia-smi"):
        files[f"{DRIVER}/bin/nvidia-smi"] = program
    return files


def _list_gpus() -> list[Gpu]:
    """In the order of `nvidia-smi -L`, which is that of the PCI bus."""
    described = []
    for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        fields = dict(re.findall(r"(?m)^(Device Minor|GPU UUID):\s+([\w-]+)$", path.read_text()))
        described.append(Gpu(f"/dev/nvidia{fields.get('Device Minor')}", fields.get("GPU UUID")))
    devices = sorted(glob("/dev/nvidia[0-9]*"), key=lambda path: (len(path), path))
    return [it for it in described if it.device in devices] or [Gpu(it, None) for it in devices]
