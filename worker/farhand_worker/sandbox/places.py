"""Where things are inside a sandbox."""

import os
from pathlib import Path

FOLDER, HOME = "/workspace", "/home/sandbox"
HOST_NAME = "sandbox"
# These lie in /dev, where they hide nothing of an image and leave no trace in it.
FROM_WORKER = "/dev/.farhand"  # What the worker gives jobs to read.
SHARED = "/dev/.farhand-tmp"  # What the worker can read. Without an image it is also /tmp.
DRIVER = "/dev/.farhand-driver"  # The GPU driver's `lib` and `bin`, in an image.

# In a sandbox for tools. Each workspace's folder is here under its id, and any other folder
# that the tool needs is in the second under a name of its own.
WORKSPACES, SHOWN = Path("/workspaces"), Path("/shown")
IMAGE, WRITTEN = "/image", "/written"  # The workspace's image, and what it has written over that.

FOLDER_VARIABLE = "FARHAND_FOLDER"


def jobs_folder() -> str:
    """For one of the worker's helpers in a sandbox: where jobs see their folder."""
    return os.environ.get(FOLDER_VARIABLE, FOLDER)
