"""Notes what an apply has brought back, and sends the `Work` that remains."""

import msgspec

from farhand_protocol.changes.export import Delivery
from farhand_protocol.model.errors import FarhandError
from farhand_worker.workspaces.baseline import read_manifest
from farhand_worker.workspaces.changes.comparison import baseline_git, find_changes
from farhand_worker.workspaces.changes.receipts import read_applied, write_applied
from farhand_worker.workspaces.changes.work import find_work
from farhand_worker.workspaces.channel import Channel
from farhand_worker.workspaces.home import Home

ALONE = True


def run(home: Home, channel: Channel) -> None:
    delivery, manifest = msgspec.convert(channel.receive(), Delivery), read_manifest(home)
    if delivery.id != home.lasting_id:
        raise FarhandError("another workspace has taken its name")
    applied = read_applied(home, manifest)
    applied.tips = sorted({*applied.tips, *filter(None, [delivery.commit])})
    if delivery.changes is None:
        with baseline_git(home) as git:
            changes = find_changes(git, home, manifest)
    else:
        changes = {each.path: each for each in delivery.changes}
        applied.delivered = [c for c in delivery.changes if c.path not in delivery.left_out]
    write_applied(home, applied)
    channel.send(find_work(home, manifest, changes, applied))
