"""Fifty agent sessions at once, two turns each, on however many workers there are.

Usage: python fan_out.py [AGENT [ARG]...]        The default is `claude`.
"""

import asyncio
import sys

from farhand import AsyncClient, AsyncSession, TurnError

WORTH_ANOTHER_TRY = {"rate_limit", "overloaded", "server_error"}


async def study(fleet: AsyncClient, command: list[str], number: int) -> str:
    agent = fleet.session(f"number-{number}", command)
    try:
        await ask(agent, f"Think of an interesting fact about the number {number}.")
        # It resumes the conversation if it had to give its place to another session meanwhile.
        return await ask(agent, "Now say it in ten words.")
    except TurnError as error:
        return f"no answer ({error.reason})"
    finally:
        await agent.close()


async def ask(agent: AsyncSession, text: str, tries: int = 4) -> str:
    try:
        return (await agent.ask(text, timeout="5m")).text
    except TurnError as error:
        if error.reason not in WORTH_ANOTHER_TRY or tries == 1:
            raise
    await asyncio.sleep(60 / tries)
    return await ask(agent, text, tries - 1)


async def main(command: list[str]) -> None:
    async with AsyncClient() as fleet:
        answers = await asyncio.gather(*(study(fleet, command, number) for number in range(50)))
    for number, answer in enumerate(answers):
        print(number, answer)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["claude"]))
