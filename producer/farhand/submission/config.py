"""Named fleets, from the user's file, and named sets of job options, from the project's."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from farhand.submission.keywords import OPTIONS, JobOptions, parse_fields
from farhand.submission.saved_files import decode
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.spec import Spec
from farhand_protocol.model.submission import Record
from farhand_protocol.model.units import MIB, format_size

_LARGEST = MIB
# A project's file may come from anyone, so it cannot reach what is the user's or the worker's.
_NOT_FOR_PROJECTS = {"url", "fleet", "secrets", "mounts", "env_file", "expand_env"}
# By keyword, and by long flag.
_KEYWORDS = {"url": "url", "fleet": "fleet"} | {
    name: keyword
    for keyword, option in OPTIONS.items()
    if option.usage
    for name in (keyword, *(w[2:].replace("-", "_") for w in option.usage.split() if w[:2] == "--"))
}
_MAPPINGS = "pairs", "counts", "variables"


def choose_url(url: str | None, fleet: str | None) -> str | None:
    """None for the local cluster."""
    if fleet is None:
        return url if url is not None else os.environ.get("FARHAND_URL") or None
    if url is not None:
        raise InvalidInput("give either a URL or a fleet's name, not both")
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    fleets = _table(_read(path := Path(folder, "farhand", "config.toml")), "fleets")
    if not isinstance(fleet, str) or fleet not in fleets:
        raise _unknown(f"{path} has no fleet {fleet!r:.60} under [fleets]", fleet, fleets)
    if not (isinstance(found := fleets[fleet], str) and found):
        raise InvalidInput(f'{path}: write a fleet as {fleet} = "redis://..."')
    return found


def profile(name: str) -> JobOptions:
    """The job options under `[tool.farhand.profiles.NAME]` in the nearest pyproject.toml."""
    path, profiles = _find_profiles()
    if not isinstance(name, str) or not isinstance(given := profiles.get(name), dict):
        raise _unknown(f"{path} has no [tool.farhand.profiles.{name!s:.60}]", name, profiles)
    options: dict[str, Any] = {}
    try:
        for key, value in given.items():
            if (keyword := _check(key, value)) in options:
                raise InvalidInput(f"{key} is given twice")
            options[keyword] = value
        if "sync" in options:
            options["sync"] = _inside_project(path.parent, options["sync"])
        parse_fields(Spec, options), parse_fields(Record, options)
    except InvalidInput as error:
        raise InvalidInput(f"{path}, profile {name}: {error}") from None
    return cast(JobOptions, options)


def _check(key: str, value: object) -> str:
    """Returns its keyword."""
    if (keyword := _KEYWORDS.get(key.lower().replace("-", "_"))) is None:
        raise _unknown(f"{key!r:.60} is no job option", key, _KEYWORDS, listing=False)
    if keyword in _NOT_FOR_PROJECTS:
        raise InvalidInput(f"a project's file cannot set {key}; give it on the command line")
    form = OPTIONS[keyword].form
    if isinstance(value, dict) != (form in _MAPPINGS):
        raise InvalidInput(f"{key} must {'' if form in _MAPPINGS else 'not '}be a table")
    if form == "switch" and not isinstance(value, bool):
        raise InvalidInput(f"{key} must be true or false")
    if form == "variables" and not all(isinstance(it, str) for it in cast(Any, value).values()):
        raise InvalidInput("each value of env must be text; a project's file forwards no variable")
    return keyword


def _inside_project(project: Path, folder: object) -> str:
    if not isinstance(folder, str) or "\0" in folder:
        raise InvalidInput("sync must be a folder's path")
    if not (path := (project / folder).resolve()).is_relative_to(project.resolve()):
        raise InvalidInput(f"sync {folder!r:.60} leads out of the project")
    return str(path)


def _find_profiles() -> tuple[Path, dict[str, Any]]:
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise InvalidInput("the current directory has been deleted") from None
    for path in (folder / "pyproject.toml" for folder in (here, *here.parents)):
        if path.is_file() and (found := _table(_read(path), "tool", "farhand", "profiles")):
            return path, found
    raise InvalidInput("no pyproject.toml here or above has [tool.farhand.profiles]")


def _read(path: Path) -> dict[str, Any]:
    import tomllib  # Slow to import.

    try:
        with path.open("rb") as file:
            if len(saved := file.read(_LARGEST + 1)) > _LARGEST:
                raise InvalidInput(f"{path} is over {format_size(_LARGEST)}")
        return tomllib.loads(io.StringIO("".join(decode([saved])), newline=None).read())
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not TOML: {error}") from None


def _table(document: dict[str, Any], *names: str) -> dict[str, Any]:
    for name in names:
        found = next((value for key, value in document.items() if key.lower() == name), None)
        document = found if isinstance(found, dict) else {}
    return document


def _unknown(
    problem: str, given: object, known: Iterable[str], *, listing: bool = True
) -> InvalidInput:
    from difflib import get_close_matches

    if near := get_close_matches(str(given)[:100].lower(), list(known), 1):
        return InvalidInput(f"{problem}; did you mean {near[0]}?")
    names = ", ".join(sorted(known)[:20]) if listing else ""
    return InvalidInput(f"{problem}; it has {names}" if names else problem)
