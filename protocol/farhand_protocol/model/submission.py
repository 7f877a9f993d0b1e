"""A job as a producer hands it in."""

import json
from collections.abc import Mapping
from typing import Annotated

from msgspec import Struct

from farhand_protocol.model.names import check_identifier, check_pairs, check_text, format_route
from farhand_protocol.model.option import Option
from farhand_protocol.model.resources import (
    parse_cpus,
    parse_limits,
    parse_priority,
    parse_resources,
)
from farhand_protocol.model.units import parse_count, parse_memory, parse_milliseconds

# These leave a workspace as saved as it was.
READING_OPERATIONS = frozenset(
    {"read", "list_folder", "download", "forward", "diff", "unapplied", "checkpoint", "open"}
)


def _parse_tags(tags: Mapping[str, str], _: str) -> str | None:
    return json.dumps(check_pairs(tags, "tag")) if tags else None


def _parse_route(labels: Mapping[str, str], _: str) -> str | None:
    return format_route(labels) if labels else None


def _parse_retries(count: int, what: str) -> int:
    return parse_count(count or 0, what, 0, 1000)


def _parse_gpus(count: int, what: str) -> int:
    return parse_count(count, what, 0, 1000)


class Hold(Struct, frozen=True):
    """A reader's claim to every byte: the job is slowed rather than get `window` bytes ahead."""

    id: str
    window: int
    timeout_ms: int
    attempt: int = 1
    position: int = 0
    until_released: bool = True  # Or Redis drops it when a job with little output ends.


class Record(Struct, frozen=True, omit_defaults=True):
    """The fields that a job's record starts with. `command`, `tags` and the parents are JSON."""

    queue: Annotated[
        str, Option("-q --queue QUEUE", "The queue. Default: default.", check_identifier)
    ]
    command: str
    name: Annotated[str | None, Option("--name NAME", "A name to find the job by.", check_text)] = (
        None
    )
    tags: Annotated[
        str | None, Option("--tag K=V", "A tag to list or kill the job by.", _parse_tags, "pairs")
    ] = None
    idempotency_key: Annotated[
        str | None,
        Option("--idempotency-key KEY", "Use the job that has this key, if there is one."),
    ] = None
    fingerprint: str | None = None
    route: Annotated[
        str | None,
        Option("--on K=V", "Run only on a worker with this label.", _parse_route, "pairs", "on"),
    ] = None
    front: Annotated[
        int, Option("--front", "Go to the front of the queue.", lambda on, _: +bool(on), "switch")
    ] = 0
    stdin: int = 0
    tty: int = 0
    retries: Annotated[
        int,
        Option(
            "--retries N",
            "More attempts after a failure, timeout or loss.",
            _parse_retries,
            "integer",
        ),
    ] = 0
    scope: str | None = None
    scope_lease: int | None = None  # In milliseconds.
    queue_timeout: Annotated[
        int | None,
        Option("--queue-timeout D", "Give up after this long in the queue.", parse_milliseconds),
    ] = None
    session: str | None = None  # The key, for a turn.
    fresh: int = 0
    keep_context: int = 0
    tree: str | None = None
    upload: str | None = None  # The tree's, which the job ends.
    source: str | None = None  # The checkpoint of its --from.
    context: str | None = None  # The archive of its --dockerfile.
    after: Annotated[
        str | None,
        Option("--after JOB", "Run once this job, or batch=ID, has succeeded.", form="list"),
    ] = None
    after_any: Annotated[
        str | None,
        Option("--after-any JOB", "Run once this job, or batch=ID, has ended.", form="list"),
    ] = None
    files_of: str | None = None  # Those of `after` whose files it needs.
    synced: str | None = None  # How its tree was chosen, for a retry on a newer one.
    batch: str | None = None
    batch_limit: int | None = None
    shard: int | None = None
    item: str | None = None  # In a batch, as JSON.
    tree_digest: str | None = None  # Of the files that its batch synced, for resuming it.
    user: str | None = None
    cwd: str | None = None  # The spec's, as JSON.
    priority: Annotated[
        int, Option("--priority N", "Higher goes first. Default: 0.", parse_priority, "integer")
    ] = 0
    cpus: Annotated[
        float | None, Option("--cpus N", "Cores to set aside, and a sandbox's limit.", parse_cpus)
    ] = None
    memory: Annotated[
        int | None,
        Option("--memory SIZE", "Memory to set aside for it, and its limit.", parse_memory),
    ] = None
    gpus: Annotated[
        int,
        Option("--gpus N", "GPUs for it alone, in CUDA_VISIBLE_DEVICES.", _parse_gpus, "integer"),
    ] = 0
    resources: Annotated[
        str | None,
        Option(
            "--resource NAME=N", "Anything else that a worker counts.", parse_resources, "counts"
        ),
    ] = None
    limits: Annotated[
        str | None,
        Option("--limit NAME[=N]", "At most N such jobs run in the fleet.", parse_limits, "counts"),
    ] = None
    workspace: Annotated[
        str | None,
        Option("-w --workspace NAME", "Run in this workspace.", check_identifier),
    ] = None
    sandbox: str | None = None  # As JSON, to make the job's workspace with if there is none.
    slotless: int = 0  # It goes straight to its workspace's worker.
    beside: str | None = None  # With `slotless`: it goes to this running job's worker instead.
    disk: str | None = None  # With `slotless`: or to the worker that has this data folder.
    only_reads: int = 0  # It changes nothing in its workspace.
    collects: int = 0
    reserved: int = 0  # It waits until it is submitted again without this.


class SessionSetup(Struct, frozen=True, omit_defaults=True):
    """What a turn says of its session, beside the spec of its process."""

    dialect: str  # `agent` for any but `shell`, if there is no spec.
    if_idle: bool = False  # Refuse the turn rather than let it wait for another.
    if_new: bool = False  # The spec is only for a session that has none.
    amends: list[str] = []  # What a session that has one takes from it nonetheless.
    setup: str | None = None  # The fingerprint.
    command: str | None = None  # As JSON.
    idle_expiry: int | None = None  # In milliseconds.
    max_cost: float | None = None  # The session keeps it.
    require_context: bool = False


class Submission(Struct, frozen=True):
    id: str
    data: bytes
    description: str
    record: Record
    delay: Annotated[int, Option("--delay D", "Queue the job only after this long.")] = 0  # In ms.
    session: SessionSetup | None = None
    session_data: bytes = b""
