"""Restores a workspace that has moved here, for the first job that needs it."""

import asyncio
import os
import tempfile
from collections.abc import Coroutine
from weakref import WeakValueDictionary

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.states import State
from farhand_protocol.model.status import format_time, from_milliseconds
from farhand_protocol.store.worker import WorkspaceClaim
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.keeper.channel import Launch
from farhand_worker.sandbox.access import Access
from farhand_worker.workspaces.checkpoints.conversation_keeper import ConversationKeeper
from farhand_worker.workspaces.checkpoints.conversations import find_transcripts
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.tools import CHECKPOINT_HELPER, Tools


class Restorer:
    """Its steps raise NotRun."""

    def __init__(self, tools: Tools, conversations: ConversationKeeper) -> None:
        self._tools = tools
        self._conversations = conversations
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def restore_files(
        self, attempt: Attempt, spec: Spec, claim: WorkspaceClaim, home: Home
    ) -> None:
        await _prepare(attempt, claim, self._unpack(claim, home))
        # Nobody reads the notices of a session's process, or of a command without a slot.
        is_read = spec.operation or not (claim.slotless or spec.hosting)
        if claim.restored_from and is_read and not os.path.lexists(home.reported):
            time = format_time(from_milliseconds(claim.restored_from))
            attempt.warn(f"workspace {claim.name} was restored here from its checkpoint of {time}")
            if not spec.operation:  # The first job is told as well.
                home.reported.mkdir()
                attempt.restored = True

    def needs_set_up(self, home: Home) -> bool:
        return home.setup.exists() and not os.path.lexists(home.set_up)

    async def set_up_again(
        self,
        attempt: Attempt,
        claim: WorkspaceClaim,
        home: Home,
        like: Launch,
        access: Access | None,
    ) -> None:
        """In the folder and with the variables of `like`."""
        await _prepare(attempt, claim, self._set_up(home, like, access))

    async def bring_conversations(
        self, attempt: Attempt, claim: WorkspaceClaim, home: Home, launch: Launch
    ) -> None:
        """Call before Claude starts. From then on its conversations are saved too."""
        access = attempt.sandbox
        found = find_transcripts(launch, home, access.sandbox.inside if access else None)
        await _prepare(
            attempt, claim, self._conversations.add(home, found, attempt.secrets, access)
        )

    async def _unpack(self, claim: WorkspaceClaim, home: Home) -> None:
        async with self._locks.setdefault(f"files {claim.id}", asyncio.Lock()):
            if claim.checkpoint and not home.restored.exists():
                with tempfile.TemporaryFile() as chunks:
                    await self._tools.files.fetch(claim.checkpoint, chunks)
                    await self._tools.run_step("restore", home, chunks)

    async def _set_up(self, home: Home, like: Launch, access: Access | None) -> None:
        async with self._locks.setdefault(f"set-up {home.root.name}", asyncio.Lock()):
            if os.path.lexists(home.set_up):
                return
            order = {"step": "set_up", "home": "", "cwd": os.fsdecode(like.cwd)}
            order["shell"] = os.fsdecode(like.shell)
            # A job may have put a link or a pipe in its place.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(home.setup, flags), "rb") as text:
                await self._tools.files.helpers.run(
                    order, text, access, CHECKPOINT_HELPER, like.base_env | like.env
                )
            home.set_up.mkdir()


async def _prepare(
    attempt: Attempt, claim: WorkspaceClaim, work: Coroutine[None, None, None]
) -> None:
    try:
        await attempt.prepare(work)
    except (FarhandError, OSError) as error:
        message = f"its workspace {claim.name} could not be restored: {error}"
        raise outcomes.NotRun(Outcome(State.FAILED, "bad_workspace", message)) from None
