"""The variables and the shell that a sandbox's jobs start with. None of the worker's is given."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from farhand_protocol.model.sandbox import Mount, SandboxSpec
from farhand_protocol.model.spec import to_bytes
from farhand_worker.sandbox.images.cache import Image
from farhand_worker.sandbox.places import HOME

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def base_variables(
    spec: SandboxSpec, image: Image | None, for_proxy: Mapping[str, str]
) -> dict[bytes, bytes]:
    user = "root" if image else "sandbox"
    # So that a program that the worker finds by name is found here too, once it is mounted.
    mounted = [
        folder
        for folder in os.get_exec_path()
        if any(Path(folder).is_relative_to(Mount.read(each).path) for each in spec.mounts)
    ]
    variables = {"LANG": "C.UTF-8", "USER": user, "LOGNAME": user, "PATH": _PATH}
    variables |= image.env if image else {}
    variables["PATH"] = ":".join([f"{HOME}/.local/bin", *mounted, variables["PATH"]])
    variables |= {"HOME": HOME, **for_proxy}
    return {to_bytes(name): to_bytes(value) for name, value in variables.items()}


def find_shell(image: Image | None) -> bytes:
    if image is None:
        return os.fsencode(shutil.which("bash", path=_PATH) or "/bin/sh")
    places = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")
    # Not through a link that would lead to the worker's own files.
    found = (it for it in places if Path(f"{image.root}{it}").resolve().is_relative_to(image.root))
    return next((it for it in found if os.path.exists(f"{image.root}{it}")), "/bin/sh").encode()
