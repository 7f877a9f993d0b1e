"""Tells the caller's workspaces from other users'. It prevents accidents: nothing checks a name."""

from farhand.results.text import printable
from farhand.submission.options import current_user
from farhand_protocol.model.status import WorkspaceStatus


def other_owner(space: WorkspaceStatus) -> str | None:
    """Its owner, unless that is the caller. A workspace that has none is open to every user."""
    return None if space.user is None or space.user == current_user() else printable(space.user)
