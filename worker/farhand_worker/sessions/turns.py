"""Starts the kind of turn that a session takes."""

from farhand_protocol.model.entries import Outcome
from farhand_protocol.model.spec import Spec
from farhand_worker.job import outcomes
from farhand_worker.job.attempt import Attempt
from farhand_worker.sessions.agent_turn import AgentTurn
from farhand_worker.sessions.dialects.shell import Shell
from farhand_worker.sessions.session import HostedSession
from farhand_worker.sessions.shell_turn import ShellTurn, find_earlier_processes
from farhand_worker.sessions.turn import Turn
from farhand_worker.streams.masking import Masker


async def take_turn(session: HostedSession, attempt: Attempt, spec: Spec) -> Outcome:
    assert spec.turn is not None
    await session.settled.wait()
    earlier = await find_earlier_processes(session) if spec.turn.shell else frozenset()
    is_first, session.has_had_turn = not session.has_had_turn, True
    if attempt.stop_reason:
        return attempt.stop_reason
    if secrets := session.attempt.secrets:
        attempt.output.masker = Masker(secrets.values())
    if not session.has_started:
        return session.ended.result()  # It says why the command could not be run.
    if session.scratch and session.process.is_listening and not session.scratch.restore():
        session.kill("something removed its folder")
        await session.ended
        return outcomes.SESSION_GONE
    # The first turn goes ahead in any case, to report how a process died at its start.
    if not is_first and not session.process.is_listening:
        await session.ended
        return outcomes.SESSION_GONE
    if spec.turn.shell != isinstance(session.dialect, Shell):
        return outcomes.bad_spec("its session has changed between a shell and an agent")
    if spec.turn.shell:
        turn: Turn = ShellTurn(session, attempt, spec, earlier)
    else:
        turn = AgentTurn(session, attempt, spec)
    if not (access := session.attempt.sandbox):
        return await turn.run()
    sandbox, seat = access.sandbox, attempt.claim.seat
    if is_first and sandbox.began_empty and seat and seat.had_context:
        attempt.warn("its sandbox starts empty: this worker has none of its earlier files")
    with sandbox.telling(attempt.warn):
        outcome = await turn.run()
        await sandbox.watch.look()  # So that this turn is the one that is told.
    return outcome
