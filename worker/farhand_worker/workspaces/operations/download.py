"""Sends a file's mode, or None for a folder, then its pieces, and then the files that it lacks."""

from farhand_protocol.archive.copying import mode_to_send, read_pieces
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.paths import enter, resolve_given


def run(home: Home, channel: Channel, path: str) -> None:
    enter(home)
    channel.send(mode_to_send(real := resolve_given(home, path)))
    missed: list[str] = []
    for piece in read_pieces(real, missed, str(home.root)):
        channel.send(piece)
    channel.send(None)
    channel.send(missed)
