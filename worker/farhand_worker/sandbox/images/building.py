"""Builds a Dockerfile with buildah, in a sandbox that has the network of the job and no more."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import SandboxSpec
from farhand_worker.process.commands import CommandFailed, printable, run_command
from farhand_worker.sandbox.access import Access
from farhand_worker.sandbox.images.cache import ROOT, Draft
from farhand_worker.sandbox.images.dockerfile import find_bases
from farhand_worker.sandbox.images.manifests import Config, Defaults, read_config
from farhand_worker.sandbox.images.sources import LAYOUT, TAG
from farhand_worker.sandbox.namespaces.outer import OuterNamespace

_SCRATCH, _RESULT = "/build", "/built"
_MOST_LINES, _LAST_LINES, _LONGEST_LINE = 5000, 10, 500
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# What buildah says as it moves layers.
_CHATTER = re.compile(
    r"Getting image source signatures|Copying (blob|config) .*|Writing manifest to .*"
    r"|Storing signatures|(\[.*\] )?COMMIT .*|(--> )?[0-9a-f]{11,64}"
)
# With this, buildah looks for no program that sets up networks. It uses the sandbox's as it is.
_SETTINGS = {
    "containers.conf": (
        f'[network]\nnetwork_backend = "netavark"\n[engine]\nhelper_binaries_dir = ["{_SCRATCH}"]\n'
    ),
    "netavark": "",
    "storage.conf": (
        '[storage]\ndriver = "overlay"\n'
        f'graphroot = "{_SCRATCH}/storage"\nrunroot = "{_SCRATCH}/run"\n'
    ),
    "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    "ignore": "",
}
_VARIABLES = {
    # After pivot_root, buildah 1.39 remounts the sandbox's root, which it may not. So use chroot.
    "BUILDAH_NOPIVOT": "true",
    "CONTAINERS_CONF": f"{_SCRATCH}/containers.conf",
    "CONTAINERS_STORAGE_CONF": f"{_SCRATCH}/storage.conf",
    **dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], f"{_SCRATCH}/tmp"),
}


class Contexts(Protocol):
    """The archives of Dockerfiles, in Redis."""

    async def read_dockerfile(self, archive: str) -> str: ...

    async def unpack(self, archive: str, folder: str, access: Access) -> None: ...


class BuildTools(NamedTuple):
    buildah: str
    umoci: str
    outer: OuterNamespace
    contexts: Contexts
    # Takes the network, the folders to bind writable and those to bind read-only, by their targets.
    open_sandbox: Callable[
        [SandboxSpec, Mapping[str, Path], Mapping[str, Path], Callable[[str], None]],
        AbstractAsyncContextManager[Access],
    ]


class _Output:
    def __init__(self, say: Callable[[str], None], names: Mapping[str, str]) -> None:
        self._say = say
        self._names = names  # What the user calls each base.
        self._unfinished, self._count = b"", 0
        self.last: deque[str] = deque(maxlen=_LAST_LINES)

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[-4 * _LONGEST_LINE :]
        for line in (each.rstrip(b"\r").rpartition(b"\r")[2] for each in lines):
            text = printable(_ESCAPE.sub("", line.decode(errors="replace")))[:_LONGEST_LINE]
            for inside, name in self._names.items():
                text = text.replace(inside, name)
            if text and not _CHATTER.fullmatch(text):
                self.last.append(text)
                self._count += 1
                if self._count <= _MOST_LINES:
                    self._say(text if self._count < _MOST_LINES else "(the rest is not shown)")


async def build(
    tools: BuildTools, spec: SandboxSpec, bases: Mapping[str, Path], draft: Draft
) -> Defaults:
    """`bases` are the layouts of the images that it names. All of the result is untrusted."""
    assert spec.dockerfile
    scratch, root = draft.folder / "build", draft.folder / ROOT
    for folder in (scratch, scratch / "tmp", root):
        folder.mkdir()
    for name, text in _SETTINGS.items():
        (scratch / name).write_text(text)
    (scratch / "netavark").chmod(0o755)
    await tools.outer.run("chown", "-R", "0:0", scratch, root)
    await tools.outer.run("chmod", "-R", "a+rX", root, *bases.values())

    shown = {f"/bases/{number}": layout for number, layout in enumerate(bases.values())}
    names = {f"oci:{place}:{TAG}": name for place, name in zip(shown, bases, strict=True)}
    places = {name: place for place, name in names.items()}
    # buildah looks a base up before it fills in its arguments, or after, as its version has it.
    for written, name in find_bases(await tools.contexts.read_dockerfile(spec.dockerfile)).items():
        places[written] = places.get(name, name)
    for program in (tools.buildah, tools.umoci):
        if not program.startswith("/usr/"):  # Its libraries lie beside its folder, as in conda.
            shown |= {
                str(it): it
                for it in (Path(program), Path(program).parents[1] / "lib")
                if it.exists()
            }
    network = spec.build_network or spec.network
    own = SandboxSpec(allow_hosts=[] if network else spec.allow_hosts, network=network)
    async with tools.open_sandbox(
        own, {_SCRATCH: scratch, _RESULT: root}, shown, draft.say
    ) as access:
        await tools.contexts.unpack(spec.dockerfile, f"{_SCRATCH}/source", access)
        config = await _run(tools, access, places, _Output(draft.say, names), draft)
    await tools.outer.remove(scratch)
    return config.config or Defaults()


async def _run(
    tools: BuildTools, access: Access, places: Mapping[str, str], output: _Output, draft: Draft
) -> Config:
    async def look() -> None:
        draft.check_size(await draft.measure() // 3)  # It is there as layers, packed and unpacked.

    env = access.variables | {os.fsencode(k): os.fsencode(v) for k, v in _VARIABLES.items()}
    argv = [tools.buildah, "build", "--isolation=chroot", "--network=host", "--format=docker"]
    argv += ["--signature-policy=policy.json", "--ignorefile=ignore", "--file=source/Dockerfile"]
    argv += [f"--build-context={name}=container-image://{place}" for name, place in places.items()]
    argv += [f"--tag=oci:{LAYOUT}:{TAG}", "source/context"]
    try:
        await run_command(access, argv, env, cwd=_SCRATCH, look=look, on_output=output.feed)
    except CommandFailed:
        output.feed(b"\n")
        has_network = access.sandbox.spec.network or access.sandbox.spec.allow_hosts
        hint = "" if has_network else " (it had no network; --build-network public gives it one)"
        raise FarhandError(f"it ended with: {' | '.join(output.last)}{hint}") from None
    unpack = [tools.umoci, "raw", "unpack", "--image", f"{LAYOUT}:{TAG}", _RESULT]
    await run_command(access, unpack, env, cwd=_SCRATCH, look=look)
    return await read_config(
        lambda name: run_command(access, ["cat", f"{LAYOUT}/{name}"], env, cwd=_SCRATCH)
    )
