"""Every name that Farhand uses in Redis. docs/reference/wire-format.md says what each one holds.

The scripts get these tables as `RQ` and `KEY`. A name that ends in a colon is a prefix.
"""

from rq import Queue, Worker, registry
from rq.command import PUBSUB_CHANNEL_TEMPLATE
from rq.defaults import RQ_KEY_PREFIX
from rq.executions import ExecutionRegistry
from rq.job import Job
from rq.results import Result
from rq.suspension import WORKERS_SUSPENDED
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

FORMAT_VERSION = 2
QUEUE_PREFIX = "farhand."

RQ = {
    "job": Job.key_for(""),
    "results": Result.get_key(""),  # type: ignore[no-untyped-call]
    "queue": Queue.redis_queue_namespace_prefix,
    "queues": Queue.redis_queues_keys,
    "started": registry.StartedJobRegistry.key_template.format(""),
    "finished": registry.FinishedJobRegistry.key_template.format(""),
    "failed": registry.FailedJobRegistry.key_template.format(""),
    "canceled": registry.CanceledJobRegistry.key_template.format(""),
    "scheduled": registry.ScheduledJobRegistry.key_template.format(""),
    "deferred": registry.DeferredJobRegistry.key_template.format(""),
    "execution": f"{RQ_KEY_PREFIX}:execution:",
    "executions": ExecutionRegistry.key_template.format(""),
    "worker": Worker.redis_worker_namespace_prefix,
    "workers": REDIS_WORKER_KEYS,
    "queue_workers": WORKERS_BY_QUEUE_KEY % "",
    "commands": PUBSUB_CHANNEL_TEMPLATE % "",
    "suspended": WORKERS_SUSPENDED,
}

# Each RQ_KEY_PREFIX is a fleet of its own: shared records would point at jobs that one side lacks.
_ROOT = "farhand:" if RQ_KEY_PREFIX == "rq" else f"{RQ_KEY_PREFIX}:farhand:"
_SINGLE = (
    *("format", "sequence", "usage", "upkeep", "contact", "contained"),
    *("ids", "ended", "timers", "idempotency", "awaited", "gone", "gone_order", "unfetched"),
    *("scheduler", "changed", "contested", "wakeup", "room", "limits", "waiting_sessions"),
    *("leases", "scopes", "sessions", "chunks", "uploads", "workspaces", "disks", "disks_seen"),
    *("snapshots", "pins", "layer_bytes"),
    *("store", "objects", "garbage", "dropped", "unmoved", "old_turns"),
)
_PER_JOB = ("job", "events", "tail", "beats", "holds", "requests", "recent", "input", "turn")
_PER_WORKER = ("worker", "owned", "inbox", "drained", "hosted", "ready")
_INDEXES = (
    *("state", "name", "tag", "idle", "scope", "session", "line"),
    *("gate", "admitted", "batch_limit", "batch_image", "holders"),
    *("workspace", "on_disk", "slotless", "trash", "unsaved", "left_behind", "former_sandbox"),
    *("checkpoint", "layer", "snapshot"),
    *("needed_by", "progress", "queueing", "gone_with", "gone_failed", "discarded"),
)
_CHANNELS = ("poke", "news", "settled", "prompt", "permission", "secret", "peer")
_FILES = ("archive", "chunk", "moved")

KEY = {name: _ROOT + name for name in _SINGLE} | {
    name: f"{_ROOT}{name}:" for name in _PER_JOB + _PER_WORKER + _INDEXES + _FILES + _CHANNELS
}
