"""Tries each feature of sandboxes as a worker starts, so that it offers only what works."""

import asyncio
import os
from collections.abc import Awaitable, Callable

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import (
    CAN_BUILD,
    CAN_PULL,
    CAN_SANDBOX,
    FEATURES,
    HAS_PUBLIC_NETWORK,
    HAS_USERS,
    SandboxSpec,
)
from farhand_protocol.model.units import MIB
from farhand_worker.config.logs import log
from farhand_worker.process.commands import CommandFailed, run_command
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox import cures
from farhand_worker.sandbox.builder import Builder, Site
from farhand_worker.sandbox.features import Features
from farhand_worker.sandbox.folders import FILES, SandboxFolders
from farhand_worker.sandbox.limits.cgroups import Group
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.namespaces.users import find_range
from farhand_worker.sandbox.network.public import PublicNetwork

_TIMEOUT = 30
_CHECK = ["/bin/sh", "-c", "test -d /proc/1 && test ! -d /proc/1/root"]


class Trial:
    def __init__(
        self, features: Features, builder: Builder, folders: SandboxFolders, pool: KeeperPool
    ) -> None:
        self._features = features
        self._builder = builder
        self._folders = folders
        self._pool = pool

    async def run(self) -> None:
        """Fills in the features. Raises FarhandError if there can be no sandbox at all."""
        features = self._features
        try:
            await features.one_user.open()
            await self._try_limited()
        except (FarhandError, OSError) as error:
            raise FarhandError(cures.explain_refusal(error)) from None
        causes: dict[str, str | None] = {CAN_SANDBOX: None}
        trials = {CAN_PULL: self._try_images, HAS_USERS: self._try_users}
        trials |= {HAS_PUBLIC_NETWORK: self._try_network, CAN_BUILD: self._try_builds}
        causes |= zip(trials, await asyncio.gather(*map(_why_not, trials.values())), strict=True)
        for needed, label in ((CAN_PULL, HAS_USERS), (HAS_USERS, CAN_BUILD)):
            causes[label] = causes[label] or (causes[needed] and f"it lacks {FEATURES[needed]}")
        features.abilities = [label for label, cause in causes.items() if not cause]
        features.lacks = {FEATURES[label]: cause for label, cause in causes.items() if cause}
        if "cpu" not in features.cgroups.controllers:
            features.lacks["cgroup"] = cures.NO_CGROUP
        for name, cause in features.lacks.items():
            log.info("it offers no %s: %s", name, cause)

    async def _try_limited(self) -> None:
        features = self._features
        try:
            await self._try(SandboxSpec(memory=1024 * MIB), features.one_user)
        except (FarhandError, OSError):
            if not features.cgroups.controllers:
                raise
            features.cgroups.remove_now()
            features.cgroups = Group({})  # It may make groups, but move no process into one.
            await self._try(SandboxSpec(), features.one_user)

    async def _try_images(self) -> None:
        cures.find_programs("skopeo", "umoci")

    async def _try_users(self) -> None:
        if os.geteuid() != 0:
            cures.find_programs("newuidmap")
        await (outer := OuterNamespace(find_range(), self._pool)).open()
        await self._try(SandboxSpec(), outer)
        self._features.all_users = outer

    async def _try_network(self) -> None:
        network = PublicNetwork(*cures.find_programs("slirp4netns", "nft"))
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
            raise FarhandError(cures.NO_TUN)
        self._features.public_network = network
        try:
            await self._try(SandboxSpec(network="public"), self._features.one_user)
        except BaseException:
            self._features.public_network = None
            raise

    async def _try_builds(self) -> None:
        [umoci] = cures.find_programs("umoci")
        self._features.builders = await cures.find_recent("buildah", self._pool), umoci

    async def _try(self, spec: SandboxSpec, outer: OuterNamespace) -> None:
        folder = self._folders.make_for_job()
        sandbox = await self._builder.open_for_jobs(
            spec, Site(folder, folder / FILES, outer), is_throwaway=True
        )
        try:
            await run_command(sandbox.keepers, _CHECK, {})
        except CommandFailed:
            raise FarhandError("a trial command could look into its first process") from None
        finally:
            await sandbox.close()


async def _why_not(trial: Callable[[], Awaitable[None]]) -> str | None:
    try:
        async with asyncio.timeout(_TIMEOUT):
            await trial()
    except (FarhandError, OSError) as error:
        return getattr(error, "strerror", None) or str(error) or "its trial hangs"
    return None
