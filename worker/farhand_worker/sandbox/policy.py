"""Which sandboxes a worker gives, and as which user."""

import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import Mount, SandboxSpec
from farhand_worker.config.settings import Settings, state_folder
from farhand_worker.keeper.channel import User
from farhand_worker.sandbox.images.refs import Layout, read_ref
from farhand_worker.sandbox.namespaces.users import Users

_NOBODY = 65534


def sandbox_user(settings: Settings) -> User | None:
    """None for the worker's own."""
    if account := settings.run_as:
        return account.uid, account.gid, account.groups
    if os.geteuid() != 0:
        return None
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        return _NOBODY, _NOBODY, []
    return nobody.pw_uid, nobody.pw_gid, []


def check_allowed(spec: SandboxSpec, settings: Settings) -> None:
    if settings.require_sandbox:
        most = replace(spec, network=None if spec.allow_hosts else "public", mounts=settings.mounts)
        excess = "--build-network host" if spec.build_network == "host" else spec.what_exceeds(most)
        if excess:
            listed = f" (it allows {', '.join(settings.mounts)})" if settings.mounts else ""
            raise FarhandError(
                f"worker {settings.name} has --require-sandbox, and refuses {excess}"
                + listed * excess.startswith("--mount")
            )
        if spec.image and isinstance(source := read_ref(spec.image), Layout):
            layout = Path(os.path.realpath(source.folder))
            # The worker pulls it outside any sandbox, and would follow a job's links.
            paths = (Mount.read(each).path for each in settings.mounts)
            fixed = (each for each in paths if not _writable_on_the_way(each, settings))
            is_listed = any(layout.is_relative_to(os.path.realpath(each)) for each in fixed)
            if not is_listed or _writable_on_the_way(source.folder, settings):
                raise FarhandError(
                    f"worker {settings.name} has --require-sandbox, and refuses --image "
                    f"{spec.image}, which lies outside the read-only mounts on its --mount list"
                )


def check_mount(mount: Mount, real: str, settings: Settings) -> None:
    """`real` is what has been opened for it."""
    for folder in _writable_on_the_way(mount.path, settings):
        if not Path(real).is_relative_to(folder):
            raise FarhandError(f"--mount {mount.path}: a link leads out of {folder}")
    _check_reachable(mount, real, settings)


def find_private_mount(spec: SandboxSpec, user: Users) -> str | None:
    """One that gives this user more than it gives others, as which an image's users all count."""
    for mount in map(Mount.read, spec.mounts):
        with suppress(OSError):  # Opening the sandbox will name the fault.
            found = os.stat(mount.path)
            shift = 6 if found.st_uid == user.uid else 3 if _has_group(user, found.st_gid) else 0
            needed = 0o7 if mount.is_writable or stat.S_ISCHR(found.st_mode) else 0o5
            if (found.st_mode >> shift) & needed & ~found.st_mode:
                return mount.path
    return None


def _has_group(user: Users, gid: int) -> bool:
    with suppress(KeyError):
        return gid in os.getgrouplist(pwd.getpwuid(user.uid).pw_name, user.gid)
    return gid == user.gid


def local_state(settings: Settings) -> list[str]:
    """No mount may show it: a local cluster has its sockets there, and every job's variables."""
    own = [state_folder()]
    if ((local := settings.data.parent / "cluster") / "cluster.lock").exists():
        own.append(local)
    return [os.path.realpath(each) for each in own]


def _writable_on_the_way(path: str, settings: Settings) -> list[str]:
    """The listed mounts that `path` passes through, and in which a job may have put a link."""
    steps = [Path(os.path.realpath(each)) for each in (Path(path), *Path(path).parents)]
    mounts = map(Mount.read, settings.mounts)
    writable = (os.path.realpath(each.path) for each in mounts if each.is_writable)
    return [folder for folder in writable if any(each.is_relative_to(folder) for each in steps)]


def _check_reachable(mount: Mount, real: str, settings: Settings) -> None:
    """Root makes the mount, which must not get the --run-as user past a closed folder."""
    account = settings.run_as
    if account is None or mount.path in [Mount.read(each).path for each in settings.mounts]:
        return
    for folder in Path(real).parents:
        found = folder.stat()
        if found.st_uid == account.uid:
            needed = stat.S_IXUSR
        else:
            needed = stat.S_IXGRP if found.st_gid in account.groups else stat.S_IXOTH
        if not found.st_mode & needed:
            raise FarhandError(f"--mount {mount.path}: the jobs' user may not enter {folder}")
