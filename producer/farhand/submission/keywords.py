"""The typed keywords of the client's methods, and the job options that they stand for."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import get_annotations
from typing import Any, Literal, Protocol, TypedDict

from msgspec import Struct

from farhand_protocol.model.option import Option
from farhand_protocol.model.resources import BUILT_IN
from farhand_protocol.model.sandbox import Network, SandboxSpec
from farhand_protocol.model.spec import Permissions, Spec, Word
from farhand_protocol.model.submission import Record, Submission
from farhand_protocol.model.units import Duration, Size

OnAskpass = Callable[[str], str | Awaitable[str | None] | None]


class Forwarded(str):
    """A variable's value that came from the caller's environment, and so has no placeholders."""


class HasId(Protocol):
    @property
    def id(self) -> str: ...


class SandboxOptions(TypedDict, total=False):
    """The keywords that jobs, sessions and workspaces have in common."""

    sandbox: bool
    image: str | None
    dockerfile: Word | tuple[Word, Word] | None  # Its path, or that and the folder to build from.
    build_network: Network | None
    real_root: bool
    allow_hosts: str | Sequence[str] | None
    network: Network | None
    mounts: Word | Sequence[Word] | None
    disk: Size | None
    secrets: str | Sequence[str] | None


class WorkspaceOptions(SandboxOptions, total=False):
    """The keywords of a workspace's sandbox."""

    cpus: float | None
    memory: Size | None


class JobOptions(SandboxOptions, total=False):
    """The keywords of `run`, `submit`, `stream`, `map` and `batch`. None means the default."""

    env: Mapping[str, Word] | None
    cwd: Word | None
    run_as: str | int | None
    expand_env: bool
    queue: str | None
    name: str | None
    tags: Mapping[str, str] | None
    idempotency_key: str | None
    timeout: Duration | None
    idle_timeout: Duration | None
    grace: Duration | None
    front: bool
    max_output: Size | None
    max_memory: Size | None
    askpass: bool
    on_askpass: OnAskpass | None
    merge_stderr: bool
    stdin: bool | Literal["inherit"]
    tty: bool
    tty_size: tuple[int, int] | None
    on: Mapping[str, str] | None
    retries: int | None
    delay: Duration | None
    queue_timeout: Duration | None
    env_file: Word | Sequence[Word] | None
    sync: Word | None
    include: Word | Sequence[Word] | None
    exclude: Word | Sequence[Word] | None
    git_depth: int | str | None
    source: str | None
    collect: Word | Sequence[Word] | None
    after: str | HasId | Sequence[str | HasId] | None
    after_any: str | HasId | Sequence[str | HasId] | None
    needs: str | HasId | Sequence[str | HasId] | None
    cpus: float | None
    memory: Size | None
    gpus: int | None
    resources: Mapping[str, int] | None
    priority: int | None
    limits: Mapping[str, int | None] | None
    workspace: str | None


class RunOptions(JobOptions, total=False):
    """The keywords of `run`, except `text`, which decides the type of its result."""

    input: bytes | str | None
    check: bool
    out: Word | None


class ShellOptions(SandboxOptions, total=False):
    """The keywords of `shell`. None means the default."""

    cwd: Word | None
    env: Mapping[str, Word] | None
    run_as: str | int | None
    expand_env: bool
    queue: str | None
    on: Mapping[str, str] | None
    idle_expiry: Duration | None
    workspace: str | None
    sync: Word | None
    include: Word | Sequence[Word] | None
    exclude: Word | Sequence[Word] | None
    git_depth: int | str | None
    fingerprint: str | None
    fresh: bool
    cpus: float | None
    memory: Size | None
    gpus: int | None
    resources: Mapping[str, int] | None
    priority: int | None
    limits: Mapping[str, int | None] | None


class AgentOptions(TypedDict, total=False):
    """The keywords of an agent's turn that `session` also takes, for all of its turns."""

    permissions: Permissions | None
    max_cost: float | None
    keep_context: bool
    require_context: bool


class SessionOptions(ShellOptions, AgentOptions, total=False):
    """The keywords of `session`."""

    dialect: Literal["claude", "acp"] | None
    system_prompt: str | None


class TurnOptions(TypedDict, total=False):
    """The keywords of a turn or a shell's command."""

    wait: bool
    fresh: bool
    stdin: Literal["inherit"] | None  # For a shell's `run` and `stream`.
    timeout: Duration | None
    idle_timeout: Duration | None
    queue_timeout: Duration | None
    grace: Duration | None
    max_output: Size | None
    max_memory: Size | None
    name: str | None
    tags: Mapping[str, str] | None
    idempotency_key: str | None
    priority: int | None
    limits: Mapping[str, int | None] | None


class AskOptions(TurnOptions, AgentOptions, total=False):
    """The keywords of an agent's turn."""

    steer: bool


def _declared_in(kind: type[Struct]) -> list[tuple[str, str, Option]]:
    """Each as its keyword, its field and its declaration."""
    return [
        (note.keyword or field, field, note)
        for field, hint in get_annotations(kind).items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Option)
    ]


_DECLARED: dict[type[Struct], list[tuple[str, str, Option]]] = {
    kind: _declared_in(kind) for kind in (Spec, Record, Submission)
}

# By keyword. The last ones have no field of their own.
OPTIONS = {keyword: option for each in _DECLARED.values() for keyword, _, option in each} | {
    "env_file": Option("--env-file FILE", "Set variables from a file.", form="list"),
    "include": Option("--include GLOB", "Sync these files even if ignored.", form="list"),
    "exclude": Option("--exclude GLOB", "Do not sync these files.", form="list"),
    "git_depth": Option("--git-depth N|all", "Commits to sync. Default: 50 with -w, else none."),
    "on_askpass": Option("", ""),
    "tty_size": Option("", ""),
}


def parse_needs(given: Mapping[str, object]) -> dict[str, float]:
    """The resources that these keywords ask for, with `cpus` in cores."""
    fields = parse_fields(Record, given)
    amounts = json.loads(fields.get("resources") or "{}") | {k: fields.get(k) for k in BUILT_IN}
    return {name: amount for name, amount in amounts.items() if amount}


def parse_sandbox(given: Mapping[str, object]) -> tuple[SandboxSpec | None, list[str]]:
    """The sandbox and the secrets that these keywords ask for."""
    own = {name: given.get(name) for name in (*SandboxOptions.__optional_keys__, "run_as")}
    spec = Spec(["true"], **parse_fields(Spec, own))
    return spec.asked_sandbox, spec.secrets


def parse_fields(kind: type[Struct], given: Mapping[str, object]) -> dict[str, Any]:
    """The fields of `kind` that follow from these keywords by their declarations alone."""
    return {
        field: option.parse(given[keyword], keyword.replace("_", " "))
        for keyword, field, option in _DECLARED[kind]
        if keyword in given and given[keyword] is not None and option.parse
    }


# The job options of `exec`. It takes none that has to do with waiting for a worker.
EXEC_KEYWORDS = frozenset(
    {
        *("workspace", "env", "cwd", "stdin", "tty", "tty_size", "merge_stderr", "name", "tags"),
        *("timeout", "idle_timeout", "grace", "max_output", "max_memory", "askpass", "on_askpass"),
        "run_as",
    }
)
