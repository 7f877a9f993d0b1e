"""Says what git stores for the files that a filter changes, such as Git LFS or git-crypt."""

from collections.abc import Set

from farhand_protocol.changes.git import Git
from farhand_protocol.model.syncing import Repository


def read_filtered(
    git: Git, repository: Repository, offered: Set[bytes]
) -> tuple[dict[bytes, str], dict[bytes, bytes]]:
    """The fields `stored` and `smudged` of `Commits`."""
    if not (repository.head and (names := offered & set(repository.filtered))):
        return {}, {}
    stored = {name: blob for name, blob in git.files_of(repository.head).items() if name in names}
    options = ("--porcelain", "-z", "--untracked-files=no", "--no-renames", "--ignore-submodules")
    edited = {each[3:] for each in git.records("status", *options)}.union(repository.unwatched)
    smudged = {}
    for name in edited & stored.keys():
        done = git.run("cat-file", "--filters", b"--path=" + name, stored[name])
        if done.returncode:  # Git LFS may have no copy of it.
            del stored[name]
        else:
            smudged[name] = done.stdout
    return stored, smudged
