"""What a worker needs to run one command.

Arguments, variables and paths are bytes to the kernel. Here they are text in which a byte that
is not UTF-8 stands as a lone surrogate, whatever the locale of either machine.
"""

import os
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from farhand_protocol.model.checkpoints import Source
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.option import Option, parse_switch
from farhand_protocol.model.sandbox import (
    Digest,
    Network,
    SandboxSpec,
    parse_dockerfile,
    parse_hosts,
    parse_image,
    parse_mounts,
    parse_network,
    parse_secrets,
    parse_user,
)
from farhand_protocol.model.units import (
    KIB,
    LARGEST,
    LONGEST,
    MIB,
    format_size,
    parse_duration,
    parse_memory,
    parse_size,
)

Word = str | bytes | os.PathLike[str]

Dialect = Literal["claude", "acp", "shell"]
Permissions = Literal["ask", "allow", "deny", "wait"]

DEFAULT_MAX_LINE, DEFAULT_MAX_TURN = 64 * MIB, 256 * MIB
DEFAULT_MAX_FILES = 256 * MIB
# Linux's MAX_ARG_STRLEN, which counts the closing NUL.
WORD_LIMIT = 128 * KIB

# What Linux keeps of a line that is typed at a terminal in canonical mode.
LONGEST_LINE = 4095
# Of a stdin that a job inherits, so much is taken only as the job reads it. It fills a pipe.
OFFERED_INPUT = 64 * KIB

_SHOWN = 1000

TerminalLength = Annotated[int, Meta(ge=1, le=65535)]
_Seconds = Annotated[float, Meta(ge=0, le=LONGEST)]
_Size = Annotated[int, Meta(ge=1, le=LARGEST)]
_parse_grace = partial(parse_duration, zero=True)


class Inherited(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The caller's surroundings, which replace the worker's on the local cluster."""

    env: dict[str, str]
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None

    def __post_init__(self) -> None:
        _check_variables(self.env)


class Tty(Struct, frozen=True, forbid_unknown_fields=True):
    rows: TerminalLength = 24
    columns: TerminalLength = 80
    term: str = "xterm"

    def __post_init__(self) -> None:
        _check_word(self.term, "TERM")


class Hosting(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Makes a command the process of a session."""

    dialect: Dialect
    system_prompt: str | None = None

    def __post_init__(self) -> None:
        _check_word(self.system_prompt or "", "the system prompt")


class TurnSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """In place of a command: text for the process of a session."""

    text: str
    shell: bool = False
    max_line: Annotated[int, Meta(ge=1)] = DEFAULT_MAX_LINE
    max_bytes: Annotated[int, Meta(ge=1)] = DEFAULT_MAX_TURN
    permissions: Permissions = "ask"  # What happens when nobody listens to its questions.
    require_context: bool = False

    def __post_init__(self) -> None:
        if self.shell:
            _check_word(self.text, "the shell text", limit=LARGEST)
        elif not self.text.strip():
            raise InvalidInput("the turn's text is empty")


# Unknown fields are refused: a worker must not ignore a limit whose name was mistyped.
class Spec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    argv: list[str] | None = None
    shell: str | None = None
    env: Annotated[
        dict[str, str],
        Option(
            "-e --env K=V",
            "Set a variable. A bare K forwards the caller's value.",
            form="variables",
        ),
    ] = {}
    cwd: Annotated[str | None, Option("--cwd DIR", "The directory to run in, on the worker.")] = (
        None
    )
    expand_env: Annotated[
        bool,
        Option("--expand-env", "Expand $NAME in -e and ~ in --cwd there.", parse_switch, "switch"),
    ] = False
    inherited: Inherited | None = None
    timeout: Annotated[
        _Seconds | None,
        Option("--timeout D", "End the job after this long: 90, 1.5s, 1h30m.", parse_duration),
    ] = None
    idle_timeout: Annotated[
        _Seconds | None,
        Option("--idle-timeout D", "End the job after this long without output.", parse_duration),
    ] = None
    grace: Annotated[
        _Seconds, Option("--grace D", "The time from TERM to KILL. Default: 5s.", _parse_grace)
    ] = 5.0
    max_output: Annotated[
        int,
        Meta(ge=0, le=LARGEST),
        Option("--max-output SIZE", "How much output is kept. Default: 16M.", parse_size),
    ] = 16 * MIB
    max_memory: Annotated[
        _Size | None,
        Option("--max-memory SIZE", "Kill the job if its processes use more.", parse_memory),
    ] = None
    askpass: Annotated[
        bool,
        Option("--askpass", "Bring prompts of sudo -A, ssh and git here.", parse_switch, "switch"),
    ] = False
    merge_stderr: Annotated[bool, Option("", "", lambda value, _: bool(value))] = False
    stdin: Annotated[
        bool, Option("-i --interactive", "Send all of stdin, or keys.", parse_switch, "switch")
    ] = False
    inherits_stdin: bool = False  # With `stdin`: its worker reports how much of that it reads.
    tty: Annotated[Tty | None, Option("-t --tty", "Give the job a terminal.", form="switch")] = None
    hosting: Hosting | None = None
    turn: TurnSpec | None = None
    tree: Annotated[
        Digest | None,
        Option(
            "--sync DIR", "Run in a copy of this tree's unignored files.", None, "single", "sync"
        ),
    ] = None
    source: Annotated[
        Source | None,
        Option("--from SOURCE", "Run in a copy of this snapshot or workspace.", None, "single"),
    ] = None
    files_of: Annotated[
        list[str],
        Option("--needs JOB", "As --after, and get its collected files.", None, "list", "needs"),
    ] = []
    collect: Annotated[
        list[str], Option("--collect GLOB", "Bring these files back.", form="list")
    ] = []
    max_collect: _Size = DEFAULT_MAX_FILES
    sandbox: Annotated[
        bool,
        Option("--sandbox", "Keep it from the rest of the worker.", parse_switch, "switch"),
    ] = False
    image: Annotated[
        str | None,
        Option("--image REF", "A sandbox with this OCI image as its root.", parse_image, "single"),
    ] = None
    dockerfile: Annotated[
        Digest | None,
        Option("--dockerfile PATH", "A sandbox built from this file.", parse_dockerfile, "single"),
    ] = None
    build_network: Annotated[
        Network | None,
        Option("--build-network NETWORK", "The build's, if it is not the job's.", parse_network),
    ] = None
    run_as: Annotated[
        str | None,
        Option("--run-as USER", "Run as this user of the image.", parse_user, "single"),
    ] = None
    real_root: Annotated[
        bool,
        Option("--real-root", "Never use an image with only one user.", parse_switch, "switch"),
    ] = False
    allow_hosts: Annotated[
        list[str],
        Option("--allow-host HOST[:PORT]", "A sandbox that reaches this.", parse_hosts, "list"),
    ] = []
    network: Annotated[
        Network | None,
        Option("--network public|host", "The internet, or the worker's network.", parse_network),
    ] = None
    mounts: Annotated[
        list[str],
        Option("--mount PATH[:rw]", "A sandbox that also sees this.", parse_mounts, "list"),
    ] = []
    disk: Annotated[
        _Size | None,
        Option("--disk SIZE", "A sandbox that may fill this much disk.", parse_memory),
    ] = None
    secrets: Annotated[
        list[str],
        Option("--secret NAME", "Set a variable from the worker's file.", parse_secrets, "list"),
    ] = []
    verbatim: bool = False  # It reads a file for its client, so it gets no secret to mask.
    operation: bool = False  # `argv` names one of the worker's operations on a workspace.
    beside: str | None = None  # It runs in this job's folder, with its variables.

    def __post_init__(self) -> None:
        if not self.turn:
            if self.argv is not None and self.shell is not None:
                raise InvalidInput("give either arguments or shell text, not both")
            if not (self.argv[0] if self.argv else (self.shell or "").strip()):
                raise InvalidInput("the command is empty")
        _check_word(self.shell or "", "the shell text")
        _check_word(self.cwd or "", "the directory")
        for position, argument in enumerate(self.argv or ()):
            _check_word(argument, f"argument {position}")
        _check_variables(self.env)
        if self.tree and self.cwd and _leads_out(self.cwd):
            raise InvalidInput("with --sync, the directory must be a relative one inside the tree")
        if self.source and (self.tree or self.asked_sandbox):
            raise InvalidInput(
                "with --from, a job has its source's files and sandbox, and no other"
            )
        if self.files_of and self.cwd and _leads_out(self.cwd):
            raise InvalidInput("with --needs, the directory must be a relative one in its folder")
        if self.collect:
            check_patterns(self.collect, depth_of(self.cwd or "") if self.tree else 0)
        self.asked_sandbox  # noqa: B018  # Making it checks it.

    @property
    def asked_sandbox(self) -> SandboxSpec | None:
        """Each of a sandbox's options implies `sandbox`."""
        has_image = self.image is not None or self.dockerfile is not None
        has_network = self.allow_hosts or self.network or self.build_network
        if not (
            self.sandbox or has_image or has_network or self.mounts or self.disk or self.real_root
        ):
            return None
        return SandboxSpec(
            *(self.image, self.allow_hosts, self.network, self.mounts),
            dockerfile=self.dockerfile,
            build_network=self.build_network,
            real_root=self.real_root or bool(self.dockerfile or (has_image and self.run_as)),
            disk=self.disk,
            in_workdir=has_image and not self.tree,
        )

    @property
    def command(self) -> list[str]:
        """The command as it is shown."""
        if turn := self.turn:
            return ["sh", "-c", turn.text[:_SHOWN]] if turn.shell else ["ask", turn.text[:_SHOWN]]
        return self.argv or ["sh", "-c", self.shell or ""]

    def __repr__(self) -> str:
        return f"Spec({self.command!r})"  # Variables may be secret.


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_bytes(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def to_local(text: str) -> str:
    """The same bytes as this machine's locale spells them: the reverse of `from_word`."""
    return os.fsdecode(to_bytes(text))


def from_word(word: Word, what: str) -> str:
    """Take what `subprocess` would take."""
    try:
        return from_bytes(os.fsencode(word))
    except TypeError:
        raise InvalidInput(
            f"{what} must be a string, bytes or a path, not {type(word).__name__}"
        ) from None
    except UnicodeError:
        raise InvalidInput(f"{what} holds a character that has no bytes") from None


def check_patterns(patterns: list[str], depth: int) -> None:
    """`depth` is how far the job's directory lies below the top of its tree."""
    for pattern in patterns:
        _check_word(pattern, "a pattern to collect", limit=4 * KIB)
        if pattern[:1] in ("", "/") or os.path.normpath(pattern).split("/").count("..") > depth:
            raise InvalidInput(
                f"cannot collect {pattern!r:.80}: a pattern is relative to the job's "
                "directory, and stays inside it, or inside the tree of --sync"
            )


def depth_of(folder: str) -> int:
    return sum(part not in ("", ".") for part in folder.split("/"))


def _leads_out(path: str) -> bool:
    return path.startswith("/") or ".." in path.split("/")


def _check_variables(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        if not name or "=" in name:
            raise InvalidInput("a variable's name is empty or holds '='")
        _check_word(f"{name}={value}", f"variable {name!r:.60}")


def _check_word(text: str, what: str, limit: int = WORD_LIMIT) -> None:
    if "\0" in text:
        raise InvalidInput(f"{what} holds a NUL byte, which no process can be given")
    try:
        size = len(to_bytes(text))
    except UnicodeError:
        raise InvalidInput(f"{what} holds a character that has no bytes") from None
    if size >= limit:
        raise InvalidInput(
            f"{what} is too long: {size} bytes, and the limit is under {format_size(limit)}"
        )
