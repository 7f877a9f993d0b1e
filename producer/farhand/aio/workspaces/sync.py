"""Sends a workspace what has changed in a folder. The worker remembers what it was sent."""

import asyncio
import logging
import os
import stat
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from typing import IO, NamedTuple

from farhand.aio.backend import Backend
from farhand.aio.workspaces.channel import Channel, operation
from farhand.aio.workspaces.sync_guards import find_waiting, refuse_other_origin, refuse_other_user
from farhand.results.text import printable
from farhand.submission.history import Packer
from farhand.submission.repository import caveats, read_origin, read_repository
from farhand.submission.tree import explained, link_targets, list_members
from farhand_protocol.archive.chunks import Spool
from farhand_protocol.archive.packing import Limit, Member, pack
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.frames import PIECE
from farhand_protocol.model.syncing import (
    Answer,
    Commits,
    History,
    Offer,
    Remembered,
    Repository,
    Request,
    is_inside,
    pack_stamp,
    parse_git_depth,
)

log = logging.getLogger("farhand")


class _Survey(NamedTuple):
    members: dict[bytes, Member]
    offer: Offer


async def sync_folder(
    backend: Backend,
    workspace: str,
    folder: str,
    *,
    force: bool = False,
    git_depth: int | str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> None:
    """The workspace must exist."""
    survey = partial(_survey, folder, parse_git_depth(git_depth))
    if not force:
        await refuse_other_user(backend, workspace)
    # The worker's side starts while the folder is looked at.
    async with operation(backend, workspace, "sync", title=workspace, force=force) as channel:
        found = await asyncio.to_thread(survey, include, exclude)
        remembered = await channel.receive_as(Remembered)
        if not force:
            origins = remembered.origin, found.offer.origin
            await asyncio.to_thread(refuse_other_origin, workspace, folder, *origins)
        patterns = _with_remembered(found.offer, remembered)
        if patterns != (found.offer.include, found.offer.exclude):
            include, exclude = (list(map(os.fsdecode, each)) for each in patterns)
            found = await asyncio.to_thread(survey, include, exclude, quiet=True)
        notices = await _Sync(backend, workspace, channel, folder, found).run()
    for notice in notices:
        log.warning("workspace %s: %s", workspace, printable(notice))


class _Sync:
    def __init__(
        self, backend: Backend, workspace: str, channel: Channel, folder: str, found: _Survey
    ) -> None:
        self._backend, self._workspace, self._channel = backend, workspace, channel
        self._folder = folder
        self._members, self._offer = found
        self._room = 0

    async def run(self) -> list[str]:
        """Return what the caller should be told."""
        await self._channel.send(self._offer)
        self._room = (await self._backend.file_limits()).sync
        request = await self._channel.receive_as(Request)
        if not request.is_empty:
            deleted = await asyncio.to_thread(_deleted, self._folder, request.missing)
            waiting = (
                None if request.is_first else await find_waiting(self._backend, self._workspace)
            )
            await self._channel.send(Answer(deleted, waiting))
        if request.files:
            await self._send_files(request.files)
        notices, repository = [], self._offer.repository
        if repository and request.history:
            notices = await self._send_history(repository, request.history)
        elif repository and repository.prefix and request.is_first and self._offer.git_depth != 0:
            notices.append(
                f"{os.fsdecode(repository.prefix)!r} is a subfolder of its repository, so it "
                "arrives without git; for a checkout, sync the top folder and use --cwd"
            )
        return notices + await self._channel.receive_as(list[str])

    async def _send_files(self, names: list[bytes]) -> None:
        if not self._members.keys() >= set(names):
            raise FarhandError("the worker asks for files that the sync did not offer")
        members = [self._members[name] for name in names]
        with tempfile.TemporaryFile() as file:
            with explained(self._folder):
                targets = link_targets(os.path.realpath(self._folder), members)
                most = Limit(self._room, "FARHAND_MAX_SYNC")
                await asyncio.to_thread(pack, members, file, most, targets=targets)
            self._room -= file.tell()
            spool = Spool(file)
            for chunk in map(spool.read, spool.digests):
                for start in range(0, len(chunk), PIECE):
                    await self._channel.send(chunk[start : start + PIECE])
            await self._channel.send(None)

    async def _send_history(self, repository: Repository, asked: History) -> list[str]:
        with tempfile.TemporaryFile() as file:
            commits, notices = await asyncio.to_thread(self._pack_history, repository, asked, file)
            await self._channel.send(commits)
            await self._channel.send_file(file)
        return notices

    def _pack_history(
        self, repository: Repository, asked: History, file: IO[bytes]
    ) -> tuple[Commits, list[str]]:
        exclude = [os.fsdecode(each) for each in self._offer.exclude]
        with explained(self._folder):
            packer = Packer(self._folder, repository, self._members.keys(), exclude)
            commits = packer.pack(asked, file, self._room)
            once = [] if asked.tips else caveats(self._folder, repository, asked.depth)
            return commits, [*once, *packer.notices]


def _with_remembered(given: Offer, earlier: Remembered) -> tuple[list[bytes], list[bytes]]:
    """The patterns to include and to exclude. Including an excluded one only lifts that."""
    include = [each for each in given.include if each not in earlier.exclude]
    # Nobody has asked for the ignored files of another folder.
    if not include and earlier.origin.folder == given.origin.folder:
        include = earlier.include
    return include, sorted({*earlier.exclude} - {*given.include} | {*given.exclude})


def _survey(
    folder: str,
    depth: int | None,
    include: Sequence[str],
    exclude: Sequence[str],
    quiet: bool = False,
) -> _Survey:
    now = time.time_ns()
    members, folders = {}, {}
    for member in list_members(folder, include, exclude, quiet=quiet):
        if stat.S_ISDIR(member.found.st_mode):
            folders[os.fsencode(member.name)] = member.found.st_mode
        else:
            members[os.fsencode(member.name)] = member
    stamps = {name: pack_stamp(member.found, now) for name, member in members.items()}
    with explained(folder):
        origin = read_origin(folder, repository := read_repository(folder))
    added, left_out = (sorted(set(map(os.fsencode, each))) for each in (include, exclude))
    return _Survey(members, Offer(stamps, folders, repository, depth, origin, added, left_out))


def _deleted(folder: str, names: list[bytes]) -> list[bytes]:
    """The others are still here, and are only left out: excluded, or ignored by now."""
    root = os.fsencode(os.path.realpath(folder))

    def is_here(name: bytes) -> bool:
        parent = os.path.dirname(path := os.path.join(root, name))
        is_file = os.path.islink(path) or os.path.isfile(path)
        return is_file and os.path.realpath(parent) == parent

    return [name for name in names if is_inside(name) and not is_here(name)]
