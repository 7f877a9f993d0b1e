"""The workspace that an integration makes for one agent: its options, and its removal."""

import logging
import os
import secrets
import shlex
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from farhand import (
    AsyncClient,
    AsyncWorkspace,
    Client,
    FarhandError,
    InvalidInput,
    RequestRefused,
    Workspace,
)

log = logging.getLogger("farhand")


class WorkspaceOptions(BaseModel):
    """The keywords of `Client.workspace`. It has no URL, since frameworks log their options."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    sandbox: bool = True
    image: str | None = None
    dockerfile: Path | tuple[Path, Path] | None = None
    build_network: Literal["public", "host"] | None = None
    real_root: bool | None = None  # By default with any image, or an agent could score too low.
    memory: int | str | None = None
    cpus: float | None = None
    disk: int | str | None = None
    allow_hosts: str | tuple[str, ...] | None = None
    network: Literal["public", "host"] | None = None
    mounts: Path | tuple[Path, ...] | None = None
    secrets: str | tuple[str, ...] | None = None
    queue: str | None = None
    labels: dict[str, str] = {}  # Not `on`, which YAML reads as True.
    env: dict[str, str] = {}
    sync: Path | None = None
    include: str | tuple[str, ...] | None = None
    exclude: str | tuple[str, ...] | None = None
    git_depth: int | str | None = None
    setup: str | None = None
    idle_expiry: float | str | None = None
    move_after: float | str | None = None

    def __hash__(self) -> int:
        return hash((self.image, self.queue, self.sync))

    @property
    def has_image(self) -> bool:
        return bool(self.image or self.dockerfile)

    def keywords(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in WorkspaceOptions.model_fields}
        given["on"] = given.pop("labels")
        given["real_root"] = self.has_image if self.real_root is None else self.real_root
        given["require_whole"] = True  # An eval must not go on from the wrong state.
        return given


def new_name(framework: str) -> str:
    return f"{framework}-{secrets.token_hex(6)}"


async def reopen(fleet: AsyncClient, name: str, options: WorkspaceOptions) -> AsyncWorkspace:
    """A handle for another client, which neither creates nor syncs."""
    try:
        await fleet._workspace(name).status()
    except InvalidInput:
        raise RequestRefused(f"workspace {name} has been removed") from None
    return await fleet.workspace(name, sandbox=options.sandbox, image=options.image)


async def discard(fleet: AsyncClient, name: str) -> None:
    """Remove a workspace with whatever it holds, if it came to exist."""
    with _warning_if_left(name):
        await fleet._workspace(name).remove(force=True)


async def release(fleet: AsyncClient, name: str, synced: Path | None) -> None:
    """Remove a workspace, unless it has changes that belong in the folder `synced`."""
    if synced is None:
        await discard(fleet, name)
        return
    with _warning_if_left(name), _advice_if_kept(name, synced):
        await fleet._workspace(name).stop()
        await fleet._workspace(name).remove()


class OwnedWorkspace:
    """A new workspace that is released with `close`, with this object, or as Python exits."""

    def __init__(self, framework: str, options: WorkspaceOptions, url: str | None = None) -> None:
        fleet, name = Client(url), new_name(framework)
        try:
            self.space: Workspace = fleet.workspace(name, **options.keywords())
        except BaseException:
            _release_and_close(fleet, name, None, os.getpid())
            raise
        synced = options.sync and options.sync.resolve()
        # After the client's first call: finalizers run newest first, and this one needs the client.
        self.close = weakref.finalize(self, _release_and_close, fleet, name, synced, os.getpid())


def _release_and_close(fleet: Client, name: str, synced: Path | None, owner: int) -> None:
    if os.getpid() != owner:
        return
    if threading.current_thread().name == "farhand":
        # Garbage collection has run in a client's own thread, which must not wait for itself.
        arguments = fleet, name, synced, owner
        threading.Thread(target=_release_and_close, args=arguments, daemon=False).start()
        return
    with fleet, _warning_if_left(name):
        fleet._call(lambda aio: release(aio, name, synced))


@contextmanager
def _advice_if_kept(name: str, synced: Path) -> Iterator[None]:
    """Printed and not logged, since a framework's logging may hide it."""
    try:
        yield
    except RequestRefused as refusal:
        # The refusal has a command for each kind of work, and each must run in the synced folder.
        apply = f"`cd {shlex.quote(str(synced))} && farhand apply "
        print(f"farhand: kept: {str(refusal).replace('`farhand apply ', apply)}", file=sys.stderr)


@contextmanager
def _warning_if_left(name: str) -> Iterator[None]:
    """An error here would hide the one that ended the agent."""
    try:
        yield
    except InvalidInput:
        pass  # There is no such workspace.
    except FarhandError as error:
        log.warning("workspace %s may be left (`farhand workspace rm %s`): %s", name, name, error)
