"""The Claude Agent SDK here, its CLI and all that its tools touch on a worker.

Usage: python main.py PROMPT

The worker needs `claude` on its PATH, or at $REMOTE_CLAUDE, and its own credentials.
"""

import asyncio
import sys
from pathlib import Path

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    PermissionResultAllow,
    PermissionResultDeny,
    ResultMessage,
)


async def decide(tool: str, arguments: dict, context: object) -> object:
    """Runs here, for a tool that would run there."""
    print(f"it wants {tool}: {arguments}")
    if arguments.get("command", "").startswith("touch "):
        return PermissionResultAllow()
    return PermissionResultDeny(message="This example allows nothing but touch.")


async def main(prompt: str) -> None:
    shim = Path(__file__).with_name("claude")
    options = ClaudeAgentOptions(cli_path=shim, can_use_tool=decide, permission_mode="default")
    async with ClaudeSDKClient(options) as claude:
        await claude.query(prompt)
        async for message in claude.receive_response():
            if isinstance(message, ResultMessage):
                print(message.result)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
