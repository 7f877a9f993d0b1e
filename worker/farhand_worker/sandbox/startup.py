"""Puts together all that opens sandboxes, as a worker starts."""

import os
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import CAN_BUILD, SandboxSpec
from farhand_worker.config.settings import Settings
from farhand_worker.process.pool import KeeperPool
from farhand_worker.sandbox import cures
from farhand_worker.sandbox.builder import Builder
from farhand_worker.sandbox.features import Features
from farhand_worker.sandbox.folders import SandboxFolders
from farhand_worker.sandbox.images.building import BuildTools, Contexts
from farhand_worker.sandbox.images.images import Images
from farhand_worker.sandbox.images.sources import Sources
from farhand_worker.sandbox.limits.cgroups import find_group
from farhand_worker.sandbox.machine import Machines
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.namespaces.users import Users
from farhand_worker.sandbox.policy import check_allowed, sandbox_user
from farhand_worker.sandbox.trial import Trial


class Parts(NamedTuple):
    features: Features
    folders: SandboxFolders
    builder: Builder
    images: Images
    machines: Machines


async def find_parts(
    settings: Settings,
    pool: KeeperPool,
    folders: SandboxFolders | None,
    redis_socket: str | None,
    env: dict[bytes, bytes],
    contexts: Contexts,
) -> Parts:
    """Raises FarhandError or OSError if this worker can have no sandboxes."""
    cures.check_kernel()
    if pool.is_portable:
        raise FarhandError("sandboxes need /proc, and FARHAND_PORTABLE_PROCESSES unset")
    if not folders:
        raise FarhandError("sandboxes need a --data folder that the worker can write")
    cgroups = find_group(folders.cgroup_name)
    user = Users(*(sandbox_user(settings) or (os.geteuid(), os.getegid()))[:2])
    features = Features(await cures.find_recent("bwrap", pool), OuterNamespace(user, pool), cgroups)
    own = [settings.data, settings.secrets]
    if redis_socket:  # The local cluster has a second one beside it.
        own += [Path(redis_socket), *Path(redis_socket).parent.glob("*.sock")]
    builder = Builder(settings, pool, folders, features, [os.path.realpath(it) for it in own if it])
    try:
        await Trial(features, builder, folders, pool).run()
        folders.outer = features.widest
    finally:
        # A worker that gets no job with a sandbox keeps no process, folder or cgroup for them.
        await folders.remove_of_jobs()
        await cgroups.remove()
        features.widest.dismiss_idle()
        pool.dismiss_idle()

    def check_base(name: str) -> None:
        check_allowed(SandboxSpec(name), settings)

    sources = Sources(pool, env)
    images = Images(
        folders.images,
        settings.image_cache,
        features.widest,
        sources,
        folders.image_keys,
        check_base,
    )
    if features.builders and CAN_BUILD in features.abilities:
        images.tools = BuildTools(*features.builders, features.widest, contexts, builder.for_build)
    return Parts(features, folders, builder, images, Machines(images, folders, features))
