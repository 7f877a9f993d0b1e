"""Decides once how a sandbox uses its image, and keeps that in the sandbox's folder."""

import asyncio
import os
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import SandboxSpec
from farhand_worker.sandbox import folders as part
from farhand_worker.sandbox.environment import PLAIN_VARIABLES, path_with_local
from farhand_worker.sandbox.features import Features
from farhand_worker.sandbox.folders import SandboxFolders
from farhand_worker.sandbox.images.cache import Record
from farhand_worker.sandbox.images.images import Images
from farhand_worker.sandbox.images.pulling import IdsTooHigh
from farhand_worker.sandbox.images.sources import NoSuchImage
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.places import FOLDER
from farhand_worker.sandbox.policy import find_private_mount
from farhand_worker.sandbox.tenant import Tenant

# An image's user as a uid and a gid, its shell, and for its WORKDIR and /workspace where each
# leads and whether it exists.
_Facts = tuple[tuple[int, int], str, list[tuple[str, bool]]]
# Covered by other mounts, so none of them can be the jobs' folder.
_SPECIAL = "/proc", "/sys", "/dev"
_ONE_USER_AS_SOURCE = "it is a copy of a workspace that had only one"


class Machine(msgspec.Struct, frozen=True, omit_defaults=True):
    key: str
    digest: str
    env: dict[str, str]
    shell: str
    folder: str = FOLDER  # Where its jobs run.
    has_folder: bool = False  # The image has that.
    start: dict[str, list[str]] = {}  # See `Record`.
    first_uid: int | None = None  # Of its range. Without one, `why_one_user` says why.
    why_one_user: str = ""
    user: str = ""  # Its jobs', and then that user's uid and gid.
    ids: tuple[int, int] = (0, 0)
    binds_home: bool = False  # HOME and /tmp are folders of their own, as without an image.


def read_machine(folder: Path) -> Machine | None:
    try:
        return msgspec.json.decode((folder / part.MACHINE).read_bytes(), type=Machine)
    except FileNotFoundError:
        return None


class Machines:
    def __init__(self, images: Images, folders: SandboxFolders, features: Features) -> None:
        self._images = images
        self._folders = folders
        self._features = features
        self._facts: dict[str, _Facts] = {}  # By an image's key.
        self._locks = WeakValueDictionary[Path, asyncio.Lock]()

    def owner_of(self, machine: Machine | None) -> tuple[int, int]:
        """The machine's ids of the user that a sandbox's jobs have."""
        (uid, gid), users = machine.ids if machine else (0, 0), self.outer_of(machine).users
        return users.uid + uid, users.gid + gid

    def outer_of(self, machine: Machine | None) -> OuterNamespace:
        if not machine or machine.first_uid is None:
            return self._features.one_user
        if not (outer := self._features.all_users) or outer.users.uid != machine.first_uid:
            raise FarhandError(
                f"its files belong to the uids from {machine.first_uid} on, "
                "which this worker no longer has (see `farhand doctor`)"
            )
        return outer

    async def prepare(
        self,
        spec: SandboxSpec,
        folder: Path,
        files: Path,
        tenant: Tenant,
        like: Machine | None = None,
    ) -> Machine:
        """Afterwards the image is on this worker. `files` is the folder in which jobs work."""
        if machine := read_machine(folder):
            await self._images.get(
                spec, machine.digest, machine.key, self.outer_of(machine), tenant.warn
            )
            return machine
        if like:
            return await self._keep(
                await self._like(like, spec, folder, files, tenant), folder, files
            )
        if (folder / part.UPPER).exists():
            return await self._keep(await self._from_format_1(spec, folder, tenant), folder, files)
        why_one_user = self._why_one_user(spec, tenant)
        try:
            machine = await self._choose(spec, folder, files, why_one_user, tenant)
        except IdsTooHigh as error:
            if spec.real_root:
                raise
            tenant.warn(f"its image has only one user, since {(why := str(error))}")
            machine = await self._choose(spec, folder, files, why, tenant)
        return await self._keep(machine, folder, files)

    async def _like(
        self, like: Machine, spec: SandboxSpec, folder: Path, files: Path, tenant: Tenant
    ) -> Machine:
        """A copy has one user or all of them as its source had, whatever this worker could give."""
        why_one_user = like.why_one_user and _ONE_USER_AS_SOURCE
        if not (why_one_user or self._features.all_users):
            cause = self._features.why_no_users
            raise FarhandError(f"its files have several owners, and this worker has one: {cause}")
        own = await self._choose(spec, folder, files, why_one_user, tenant)
        return msgspec.structs.replace(
            like, key=own.key, digest=own.digest, first_uid=own.first_uid
        )

    def _why_one_user(self, spec: SandboxSpec, tenant: Tenant) -> str:
        """Empty if it can have them all."""
        why = ""
        if not self._features.all_users:
            why = f"its worker has no range of uids: {self._features.why_no_users}"
        elif mount := find_private_mount(spec, self._features.one_user.users):
            why = f"--mount {mount} is not open to all users, so only the worker's own can use it"
        if why and spec.real_root:
            raise FarhandError(f"it needs real root, but {why}")
        if why and self._features.all_users:
            tenant.warn(f"its image has only one user, since {why}")
        return why

    async def _choose(
        self, spec: SandboxSpec, folder: Path, files: Path, why_one_user: str, tenant: Tenant
    ) -> Machine:
        outer = (not why_one_user and self._features.all_users) or self._features.one_user
        resolve = partial(self._images.resolve, spec, tenant.warn)
        digest = await tenant.pin(resolve)
        try:
            image = await self._fetch(spec, digest, folder, outer, tenant)
        except NoSuchImage:
            # A workspace that has moved must not lose its work for want of the same image.
            if files.parent == folder or digest == (latest := await resolve()):
                raise
            tenant.warn(f"the image that it began with is gone, so it has {latest} now")
            image = await self._fetch(spec, latest, folder, outer, tenant)
        ids, shell, (workdir, usual) = await self._inspect(image, outer)
        is_usable = workdir[0] != "/" and not any(map(Path(workdir[0]).is_relative_to, _SPECIAL))
        place, has_folder = workdir if spec.in_workdir and is_usable else usual
        machine = Machine(image.key, image.digest, image.env, shell, place, has_folder, image.start)
        if not why_one_user:
            return msgspec.structs.replace(
                machine, first_uid=outer.users.uid, user=image.user, ids=ids
            )
        if ids[0]:
            tenant.warn(
                f"it runs as root, and not as the image's user {image.user!r:.60}: {why_one_user}"
            )
        return msgspec.structs.replace(machine, why_one_user=why_one_user)

    async def _from_format_1(self, spec: SandboxSpec, folder: Path, tenant: Tenant) -> Machine:
        """What one user has written over an image, with a HOME beside it, stays as it is."""
        key, outer = (folder / part.IMAGE_KEY).read_text(), self._features.one_user
        image = await self._images.get(spec, "", key, outer, tenant.warn)
        env = PLAIN_VARIABLES | {"USER": "root", "LOGNAME": "root"} | image.env
        env |= {"HOME": PLAIN_VARIABLES["HOME"], "PATH": path_with_local(env["PATH"])}
        _, shell, _ = await self._inspect(image, outer)
        why = "Farhand 0.1.0 made it; make a new one"
        return Machine(key, "", env, shell, why_one_user=why, binds_home=True)

    async def _fetch(
        self, spec: SandboxSpec, digest: str, folder: Path, outer: OuterNamespace, tenant: Tenant
    ) -> Record:
        key = self._images.key_of(spec, digest, outer)
        if not read_machine(folder):
            (folder / part.IMAGE_KEY).write_text(key)
        return await self._images.get(spec, digest, key, outer, tenant.warn)

    async def _inspect(self, image: Record, outer: OuterNamespace) -> _Facts:
        if image.key not in self._facts:
            root, folders = self._images.root_of(image.key), [image.workdir or "/", FOLDER]
            async with outer.overseer() as overseer:
                done = await overseer.perform("inspect_image", str(root), image.user, folders)
            self._facts[image.key] = done.result
        return self._facts[image.key]

    async def _keep(self, machine: Machine, folder: Path, files: Path) -> Machine:
        async with self._locks.setdefault(folder, asyncio.Lock()):
            if earlier := read_machine(folder):
                return earlier
            await self._give(machine, folder, files)
            (draft := folder / f"{part.MACHINE}.new").write_bytes(msgspec.json.encode(machine))
            draft.rename(folder / part.MACHINE)
            return machine

    async def _give(self, machine: Machine, folder: Path, files: Path) -> None:
        if machine.first_uid is None:
            return
        outer = self.outer_of(machine)
        owners = [(str(files), *machine.ids)]
        if files.parent != folder:
            if _has_entries(files):  # It was synced before it had its image.
                await outer.run("chown", "-hR", "+{}:+{}".format(*machine.ids), "--", files.parent)
                await outer.perform("give", [(str(files.parent), outer.workers_id, -1)])
            # The worker owns a workspace's records, and its tools reach them through the group.
            files.parent.chmod(0o770)
            owners.append((str(files.parent), outer.workers_id, machine.ids[1]))
        await outer.perform("give", owners)


def _has_entries(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return False
