"""Reads the repository that a synced folder is in. It writes nothing there."""

import hashlib
import os
import re
from collections.abc import Iterator, Set
from pathlib import Path

from farhand.submission.git_rules import read_attributes, read_ignored
from farhand.submission.synced import folder_id
from farhand_protocol.changes.git import Git, callers_git, is_repository
from farhand_protocol.changes.trees import filter_names
from farhand_protocol.model.syncing import Origin, Repository

# All that travels of the configuration: the identity, and what decides whether a file has changed.
_SETTINGS = r"^(user\.(name|email)|core\.(autocrlf|eol|filemode|symlinks))$"
_FILTERED = (".", ":(exclude,attr:!filter)", ":(exclude,attr:-filter)")
_HEADS, _REMOTES = b"refs/heads/", b"refs/remotes/"
_MOST_NAMED = 3
# A clone that is up to this many commits behind still has the ancestor that identifies an origin.
_FAR_BACK = 500


def read_repository(folder: str) -> Repository | None:
    root = Path(folder).resolve()
    if not any(map(is_repository, (root, *root.parents))):
        return None
    git = callers_git(root)
    place = git("rev-parse", "--show-object-format", "--show-prefix")
    object_format, _, prefix = place.removesuffix(b"\n").partition(b"\n")
    if prefix and callers_git(root.parent)("check-ignore", f"./{root.name}", fine=(0, 1)):
        return None
    head = git.line("rev-parse", "--quiet", "--verify", "HEAD", fine=(0, 1)) or None
    if prefix:
        return Repository(head, prefix=prefix, ignored=read_ignored(git, prefix))
    branch = git.current_branch()
    others, aliases, upstream = _other_branches(git, branch) if head else ({}, {}, None)
    attributes, global_attributes = read_attributes(git)
    return Repository(
        head,
        branch,
        object_format=object_format.decode(),
        tags=_tags(git),
        settings=_settings(git, _SETTINGS),
        others=others,
        aliases=aliases,
        upstream=upstream,
        ignored=read_ignored(git, prefix),
        attributes=attributes,
        global_attributes=global_attributes,
        filtered=filter_names(git, git.records("ls-files", "-z", "--", *_FILTERED)),
        unwatched=[name for name in git.overlooked() if _is_file(git, name)],
    )


def read_origin(folder: str, repository: Repository | None) -> Origin:
    if not (repository and repository.head):
        return Origin(folder_id(folder))
    git = callers_git(folder)
    oldest = git.rev_list("--first-parent", f"--max-count={_FAR_BACK}", of=[repository.head])[-1]
    # A URL can hold a password, which may also differ from one clone to the next.
    urls = _settings(git, r"^remote\..*\.url$").values()
    places = (re.sub(rb"^.*@|^\w+://|(\.git)?/?$", b"", url).replace(b":", b"/") for url in urls)
    remotes = sorted(hashlib.sha256(place).hexdigest()[:16] for place in places)
    return Origin(folder_id(folder), remotes, [repository.head, oldest.decode()])


def left_out(git: Git, offered: Set[bytes]) -> tuple[set[bytes], set[bytes]]:
    """The tracked files that are excluded, and those that are outside a sparse checkout."""
    absent = [each for each in git.records("ls-files", "-z", "-t") if each[2:] not in offered]
    excluded = {each[2:] for each in absent if _is_file(git, each[2:])}
    return excluded, {each[2:] for each in absent if each[:1] == b"S"} - excluded


def caveats(folder: str, repository: Repository, depth: int) -> Iterator[str]:
    """Where a new checkout differs from the caller's."""
    git = callers_git(folder)
    entries = git.records("ls-files", "-z", "--stage")
    if modules := [each.partition(b"\t")[2] for each in entries if each.startswith(b"160000")]:
        yield f"submodules arrive as plain files, without their history: {name_some(modules)}"
    if repository.head and repository.tags:
        tag, *numbers = git.line("describe", "--tags", "--long", fine=(0, 128)).rsplit("-", 2)
        if numbers and (distance := int(numbers[0])) >= depth:
            yield (
                f"the nearest tag, {tag!r}, is {distance} commits back, so `git describe` "
                f"may need --git-depth {distance + 1}"
            )


def name_some(names: list[bytes]) -> str:
    shown = ", ".join(repr(os.fsdecode(name)) for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _other_branches(
    git: Git, current: bytes | None
) -> tuple[dict[bytes, str], dict[bytes, bytes], bytes | None]:
    """A repository's `others`, `aliases` and `upstream`."""
    fields = "--format=%(refname) %(objectname) %(symref)"
    rows = [line.split(b" ") for line in git("for-each-ref", fields, _HEADS, _REMOTES).splitlines()]
    ids = {name: oid.decode() for name, oid, target in rows if not target}
    upstream = git("rev-parse", "--symbolic-full-name", "@{upstream}", fine=(0, 128)).strip()
    remotes = dict.fromkeys([_REMOTES + b"origin/", _REMOTES + b"upstream/"])
    if upstream.startswith(_REMOTES):
        remotes[b"/".join(upstream.split(b"/")[:3]) + b"/"] = None
    heads = {remote + b"HEAD" for remote in remotes}
    aliases = {name: target for name, _, target in rows if name in heads and target in ids}
    defaults = [target.split(b"/", 3)[-1] for target in aliases.values()]
    # Only a clone records its default branch.
    defaults = defaults or [*_settings(git, r"^init\.defaultbranch$").values(), b"main", b"master"]
    names = {upstream, *(place + name for place in (_HEADS, *remotes) for name in defaults)}
    others = {name: ids[name] for name in sorted(names & ids.keys()) if name != current}
    return others, aliases, upstream if upstream in others else None


def _tags(git: Git) -> dict[bytes, tuple[str, str]]:
    lines = git("show-ref", "--tags", "--dereference", fine=(0, 1)).splitlines()
    ids = {name: oid.decode() for oid, name in (line.split(b" ", 1) for line in lines)}
    names = (name for name in ids if not name.endswith(b"^{}"))
    return {name: (ids[name], ids.get(name + b"^{}", ids[name])) for name in names}


def _settings(git: Git, names: str) -> dict[str, bytes]:
    listing = git.records("config", "-z", "--get-regexp", names, fine=(0, 1))
    entries = (each.partition(b"\n") for each in listing)
    return {os.fsdecode(name): value if is_set else b"true" for name, is_set, value in entries}


def _is_file(git: Git, name: bytes) -> bool:
    path = os.path.join(bytes(git.folder), name)
    return os.path.islink(path) or os.path.isfile(path)
