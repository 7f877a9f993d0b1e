"""Copies Claude's conversations into their workspace for its checkpoints, and back out of it."""

import asyncio
import json
import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.names import new_id
from farhand_worker.config.secret_files import read_secrets
from farhand_worker.sandbox.access import Access
from farhand_worker.sandbox.places import HOME, SHARED, WRITTEN
from farhand_worker.workspaces.checkpoints import parts
from farhand_worker.workspaces.checkpoints.conversations import Transcripts, is_among_files
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import CHECKPOINT_HELPER, Tools

# Beside the workspaces' folders. A job could write in those, and so choose which secrets are read.
_NOTES = ".conversations"


class _Note(msgspec.Struct):
    """What a worker that is started again must know of a workspace's agents."""

    transcripts: set[Transcripts] = set()
    secret_names: set[str] = set()


class ConversationKeeper:
    """Its methods raise FarhandError or OSError."""

    def __init__(self, tools: Tools, secrets_folder: Path | None) -> None:
        self._tools = tools
        self._secrets_folder = secrets_folder
        # By the workspace's id. A secret's file may have changed since an agent was given it.
        self._given = defaultdict[str, set[bytes]](set)
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def add(
        self,
        home: Home,
        transcripts: set[Transcripts],
        secrets: dict[bytes, bytes],
        access: Access | None,
    ) -> None:
        """For an agent that is about to start. It gets the conversations that it lacks."""
        # A copy that is under way does not know the new secrets. And a slow one could replace a
        # transcript that another session has begun to add to.
        async with self._lock(home):
            self._given[home.root.name].update(secrets.values())
            note = _read_note(home)
            note.transcripts |= transcripts
            note.secret_names |= set(map(os.fsdecode, secrets))
            self._write_note(home, note)
            if any(
                (home.conversations / name).exists() or is_among_files(folder, home)
                for folder, name in transcripts
            ):
                await self._bring(home, transcripts, access)

    async def _bring(
        self, home: Home, transcripts: set[Transcripts], access: Access | None
    ) -> None:
        """An overlay that is mounted may be written only through that mount, which tools lack."""
        over_image = {each for each in transcripts if Path(each.folder).is_relative_to(WRITTEN)}
        passing = f".farhand-{new_id()}"
        places = [
            *transcripts - over_image,
            *((f"/tmp/{passing}/{it.name}", it.name) for it in over_image),
        ]
        await self._tools.run_step("bring_conversations", home, transcripts=places)
        if access and over_image:
            order = {"step": "pass_conversations", "home": f"{SHARED}/{passing}"}
            targets = [(it.folder.removeprefix(WRITTEN), it.name) for it in over_image]
            with tempfile.TemporaryFile() as file:
                await self._tools.files.helpers.run(
                    order | {"transcripts": targets}, file, access.with_root(), CHECKPOINT_HELPER
                )

    async def copy(self, home: Home) -> None:
        """Brings the masked copies up to date."""
        async with self._lock(home):
            if not (transcripts := list((note := _read_note(home)).transcripts)):
                return
            secrets = self._given[home.root.name]
            for name in note.secret_names:
                with suppress(FarhandError):
                    secrets.update(read_secrets(self._secrets_folder, [name]).values())
            with tempfile.TemporaryFile(buffering=0) as file:  # Anyone could read an argument.
                file.write(b"\0".join(secrets))
                file.seek(0)
                await self._tools.run_step(
                    "keep_conversations", home, file, transcripts=transcripts
                )

    def unmasked(self, home: Home) -> list[str]:
        """The names in a layer of the transcripts that lie in its sandbox, which must stay here."""
        folders = [each.folder for each in _read_note(home).transcripts]
        tops = {HOME: parts.HOME, WRITTEN: parts.UPPER, "/tmp": parts.TMP}
        return [
            name + folder.removeprefix(top)
            for folder in folders
            for top, name in tops.items()
            if folder.startswith(top + "/")
        ]

    def _lock(self, home: Home) -> asyncio.Lock:
        return self._locks.setdefault(home.root.name, asyncio.Lock())

    def _write_note(self, home: Home, note: _Note) -> None:
        """It also forgets the workspaces that have been deleted."""
        (folder := home.root.with_name(_NOTES)).mkdir(0o700, exist_ok=True)
        for name in set(os.listdir(folder)) - set(os.listdir(folder.parent)):
            (folder / name).unlink()
            self._given.pop(name, None)
        (draft := folder / ".draft").write_text(json.dumps(msgspec.to_builtins(note)))
        draft.replace(folder / home.root.name)


def _read_note(home: Home) -> _Note:
    with suppress(FileNotFoundError, ValueError):
        stored = (home.root.with_name(_NOTES) / home.root.name).read_bytes()
        return msgspec.convert(json.loads(stored), _Note)
    return _Note()
