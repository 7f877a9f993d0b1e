"""What both sides of an apply read from a repository: the files of commits, and the filters."""

import os
from collections.abc import Iterable

from farhand_protocol.changes.export import Version
from farhand_protocol.changes.git import Git, as_lines, as_records
from farhand_protocol.model.sequences import pairs


def parse_changes(fields: list[bytes]) -> list[tuple[bytes, Version | None]]:
    """Each path and its new version, from the records of `git diff-tree -z` or `diff-index -z`."""
    changes = []
    for details, path in pairs(fields):
        _, mode, _, blob, status = details.decode().split()
        changes.append((path, None if status == "D" else Version(int(mode, 8), blob)))
    return changes


def versions_in(git: Git, commits: Iterable[str]) -> set[tuple[bytes, str | None]]:
    """Each path that these commits change, with each blob that they give it."""
    options = "--stdin", "-r", "-m", "--root", "-z", "--no-commit-id"
    changes = parse_changes(git.records("diff-tree", *options, stdin=as_lines(commits)))
    return {(path, version.blob if version else None) for path, version in changes}


def filter_names(git: Git, paths: Iterable[bytes], *options: str) -> dict[bytes, str]:
    """For those paths that have a filter. `options` are for `git check-attr`."""
    if not (asked := as_records(b"./" + path for path in paths)):
        return {}
    fields = git.records("check-attr", *options, "-z", "--stdin", "filter", stdin=asked)
    return {
        path.removeprefix(b"./"): os.fsdecode(name)
        for path, name in zip(fields[::3], fields[2::3], strict=True)
        if name not in (b"unspecified", b"unset", b"set")
    }


def clean_commands(git: Git) -> dict[str, bytes]:
    """By the name of the filter. Git prefers a filter's `process` to its `clean`."""
    commands = {}
    for kind in ("clean", "process"):
        for setting in git.records(
            "config", "-z", "--get-regexp", rf"^filter\..+\.{kind}$", fine=(0, 1)
        ):
            name, _, command = setting.partition(b"\n")
            if command:
                commands[os.fsdecode(name).removeprefix("filter.").removesuffix(f".{kind}")] = (
                    command
                )
    return commands
