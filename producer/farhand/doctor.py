"""Checks a Redis and its fleet for what would break Farhand's promises."""

from typing import Literal

from farhand_protocol.errors import FarhandError
from farhand_protocol.status import Report, WorkerStatus
from farhand_protocol.store.producer import ProducerStore
from farhand_protocol.store.records import Lane
from farhand_protocol.units import format_size

Level = Literal["ok", "warning", "error"]
_Facts = dict[str, str]
_Finding = tuple[Level, str]

_NEARLY_FULL = 0.9
_REFUSED_ABOVE = 1.1  # As in submit.lua.


class Check(Report, frozen=True, kw_only=True):
    name: str
    level: Level
    message: str


async def examine(store: ProducerStore) -> list[Check]:
    try:
        facts = await store.server_facts()
        workers, lanes = await store.workers(), await store.lanes()
    except FarhandError as error:
        return [Check(name="reachability", level="error", message=str(error))]
    findings: dict[str, _Finding] = {"reachability": ("ok", f"Redis at {store.address} answers")}
    for check in (_version, _eviction, _persistence, _memory):
        name = check.__name__.removeprefix("_")
        try:
            findings[name] = check(facts)
        except KeyError:
            findings[name] = "warning", "unknown: the server does not tell this user (INFO)"
    findings |= {"workers": _workers(workers), "queues": _queues(lanes)}
    return [Check(name=name, level=level, message=text) for name, (level, text) in findings.items()]


def _version(facts: _Facts) -> _Finding:
    # One that is too old has been refused on connecting.
    valkey = facts.get("valkey_version")
    return "ok", f"Valkey {valkey}" if valkey else f"Redis {facts['redis_version']}"


def _eviction(facts: _Facts) -> _Finding:
    policy = facts["maxmemory_policy"]
    if policy == "noeviction":
        return "ok", "maxmemory-policy is noeviction"
    loses_jobs = policy.startswith("allkeys")
    at_risk = "jobs can vanish" if loses_jobs else "a signal can be applied twice"
    message = f"maxmemory-policy is {policy}, so {at_risk} when memory is full; set noeviction"
    return "error" if loses_jobs else "warning", message


def _persistence(facts: _Facts) -> _Finding:
    if facts["aof_enabled"] != "1":
        return "warning", "appendonly is off, so a restart of Redis forgets jobs; turn it on"
    if facts.get("aof_last_write_status", "ok") != "ok":
        return "error", "Redis cannot write its append-only file; look at its disk"
    match facts.get("appendfsync"):
        case "always":
            return "ok", "appendonly is on, with appendfsync always"
        case None:
            return "warning", "appendonly is on, but appendfsync is hidden (CONFIG GET)"
        case policy:
            return "warning", (
                f"appendfsync is {policy}, so a crash can forget or rerun jobs; set always"
            )


def _memory(facts: _Facts) -> _Finding:
    used, most = int(facts["used_memory"]), int(facts["maxmemory"])
    ours = f"about {format_size(int(facts['usage']))} of it for jobs"
    if int(facts["usage"]) > _REFUSED_ABOVE * int(facts["max_data"]):
        limit = format_size(int(facts["max_data"]))
        return (
            "error",
            f"{format_size(used)} used, {ours}, past --max-data {limit}; submits are refused",
        )
    if not most:
        return "ok", f"{format_size(used)} used, {ours}; no maxmemory"
    message = f"{format_size(used)} of {format_size(most)} used, {ours}"
    if used >= most:
        return "error", f"{message}; submits are refused"
    return ("warning", f"{message}; nearly full") if used > _NEARLY_FULL * most else ("ok", message)


def _workers(workers: list[WorkerStatus]) -> _Finding:
    if not workers:
        return "warning", "none is online; start one with `farhand worker`"
    if silent := [each.name for each in workers if each.state == "unreachable"]:
        return "warning", f"not renewing their leases: {', '.join(silent)}"
    if any(each.state == "suspended" for each in workers):
        return "warning", "they are suspended; see `rq resume`"
    return "ok", f"{len(workers)} online, with {sum(each.slots for each in workers)} slots"


def _queues(lanes: list[Lane]) -> _Finding:
    unserved = [lane for lane in lanes if not lane.served]
    if stuck := [f"{lane.name} ({lane.queued} queued)" for lane in unserved if lane.queued]:
        return "error", f"no worker serves {', '.join(stuck)}"
    if due := [f"{lane.name} ({lane.delayed} delayed)" for lane in unserved if lane.delayed]:
        return "warning", f"no worker serves {', '.join(due)}"
    return "ok", f"{sum(lane.queued for lane in lanes)} jobs queued, each where a worker serves"
