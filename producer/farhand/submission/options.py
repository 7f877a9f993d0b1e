"""A command and its options, checked and turned into a submission. No I/O with Redis."""

import getpass
import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from farhand.submission.keywords import HasId, JobOptions, SandboxOptions, parse_fields
from farhand.submission.limits import Limits
from farhand_protocol.environment import own_environment, own_umask
from farhand_protocol.model.checkpoints import Source
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import (
    check_reference,
    check_text,
    new_id,
    parse_route,
)
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.sandbox import (
    SandboxSpec,
    abilities_for,
    add_abilities,
    decode_sandbox,
    encode_sandbox,
)
from farhand_protocol.model.spec import (
    Inherited,
    Spec,
    Tty,
    TurnSpec,
    Word,
    from_word,
    to_local,
)
from farhand_protocol.model.submission import Record, Submission
from farhand_protocol.model.units import (
    parse_count,
    parse_milliseconds,
)
from farhand_protocol.scheduling.fit import HAS_DISK
from farhand_protocol.store.payload import encode_spec

T = TypeVar("T")
Command = str | Sequence[Word]

_IMPLY_SANDBOX = SandboxOptions.__optional_keys__ - {"secrets"}


class Inputs(NamedTuple):
    """The options that name files and jobs, once those have been read or looked up."""

    env: Mapping[str, str] = {}
    tree: str | None = None
    upload: str | None = None
    content: str | None = None  # The tree's id without its times.
    after: Sequence[str] = ()
    after_any: Sequence[str] = ()
    files_of: Sequence[str] = ()
    synced: str | None = None
    dockerfile: str | None = None  # Its archive.
    source: Source | None = None
    max_collect: int | None = None  # It depends on whether the fleet has a store.


NO_INPUTS = Inputs()


class Caller(NamedTuple):
    """What a job inherits on the local cluster."""

    cwd: str
    inherited: Inherited

    @classmethod
    def capture(cls, home: str) -> "Caller":
        # With FARHAND_HOME, a client inside the job finds this same cluster.
        env = own_environment() | {"FARHAND_HOME": from_word(home, "FARHAND_HOME")}
        return cls(from_word(_current_directory(), "the directory"), Inherited(env, own_umask()))


def _current_directory() -> str:
    """By the name that the shell gave it, which may pass through a link."""
    try:
        named = os.environ.get("PWD", "")
        current = os.getcwd()
    except FileNotFoundError:
        raise InvalidInput("the current directory has been deleted") from None
    return named if os.path.isabs(named) and os.path.realpath(named) == current else current


def anchor_dockerfile(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a handle that reads its Dockerfile again later."""
    if (given := options.get("dockerfile")) is None:
        return dict(options)
    paths = tuple(map(os.path.abspath, map(to_local, dockerfile_paths(given))))
    return {**options, "dockerfile": paths}


def dockerfile_paths(given: object) -> tuple[str, str]:
    """The file, and the folder that it is built from."""
    if isinstance(given, tuple) and len(given) == 2:
        file, folder = (from_word(each, "dockerfile") for each in given)
    else:
        file = from_word(given, "dockerfile")  # type: ignore[arg-type]
        folder = file if os.path.isdir(to_local(file)) else os.path.dirname(file) or "."
        file = os.path.join(file, "Dockerfile") if folder == file else file
    if not (file and folder) or "\0" in file + folder:
        raise InvalidInput(f"--dockerfile: {file!r:.60} is not a path")
    return file, folder


def anchor(folder: Word | None) -> Word | None:
    """A folder that is synced again later must stay the same one, whatever the directory then."""
    if folder is None or (path := from_word(folder, "sync"))[:1] in ("", "/") or "\0" in path:
        return folder  # What is no path is refused when it is synced.
    return os.path.realpath(os.path.join(_current_directory(), os.fsdecode(folder)))


def current_user() -> str:
    """Whose fair share a job counts toward."""
    if name := os.environ.get("FARHAND_USER"):
        return check_text(name, "FARHAND_USER")
    return _login_name(os.getuid())


@cache  # Without USER or LOGNAME, each look-up reads the password database.
def _login_name(uid: int) -> str:
    try:
        return check_text(getpass.getuser(), "the login name")
    except (KeyError, OSError, InvalidInput):  # A container's user may have no name.
        return str(uid)


def refuse_unknown(options: Mapping[str, object], known: Iterable[str], what: str) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"unknown {what} option {min(unknown)!r}")


def as_list(given: object) -> list[Any]:
    """For an option that takes one value or several."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return list(given)
    return [given]


def check_list(given: Iterable[T], taker: str, what: str) -> Iterator[T]:
    """A string would be taken for a list of its characters."""
    if isinstance(given, str | bytes):
        raise InvalidInput(f"{taker} takes a list of {what}, not one string")
    try:
        return iter(given)
    except TypeError:
        raise InvalidInput(f"{taker} takes a list of {what}, not {type(given).__name__}") from None


def ids_of(jobs: Iterable[HasId]) -> list[str]:
    ids = []
    for job in check_list(jobs, "as_completed", "jobs"):
        if not hasattr(job, "id"):
            raise InvalidInput(f"as_completed takes jobs or statuses, not {type(job).__name__}")
        ids.append(check_reference(job.id))
    return ids


def check_callback(callback: object, what: str) -> None:
    if callback is not None and not callable(callback):
        raise InvalidInput(f"{what} must be a function, not {type(callback).__name__}")


def build_submissions(
    commands: Iterable[Command | TurnSpec],
    options: JobOptions,
    caller: Caller | None,
    limits: Limits,
    inputs: Inputs = NO_INPUTS,
) -> list[Submission]:
    """The options are worked through once, however many commands share them."""
    refuse_unknown(options, JobOptions.__optional_keys__, "job")
    submissions: list[Submission] = []
    delay = parse_milliseconds(options.get("delay") or 0, "delay", zero=True)
    for command in commands:
        if not submissions or isinstance(command, TurnSpec):
            spec = build_spec(command, options, caller, inputs)
            if spec.collect:
                spec = replace(spec, max_collect=inputs.max_collect or limits.collect)
            record = _build_record(spec, options, inputs)
        else:
            fields = asdict(spec)
            fields["argv"], fields["shell"] = split_command(command)
            spec = Spec(**fields)
            record = replace(record, command=json.dumps(spec.command))
        description = (spec.shell or shlex.join(spec.command))[:200].encode(errors="replace")
        data = encode_spec(spec, limits.spec)
        submissions.append(Submission(new_id(), data, description.decode(), record, delay))
    return submissions


def _build_record(spec: Spec, options: JobOptions, inputs: Inputs) -> Record:
    if spec.stdin and options.get("retries") and not spec.inherits_stdin:
        raise InvalidInput("a job that reads input (-i) cannot have retries: input is read once")
    fields = parse_fields(Record, options)
    if abilities := abilities_for(sandbox := spec.asked_sandbox, spec.secrets):
        fields["route"] = add_abilities(fields.get("route"), abilities)
        if sandbox and "workspace" in fields:
            fields["sandbox"] = encode_sandbox(sandbox)
    if inputs.source:
        fields |= _of_source(inputs.source, fields)
    if inputs.files_of:
        fields["files_of"] = json.dumps(inputs.files_of)
    record = Record(
        queue=fields.pop("queue", "default"),
        **fields,
        command=json.dumps(spec.command),
        user=current_user(),
        cwd=json.dumps(spec.cwd) if spec.cwd else None,
        stdin=+spec.stdin,
        tty=+bool(spec.tty),
        collects=+bool(spec.collect),
        tree=inputs.tree,
        upload=inputs.upload,
        context=spec.dockerfile or (inputs.source and inputs.source.context) or None,
        synced=inputs.synced,
        after=json.dumps(inputs.after) if inputs.after else None,
        after_any=json.dumps(inputs.after_any) if inputs.after_any else None,
    )
    if (key := options.get("idempotency_key")) is None:
        return record
    key, fingerprint = check_text(key, "the idempotency key"), _fingerprint(spec, record, inputs)
    return replace(record, idempotency_key=key, fingerprint=fingerprint)


def _of_source(source: Source, own: Mapping[str, Any]) -> dict[str, Any]:
    """A job's copy needs the kind of worker that its source needs, and books the same limits."""
    asked, required = parse_route(own.get("route") or ""), parse_route(source.route)
    for key in (key for key in asked if required.get(key, asked[key]) != asked[key]):
        raise InvalidInput(
            f"--on {key}: {source.name} runs only on workers with {key}={required[key]}"
        )
    labels = dict.fromkeys([*(own.get("route") or "").split("+"), *source.route.split("+")])
    limits = decode_sandbox(source.sandbox) or SandboxSpec()
    fields = {"queue": source.queue, "cpus": limits.cpus, "memory": limits.memory, **own}
    route = "+".join(filter(None, [*labels, HAS_DISK]))
    return fields | {"route": route, "source": source.checkpoint}


def build_spec(
    command: Command | TurnSpec,
    options: JobOptions,
    caller: Caller | None,
    inputs: Inputs = NO_INPUTS,
) -> Spec:
    argv, shell = (None, None) if isinstance(command, TurnSpec) else split_command(command)
    cwd = None if (given := options.get("cwd")) is None else from_word(given, "the directory")
    if cwd == "":
        raise InvalidInput("the directory is empty")
    inherits_stdin = options.get("stdin") == "inherit"
    fields = parse_fields(Spec, {**options, "stdin": True} if inherits_stdin else options)
    if inputs.dockerfile:
        fields["dockerfile"] = inputs.dockerfile
    if any(map(fields.get, _IMPLY_SANDBOX)) or (inputs.source and inputs.source.sandbox):
        caller = None  # On the local cluster too, it gets neither the folder nor the variables.
    is_at_home = fields.get("expand_env") and (cwd or "").startswith("~")
    if is_at_home and inputs.tree:
        raise InvalidInput("with --sync, the directory must be a relative one inside the tree")
    if is_at_home and inputs.files_of:
        raise InvalidInput("with --needs, the directory must be a relative one in its folder")
    has_folder = inputs.tree or inputs.files_of or inputs.source
    if caller and not (has_folder or is_at_home) and options.get("workspace") is None:
        cwd = os.path.join(caller.cwd, cwd) if cwd else caller.cwd
    if (callback := options.get("on_askpass")) is not None:
        check_callback(callback, "on_askpass")
        fields["askpass"] = True
    if options.get("memory") is not None and "max_memory" not in fields:
        fields["max_memory"] = parse_fields(Record, {"memory": options["memory"]})["memory"]
    has_tty = options.get("tty") is not None and parse_switch(options["tty"], "tty")
    return Spec(
        **fields,
        argv=argv,
        shell=shell,
        turn=command if isinstance(command, TurnSpec) else None,
        env={**inputs.env, **check_variables(options.get("env") or {})},
        cwd=cwd,
        inherited=caller.inherited if caller else None,
        tty=_terminal(options.get("tty_size")) if has_tty else None,
        inherits_stdin=inherits_stdin,
        tree=inputs.tree,
        source=inputs.source,
        files_of=list(inputs.files_of),
        collect=[from_word(each, "a pattern") for each in as_list(options.get("collect"))],
    )


def _terminal(size: tuple[int, int] | None) -> Tty:
    term = from_word(os.environ.get("TERM") or "xterm", "TERM")
    match size:
        case None:
            return Tty(term=term)
        case (rows, columns):
            return Tty(*check_terminal_size(rows, columns), term)
    raise InvalidInput("tty_size must be (rows, columns)")


def check_terminal_size(rows: int, columns: int) -> tuple[int, int]:
    return parse_count(rows, "rows", 1, 65535), parse_count(columns, "columns", 1, 65535)


def split_command(command: Command) -> tuple[list[str] | None, str | None]:
    if isinstance(command, str):
        return None, from_word(command, "the shell text")
    if isinstance(command, bytes | Mapping | set) or not isinstance(command, Iterable):
        raise InvalidInput(
            f"a command is shell text or a list of arguments, not {type(command).__name__}"
        )
    return [from_word(word, f"argument {index}") for index, word in enumerate(command)], None


def check_variables(env: Mapping[str, Word]) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise InvalidInput(f"env must be a mapping, not {type(env).__name__}")
    return {
        from_word(name, "a variable's name"): from_word(value, f"variable {name!r:.60}")
        for name, value in env.items()
    }


def _fingerprint(spec: Spec, record: Record, inputs: Inputs) -> str:
    # Without what differs from one shell to the next although the user asked for the same job.
    if spec.inherits_stdin:
        spec, record = replace(spec, stdin=False, inherits_stdin=False), replace(record, stdin=0)
    asked = replace(spec, inherited=None, merge_stderr=False, tty=None, tree=inputs.content)
    record = replace(record, tree=inputs.content, synced=None)
    text = json.dumps(
        msgspec.to_builtins(
            (asked, replace(record, front=0, upload=None, user=None, cwd=None, priority=0))
        ),
        sort_keys=True,
    )
    return hashlib.sha256(text.encode()).hexdigest()
