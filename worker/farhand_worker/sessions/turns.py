"""Starts the kind of turn that a session takes."""

import os

from farhand_protocol.entries import Outcome
from farhand_protocol.spec import Spec
from farhand_worker import outcomes
from farhand_worker.attempt import Attempt
from farhand_worker.sessions.agent_turn import AgentTurn
from farhand_worker.sessions.dialects.shell import Shell
from farhand_worker.sessions.session import Session
from farhand_worker.sessions.shell_turn import ShellTurn


async def take_turn(session: Session, attempt: Attempt, spec: Spec) -> Outcome:
    assert spec.turn is not None
    await session.settled.wait()
    is_first, session.has_had_turn = not session.has_had_turn, True
    if attempt.stop_reason:
        return attempt.stop_reason
    if not session.has_started:
        return session.ended.result()  # It says why the command could not be run.
    if not is_first and session.scratch and not os.path.exists(f"{session.scratch}/state"):
        session.kill("something removed its folder")
        await session.ended
    # The first turn goes ahead in any case, to report how a process died at its start.
    if not is_first and not session.process.is_listening:
        await session.ended
        return outcomes.SESSION_GONE
    if spec.turn.shell != isinstance(session.dialect, Shell):
        return outcomes.bad_spec("its session has changed between a shell and an agent")
    return await (ShellTurn if spec.turn.shell else AgentTurn)(
        session, attempt, spec, spec.turn
    ).run()
