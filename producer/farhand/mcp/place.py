"""Where the server's commands run: in one workspace, or else on one worker."""

import asyncio
import secrets
from contextlib import aclosing, suppress
from typing import Any

from farhand import (
    AsyncClient,
    AsyncJob,
    AsyncShell,
    AsyncWorkspace,
    FarhandError,
    InvalidInput,
    Notice,
    RequestRefused,
    Result,
    WorkerStatus,
    WorkspaceStatus,
)
from farhand.mcp.notices import Notices
from farhand.results.fit import Demand, could_take
from farhand.submission.keywords import SandboxOptions

_SYNC = "sync", "include", "exclude", "git_depth"
_SANDBOX = SandboxOptions.__optional_keys__
_SCRIPT_TIMEOUT, _SLOT_TIMEOUT = 120, 30


class Place:
    """`options` are the verb's. Jobs go to `scoped`, unless they are detached."""

    def __init__(self, fleet: AsyncClient, scoped: AsyncClient, options: dict[str, Any]) -> None:
        self.fleet = fleet
        self.notices = Notices()
        self.worker: str | None = None  # The last that was chosen, or that ran a script.
        self._scoped = scoped
        self._options = {name: value for name, value in options.items() if value}
        self._own_name = f"mcp-{secrets.token_hex(6)}"
        # A synced or sandboxed job would lose its files as it ends.
        needs_one = self._only("sync", *_SANDBOX - {"secrets"})
        self.workspace: str | None = options.get("workspace") or (
            self._own_name if needs_one else None
        )
        # Whether the model's commands are sandboxed, so that no other tool may lead out.
        self.is_confined = bool(self._only(*_SANDBOX - {"secrets"}))
        self._space: AsyncWorkspace | None = None
        self._recipe: dict[str, Any] | None = None
        self._last_seen: tuple[str | None, str | None] | None = None
        self._preparing = asyncio.Lock()
        self._has_own_shell = self._has_detached = False

    @property
    def tags(self) -> dict[str, str]:
        """They tell a model's jobs, also an earlier server's, from the workspace's other jobs."""
        return {"mcp": self.workspace} if self.workspace else {}

    def stored_name(self, name: str | None) -> str | None:
        """For a confined model's shell or job, since the plain name may be somebody else's."""
        return f"mcp/{self.workspace}/{name}" if name and self.is_confined else name

    async def look_for_a_sandbox(self) -> None:
        """Before each tool call: a workspace or a worker may impose one that no option names."""
        if self.is_confined:
            return
        if self.workspace and "sync" not in self._options:
            # No option makes it, and the name may be a typo for one that has a sandbox.
            space: WorkspaceStatus | None = await self.fleet._workspace(self.workspace).status()
        else:
            space = await self._status()
        if space and space.sandbox is not None:
            # Its Dockerfile is known only by a digest, and its cores and memory are no job's own.
            same = space.sandbox.keys() & _SANDBOX - {"dockerfile", "build_network"}
            self._options |= {"sandbox": True, **{name: space.sandbox[name] for name in same}}
            self._recipe, self.is_confined = None, True
            return
        workers = await (self.fleet.workers() if space else self._candidates())
        chosen = [each for each in workers if each.name == (space or self).worker]
        if any(each.requires_sandbox for each in chosen or workers):
            self.workspace, self.is_confined = self.workspace or self._own_name, True

    async def submit(self, command: str, *, detach: bool, **options: Any) -> AsyncJob:
        self._has_detached |= detach
        client = self.fleet if detach else self._scoped
        if self.workspace:
            space = await self._prepare(client)
            options["name"] = self.stored_name(options.get("name"))
            return await space.submit(command, tags=self.tags, **options, **self._only(*_SANDBOX))
        return await client.submit(command, **options, **await self._route())

    async def shell(self, key: str | None) -> AsyncShell:
        self._has_detached |= bool(key)
        self._has_own_shell |= not key
        if self.workspace:
            space = await self._prepare(self._scoped)
            return space.shell(self.stored_name(key) or self._own_name, **self._only(*_SANDBOX))
        if key and (found := await self.fleet.shell(key).status()) and found.worker:
            return self._scoped.shell(key, **self._only("secrets"))  # It stays where it is.
        return self._scoped.shell(key or self._own_name, **await self._route())

    async def prepare_files(self) -> AsyncWorkspace | None:
        """A refused sync is only a notice here, so that a model can look at the conflict."""
        if not self.workspace:
            return None
        try:
            return await self._prepare(self._scoped)
        except RequestRefused as error:
            if "sync" not in self._options or not await self._status():
                raise
            space = await self._prepare(self._scoped, sync=False)
            self.notices.add(f"not synced: {error}")
            return space

    async def run_script(self, argv: list[str], data: bytes | None) -> Result[bytes]:
        """After `prepare_files`. It leaves no job, and in a workspace it needs no slot."""
        options: dict[str, Any] = {"stdin": data is not None, "timeout": _SCRIPT_TIMEOUT}
        if self.workspace:
            starting = self._scoped.exec(argv, workspace=self.workspace, **options)
        else:
            options |= await self._route() | {"secrets": None}
            starting = self._scoped.stream(argv, front=True, queue_timeout=_SLOT_TIMEOUT, **options)
        async with starting as job:
            if data is not None:
                with suppress(RequestRefused):  # It has ended, and its result says why.
                    await job.write(data)
                    await job.close_stdin()
            result = await job.wait()
            if result.status.notices:
                async with aclosing(job.events()) as events:
                    async for event in events:
                        if isinstance(event, Notice):
                            self.notices.add(event.message)
            with suppress(FarhandError):
                await job.remove()
        self.worker = result.status.worker or self.worker
        if self._space and result.status.started_at:
            await self._look_for_a_move(self._space)
        return result

    async def close(self) -> None:
        """Its own workspace keeps its files, since they may be somebody's work."""
        if self._has_own_shell:
            await self.fleet.shell(self._own_name).close()
        if self._space and self.workspace == self._own_name and not self._has_detached:
            await self._space.stop()

    async def _prepare(self, client: AsyncClient, *, sync: bool = True) -> AsyncWorkspace:
        """Every time, or a workspace that was removed would come back without its sandbox."""
        assert self.workspace
        async with self._preparing:
            if self._recipe is None:
                recipe = self._only("queue", "on", *_SANDBOX)
                if "secrets" in recipe and await self._status():
                    del recipe["secrets"]  # Each command gets them instead.
                self._recipe = recipe
            options = self._recipe | (self._only(*_SYNC) if sync else {})
            self._space = await client.workspace(self.workspace, **options)
            for built in (self._options, self._recipe):
                # The files beside a Dockerfile may change from now on, and the workspace stays.
                if built.pop("dockerfile", None):
                    built |= {"sandbox": True}
                    built.pop("build_network", None)
            return self._space

    async def _look_for_a_move(self, space: AsyncWorkspace) -> None:
        """A command without a slot is not told of a restore, but a file call is."""
        with suppress(FarhandError):
            status = await space.status()
            if (seen := (status.worker, status.path)) != self._last_seen:
                self._last_seen = seen
                await space.list()

    async def _status(self) -> WorkspaceStatus | None:
        with suppress(InvalidInput):  # There is no such workspace.
            return await self.fleet._workspace(self.workspace).status() if self.workspace else None
        return None

    async def _candidates(self) -> list[WorkerStatus]:
        """The workers that would take the server's jobs now."""
        options = self._options
        demand = Demand(options.get("queue", "default"), options.get("on", {}), {}, ())
        return [
            each
            for each in await self.fleet.workers()
            if each.state in ("idle", "busy")
            and could_take(demand, each)
            and set(options.get("secrets", ())) <= set(each.secrets)
        ]

    async def _route(self) -> dict[str, Any]:
        """The options that keep a job to the server's worker, for as long as that takes jobs."""
        options = self._only("queue", "on", "secrets")
        free = {each.name: each.slots - each.running for each in await self._candidates()}
        if not free:
            return options  # The job waits, and its summary says for what.
        if self.worker not in free:
            earlier, self.worker = self.worker, max(free, key=free.__getitem__)
            if earlier:
                self.notices.add(
                    f"worker {earlier} takes no more jobs, so commands now run on {self.worker}, "
                    "which may not have the same files"
                )
        return options | {"on": {**options.get("on", {}), "worker": self.worker}}

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self._options[name] for name in names if name in self._options}
