"""Prints a session's turns, one after the other."""

from collections.abc import Iterable
from contextlib import suppress

from farhand import Client, Event, Finished, Gap, JobNotFound, Prompt, Started, TurnError
from farhand.cli.render.conversation import Conversation, show_cost
from farhand.cli.render.exit_status import OWN_FAILURE
from farhand.cli.render.screen import STDOUT


def print_log(fleet: Client, events: Iterable[tuple[str, Event]]) -> int:
    """Return the exit status, which tells whether any text is missing."""
    conversation, has_gap = Conversation(STDOUT), False
    for job_id, event in events:
        has_gap |= isinstance(event, Gap)
        with suppress(JobNotFound):  # It has just been removed.
            match event:
                case Started(attempt=1):
                    when = f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}"
                    conversation.line(f"--- turn {job_id}, {when}, on {event.worker}", whole=True)
                    if (command := fleet.job(job_id).status().command)[0] != "ask":
                        conversation.line(f"$ {command[-1]}", whole=True)
                case Prompt():
                    conversation.prompt(event)
                case Finished(final=True):
                    conversation.line(_conclude(fleet, job_id, event, conversation), whole=True)
                case _:
                    conversation.show(event)
    conversation.end_line()
    return OWN_FAILURE if has_gap else 0


def _conclude(fleet: Client, job_id: str, end: Finished, conversation: Conversation) -> str:
    job, cost = fleet.job(job_id), None
    if job.status().command[0] == "ask":
        try:
            turn = job.turn()
        except TurnError as error:
            turn = error.turn
        conversation.finish(turn.text)
        cost = show_cost(turn.cost)
    code = f"exit code {end.exit_code}" if end.exit_code and not end.message else None
    return "--- " + ", ".join(filter(None, (end.state, cost, code, end.message)))
