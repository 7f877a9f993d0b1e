"""A session's set-up and a turn's options, checked and turned into a submission. No I/O."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast, get_args

from msgspec.structs import replace

from farhand.submission.keywords import (
    AskOptions,
    JobOptions,
    SandboxOptions,
    SessionOptions,
    ShellOptions,
    TurnOptions,
    parse_fields,
)
from farhand.submission.limits import Limits
from farhand.submission.options import (
    Caller,
    anchor,
    anchor_dockerfile,
    build_spec,
    build_submissions,
    refuse_unknown,
)
from farhand_protocol.model.agent_flags import has_flag, with_long_flags, without_flags
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import check_identifier, check_text
from farhand_protocol.model.option import parse_switch
from farhand_protocol.model.sandbox import PackedDockerfile, encode_sandbox
from farhand_protocol.model.spec import Hosting, Permissions, TurnSpec, Word
from farhand_protocol.model.submission import Record, SessionSetup, Submission
from farhand_protocol.model.units import parse_duration, show_value
from farhand_protocol.store.payload import encode_spec

_DIFFER_EVERY_CALL = "--resume", "--session-id"
_TEMPORARY_PATHS = "--mcp-config", "--plugin-dir"
# Options that need no new process, by their names in Redis.
_AMENDS = {"idle_expiry": "idle_expiry", "queue": "queue", "on": "route"}
# What a session gives each of its turns, unless the turn has its own.
_FOR_TURNS = {"priority", "limits"}
_RESOURCES = "cpus", "memory", "gpus", "resources"
_SANDBOX = SandboxOptions.__optional_keys__ | {"run_as"}
_FOR_SYNC = {"git_depth", "include", "exclude"}
_PROCESS_GRACE = 2
_HIGHEST_BUDGET = 1e9


class Definition(NamedTuple):
    key: str
    options: SessionOptions
    argv: Sequence[Word] | None = None  # None: whatever the session has.
    hosting: Hosting | None = None
    if_new: bool = False

    @property
    def is_shell(self) -> bool:
        return self.hosting is not None and self.hosting.dialect == "shell"

    def with_dockerfile(self, packed: PackedDockerfile | None) -> "Definition":
        return self._replace(options=self.options | {"dockerfile": packed}) if packed else self


class Process(NamedTuple):
    """Every turn carries it, since any turn may be the one that starts the process."""

    setup: SessionSetup
    data: bytes


class _Agent(NamedTuple):
    permissions: Permissions = "ask"
    max_cost: float | None = None
    keep_context: bool = True
    require_context: bool = False


def define_agent(key: str, command: Sequence[Word] | None, options: SessionOptions) -> Definition:
    refuse_unknown(options, SessionOptions.__optional_keys__, "session")
    dialect, system_prompt = options.get("dialect"), options.get("system_prompt")
    if dialect not in (None, "claude", "acp"):
        raise InvalidInput(f"unknown dialect {dialect!r:.60} (try claude or acp, or use `shell`)")
    if isinstance(command, str | bytes):
        raise InvalidInput("a session's command is a list of arguments, not one string")
    if system_prompt is not None and (
        dialect not in (None, "claude") or not isinstance(system_prompt, str)
    ):
        raise InvalidInput("a system prompt is a string, and only for the dialect claude")
    if command is None:
        if given := _given(options) - {"dialect", *_FOR_TURNS, *_Agent._fields}:
            raise InvalidInput(
                f"{min(given)} is part of a session's set-up, so give its command too"
            )
        return Definition(check_text(key, "the key"), _snapshot(options))
    options = _with_workspace(key, options)
    hosting = Hosting(dialect or "claude", system_prompt)
    argv = list(command) if isinstance(command, list) else command
    return Definition(check_text(key, "the key"), _snapshot(options), argv, hosting)


def define_shell(key: str, options: ShellOptions) -> Definition:
    refuse_unknown(options, ShellOptions.__optional_keys__, "shell")
    options = _with_workspace(key, options)
    key, if_new = check_text(key, "the key"), not _given(options) - _AMENDS.keys() - _FOR_TURNS
    return Definition(key, _snapshot(options), ["bash"], Hosting("shell"), if_new)


def build_turn(
    definition: Definition, process: Process, text: str, options: TurnOptions, limits: Limits
) -> Submission:
    known = TurnOptions if definition.is_shell else AskOptions
    refuse_unknown(options, known.__optional_keys__, "turn")
    if not isinstance(text, str):
        raise InvalidInput(f"a turn's text must be a string, not {type(text).__name__}")
    if not isinstance(wait := options.get("wait", True), bool):
        raise InvalidInput("wait must be True or False; queue_timeout limits the wait")
    if options.get("stdin") not in ((None, "inherit") if definition.is_shell else (None,)):
        raise InvalidInput('only a shell\'s command has a stdin, and only stdin="inherit"')
    keeps = not _names_conversation(process.setup)
    agent = _read_agent_options({"keep_context": keeps}, definition.options, options)
    bounds = limits.agent_line, limits.turn
    asked = TurnSpec(text, definition.is_shell, *bounds, agent.permissions, agent.require_context)
    job_options = _job_options(
        definition.options,
        "queue",
        "on",
        "expand_env",
        "workspace",
        *_FOR_TURNS,
        *_RESOURCES,
        *_SANDBOX,
    )
    job_options |= {k: v for k, v in _job_options(options).items() if v not in (None, {})}
    [turn] = build_submissions([asked], cast(JobOptions, job_options), None, limits)
    record = replace(turn.record, session=definition.key, fresh=+bool(options.get("fresh")))
    record = replace(record, keep_context=+agent.keep_context)
    setup, data = process
    setup = replace(setup, max_cost=agent.max_cost, require_context=agent.require_context)
    if record.fingerprint:  # The same text in another session, or set-up, is another job.
        asked_for = [record.fingerprint, definition.key, setup.setup]
        record = replace(record, fingerprint=_digest(asked_for))
    return replace(turn, record=record, session=replace(setup, if_idle=not wait), session_data=data)


def _names_conversation(setup: SessionSetup) -> bool:
    """Whether a new process goes on with the conversation of the command's own `--resume`."""
    command = with_long_flags(json.loads(setup.command or "[]"))
    is_named = has_flag(command, "--resume") and not has_flag(command, "--fork-session")
    return is_named and setup.dialect == "claude"


def _read_agent_options(
    defaults: Mapping[str, Any], of_session: Mapping[str, Any], of_turn: Mapping[str, Any]
) -> _Agent:
    given = {
        name: value
        for options in (defaults, of_session, of_turn)
        for name, value in options.items()
        if name in _Agent._fields and value is not None
    }
    agent = _Agent(**given)
    if agent.permissions not in get_args(Permissions):
        shown = show_value(agent.permissions)
        raise InvalidInput(f"permissions: {shown} is none of ask, allow, deny and wait")
    cost = agent.max_cost
    if cost == math.inf:
        agent = agent._replace(max_cost=0)  # Redis then removes the session's budget.
    elif cost is not None and not (type(cost) in (int, float) and 0 < cost <= _HIGHEST_BUDGET):
        raise InvalidInput(f"max cost: {show_value(cost)} is no number of dollars above 0")
    parse_switch(agent.keep_context, "keep_context")
    parse_switch(agent.require_context, "require_context")
    if not of_turn.get("fresh"):
        return agent
    if of_turn.get("keep_context") or of_turn.get("require_context"):
        raise InvalidInput("--fresh gives the conversation up, so it cannot be kept or required")
    return agent._replace(keep_context=False, require_context=False)


def build_process(definition: Definition, caller: Caller | None, limit: int) -> Process:
    options, hosting = definition.options, definition.hosting
    if definition.argv is None or hosting is None:
        return Process(SessionSetup("agent"), b"")
    given = cast(
        JobOptions,
        _job_options(options, "cwd", "env", "expand_env", "memory", "workspace", *_SANDBOX)
        | {"grace": _PROCESS_GRACE},
    )
    spec = replace(build_spec(definition.argv, given, caller), hosting=hosting)
    own = options.get("fingerprint")
    ignored = _DIFFER_EVERY_CALL + (() if own is None else _TEMPORARY_PATHS)
    fingerprint: list[object] = [
        without_flags(spec.command, *ignored),
        *(hosting.dialect, hosting.system_prompt, sorted(spec.env.items())),
        None if options.get("cwd") is None else spec.cwd,
        None if own is None else check_text(own, "the fingerprint"),
    ]
    asked = parse_fields(Record, _job_options(options, "workspace", *_RESOURCES))
    if placement := {name: value for name, value in asked.items() if value}:
        fingerprint.append(placement)
    if spec.asked_sandbox or spec.secrets:
        fingerprint.append([encode_sandbox(spec.asked_sandbox), spec.secrets])
    fingerprint += ["expand_env"] * spec.expand_env + [spec.run_as] * bool(spec.run_as)
    idle_expiry = options.get("idle_expiry")
    setup = SessionSetup(
        hosting.dialect,
        if_new=definition.if_new,
        amends=[_AMENDS[name] for name in _given(options) & _AMENDS.keys()],
        setup=_digest(fingerprint),
        command=json.dumps(spec.command),
        idle_expiry=int(
            1000 * parse_duration("10m" if idle_expiry is None else idle_expiry, "idle expiry")
        ),
    )
    return Process(setup, encode_spec(spec, limit))


def _with_workspace(key: str, options: Mapping[str, Any]) -> SessionOptions:
    """A synced folder must outlive the session's process, so it needs a workspace."""
    if options.get("sync") is not None and options.get("workspace") is None:
        what = "with --sync and no -w, the key names a workspace"
        options = {**options, "workspace": check_identifier(key, what)}
    if options.get("sync") is None and _given(options) & _FOR_SYNC:
        raise InvalidInput("--git-depth, --include and --exclude are for the files of --sync")
    return cast(SessionOptions, anchor_dockerfile(options) | {"sync": anchor(options.get("sync"))})


def _snapshot(options: Mapping[str, object]) -> SessionOptions:
    """So that what the caller does to its dictionaries later never restarts the process."""
    copied = {name: dict(v) if isinstance(v, Mapping) else v for name, v in options.items()}
    copied |= {name: list(v) for name, v in options.items() if isinstance(v, list)}
    return cast(SessionOptions, copied)


def _given(options: Mapping[str, object]) -> set[str]:
    given = {name for name, value in options.items() if value not in (None, {}, (), [])}
    return {name for name in given if options[name] is not False} - {"fresh"}


def _job_options(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {
        name: options[name] for name in options.keys() & (names or JobOptions.__optional_keys__)
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
