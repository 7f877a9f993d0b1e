"""One workspace's folder. All of it belongs to the jobs' user."""

import re
from pathlib import Path

from farhand_worker.sandbox.places import SHARED, jobs_folder


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.lasting_id = re.sub(r"\.[0-9]+$", "", root.name)  # Each move adds another number.
        self.files = root / "files"  # Where its jobs run.
        self.drafts: str | None = str(root)  # Where a file lies until it is whole.
        self.scripts = root / "scripts"  # Shell text that is too long for an argument.
        self.baseline = root / "baseline"  # What was last synced: see baseline.py.
        self.incoming = root / "incoming"  # The journal of a sync that has not ended.
        self.applied = root / "applied"  # What each `apply` produced: see changes/receipts.py.
        self.setup = root / "setup"  # Its shell text, for when it is built afresh.
        self.conversations = root / "conversations"  # Copies of its agents' transcripts.
        self.index = root / "index"  # What its checkpoint has: see checkpoints/index.py.
        self.aside = root / "aside"  # Its files, while it is built afresh.
        self.restored = root / "restored"  # Made once a restore is complete.
        self.reported = root / "reported"  # A job has told its user of the restore.

    def seen_in(self, view: list[tuple[str, str]] | None) -> str:
        """The path of `files` for a job without a sandbox."""
        return f"{view[0][1]}/{self.files.name}" if view else str(self.files)


class SandboxHome(Home):
    """What there is of it in the sandbox of its jobs."""

    def __init__(self) -> None:
        super().__init__(Path(SHARED))
        self.files = Path(jobs_folder())
        self.drafts = None  # No file can be renamed out of its root: see drafts.py.
        self.scripts = self.root  # Every user of an image may write there.
