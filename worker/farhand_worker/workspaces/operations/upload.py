"""Takes a copy of a file. Without a mode it takes a folder, and sends what it could not write."""

import tempfile

from farhand_protocol.archive.copying import choose_target, write_folder
from farhand_protocol.model.spec import to_local
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.drafts import replacing_unseen
from farhand_worker.workspaces.home import Home
from farhand_worker.workspaces.paths import enter, resolve


def run(home: Home, channel: Channel, path: str, source_name: str, mode: int | None) -> None:
    enter(home)
    chosen = choose_target(to_local(path), to_local(source_name), is_folder=mode is None)
    target = resolve(home, chosen)
    if mode is not None:
        with replacing_unseen(home, target, mode) as file:
            channel.receive_file(file)
        return
    with tempfile.TemporaryFile(dir=home.root) as archive:
        channel.receive_file(archive)
        channel.send(write_folder(archive, target))
