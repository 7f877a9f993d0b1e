"""Gives a checkout the caller's settings, ignore rules and attributes. Those of its jobs stay."""

import os
import shutil
from contextlib import suppress

from farhand_protocol.changes.git import Git
from farhand_protocol.changes.transaction import Transaction
from farhand_protocol.checkout import filters
from farhand_protocol.checkout.objects import in_dot_git
from farhand_protocol.model.syncing import Repository

_GLOBAL_ATTRIBUTES = "info/global-attributes"
# The account that runs the jobs has settings of its own, which must not decide for these files.
_DEFAULTS = {
    "core.autocrlf": b"false",
    "core.excludesfile": os.devnull.encode(),
    "core.attributesfile": f".git/{_GLOBAL_ATTRIBUTES}".encode(),
}
# Git tolerates absent objects only if a remote has promised them. Its errors show this name.
_PARTIAL = {"extensions.partialclone": b"content-that-was-not-synced"}
_BEGIN, _END = b"# Written by each Farhand sync:\n", b"# End of what a sync writes.\n"


def configure(
    git: Git, old: Repository | None, new: Repository, is_partial: bool, changes: Transaction
) -> None:
    before, after = _settings(old) if old else {}, _settings(new) | (_PARTIAL if is_partial else {})
    config = in_dot_git(git, "config")
    present = git.records("config", "--file", config, "-z", "--name-only", "--list")
    wanted = {
        name: value
        for name, value in after.items()
        if before.get(name) != value or os.fsencode(name) not in present
    }
    if not (wanted or before.keys() - after.keys()):
        return
    shutil.copyfile(config, draft := changes.draft())
    for name in before.keys() - after.keys():
        git("config", "--file", draft, "--unset-all", name, fine=(0, 5))
    for name, value in wanted.items():
        git("config", "--file", draft, "--replace-all", "--", name, value)
    changes.put(draft, config)


def write_rules(git: Git, new: Repository, for_filters: bytes, changes: Transaction) -> None:
    changes.make_folder(folder := in_dot_git(git, "info"))
    if os.path.islink(folder):
        raise NotADirectoryError(0, "it is a link", folder)
    _write_block(in_dot_git(git, "info/exclude"), new.ignored, changes)
    _write_block(in_dot_git(git, "info/attributes"), new.attributes + for_filters, changes)
    _write_block(in_dot_git(git, _GLOBAL_ATTRIBUTES), new.global_attributes, changes)


def _settings(repository: Repository) -> dict[str, bytes]:
    settings = _DEFAULTS | repository.settings | filters.settings(repository.filtered.values())
    if repository.branch and repository.upstream:
        # With `.` for its remote, the checkout needs none, and a job can add its own `origin`.
        section = "branch." + os.fsdecode(repository.branch.removeprefix(b"refs/heads/"))
        settings |= {f"{section}.remote": b".", f"{section}.merge": repository.upstream}
    return settings


def _write_block(path: bytes, rules: bytes, changes: Transaction) -> None:
    old = b""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        old = file.read()
    above, has_block, rest = old.partition(_BEGIN)
    block = _BEGIN + rules + _END if rules else b""
    if (new := above + block + rest.partition(_END)[2] if has_block else block + old) != old:
        changes.write(path, new)
