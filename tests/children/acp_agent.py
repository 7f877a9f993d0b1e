import asyncio
import os
import uuid
from functools import partial
from pathlib import Path

import acp
from acp import schema

WAY_BACK = os.environ.get("WAY_BACK", "load")  # To a conversation: load, resume or none.


def say_as_it_stands(path):
    """The file's lines, which the library would refuse to send. They are said once."""
    lines = path.read_bytes()
    path.unlink()
    os.set_blocking(1, True)
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(lines + b"\n")


class Agent:
    def on_connect(self, conn):
        self.client, self.cancelled = conn, asyncio.Event()

    async def initialize(self, protocol_version, **others):
        if Path("hang").exists():
            Path("hang").unlink()
            await asyncio.sleep(300)
        abilities = schema.AgentCapabilities(load_session=WAY_BACK == "load")
        if WAY_BACK == "resume":
            resume = schema.SessionResumeCapabilities()
            abilities.session_capabilities = schema.SessionCapabilities(resume=resume)
        logins = [schema.AuthMethodAgent(id=each, name=each) for each in ("key-1", "key-2")]
        logins = logins if Path("locked").exists() else []
        return acp.InitializeResponse(
            protocol_version=protocol_version, agent_capabilities=abilities, auth_methods=logins
        )

    async def authenticate(self, method_id, **others):
        if method_id != "key-2":
            raise acp.RequestError.auth_required()
        Path("locked").unlink(missing_ok=True)

    async def new_session(self, cwd, **others):
        if Path("locked").exists():
            raise acp.RequestError.auth_required()
        if Path("created").exists():
            say_as_it_stands(Path("created"))
            await asyncio.sleep(300)
        Path(cwd, f"{(session_id := uuid.uuid4())}.transcript").touch()
        return acp.NewSessionResponse(session_id=str(session_id))

    async def resume_session(self, cwd, session_id, **others):
        assert WAY_BACK == "resume"
        Path(f"{session_id}.transcript").stat()
        return schema.ResumeSessionResponse()

    async def load_session(self, cwd, session_id, **others):
        assert WAY_BACK == "load"
        if Path("hiccup").exists():
            Path("hiccup").unlink()
            raise acp.RequestError(-32603, "API overloaded")
        replay = self.say(session_id, "replayed " + Path(f"{session_id}.transcript").read_text())
        if Path("late").exists():
            asyncio.get_running_loop().call_later(0.02, asyncio.ensure_future, replay)
        else:
            await replay
        return acp.LoadSessionResponse()

    async def prompt(self, session_id, prompt, **others):
        text, transcript = prompt[0].text, Path(f"{session_id}.transcript")
        transcript.write_text(f"{transcript.read_text()} {text}")
        if text == "odd":
            say_as_it_stands(Path("odd"))
        if text == "login":
            raise acp.RequestError.auth_required()
        if text == "edit":
            return await self.edit(session_id)
        if text == "waste":
            cost = schema.Cost(amount=2, currency="USD")
            await self.update(session_id, schema.UsageUpdate(used=1, size=2, cost=cost))
            raise acp.RequestError(-32603, "API overloaded")
        if text.startswith("stop "):
            await self.say(session_id, "half")
            return acp.PromptResponse(stop_reason=text.split()[1])
        if text == "yen":
            cost = schema.Cost(amount=150, currency="JPY")
            await self.update(session_id, schema.UsageUpdate(used=1, size=2, cost=cost))
        if text.startswith("spend"):
            cost = schema.Cost(amount=3, currency=text[6:] or "USD")
            await self.update(session_id, schema.UsageUpdate(used=1, size=2, cost=cost))
            await self.cancelled.wait()
            return acp.PromptResponse(stop_reason="cancelled")
        if text == "pair":
            for name in "aab":
                await self.say(session_id, name, message_id=name)
        elif text.startswith("tool"):
            kinds = text.split()[1:] or ("allow_always", "allow_once", "reject_once")
            options = [schema.PermissionOption(option_id=k, name=k, kind=k) for k in kinds]
            call = schema.ToolCallUpdate(tool_call_id="1", title="Edit", raw_input={"path": "a"})
            answer = await self.client.request_permission(
                session_id=session_id, tool_call=call, options=options
            )
            await self.say(session_id, getattr(answer.outcome, "option_id", "cancelled"))
        else:
            await self.say(session_id, "so far:")
            await self.say(session_id, transcript.read_text())
        if text == "hang":
            await self.cancelled.wait()
            await self.say(session_id, "late")
        return acp.PromptResponse(stop_reason="cancelled" if text == "hang" else "end_turn")

    async def cancel(self, session_id, **others):
        self.cancelled.set()

    async def edit(self, session_id):
        """Each message says only what is new, as the protocol allows."""
        await self.say(session_id, "before")
        progress = partial(schema.ToolCallProgress, tool_call_id="c")
        await self.update(session_id, schema.ToolCallStart(tool_call_id="c", title="Edit a"))
        await self.update(session_id, progress(raw_input={"path": "a"}))
        kinds = ("allow_once", "reject_once")
        answer = await self.client.request_permission(
            session_id=session_id,
            tool_call=schema.ToolCallUpdate(tool_call_id="c"),
            options=[schema.PermissionOption(option_id=k, name=k, kind=k) for k in kinds],
        )
        Path("outcome").write_text(answer.outcome.outcome)
        if answer.outcome.outcome == "cancelled":
            return acp.PromptResponse(stop_reason="cancelled")
        status = "completed" if answer.outcome.option_id == "allow_once" else "failed"
        content = [schema.ContentToolCallContent(content=schema.TextContentBlock(text="edited"))]
        await self.update(session_id, progress(status=status, content=content))
        await self.say(session_id, "after")
        return acp.PromptResponse(stop_reason="end_turn")

    async def say(self, session_id, text, **fields):
        content = schema.TextContentBlock(type="text", text=text)
        await self.update(session_id, schema.AgentMessageChunk(content=content, **fields))

    async def update(self, session_id, update):
        await self.client.session_update(session_id=session_id, update=update)


asyncio.run(acp.run_agent(Agent(), use_unstable_protocol=True))
