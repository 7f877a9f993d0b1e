"""Checks a Redis and its fleet for what would break Farhand's promises."""

import shutil
from collections.abc import Callable
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal

from farhand.results.fit import Demand, is_addressed, why_unfit
from farhand.results.text import show_enforced, show_list
from farhand_protocol import __version__
from farhand_protocol.model.errors import FarhandError, StoreFailed
from farhand_protocol.model.states import State
from farhand_protocol.model.status import (
    LimitStatus,
    Report,
    SnapshotStatus,
    WorkerStatus,
    WorkspaceStatus,
)
from farhand_protocol.model.units import format_duration, format_size
from farhand_protocol.store.client import ClientStore
from farhand_protocol.store.lanes import Lane
from farhand_protocol.store.records import Contained, Usage

Level = Literal["ok", "warning", "error"]
_Facts = dict[str, str]
_Finding = tuple[Level, str]

_NEARLY_FULL = 0.9
_RECENT = timedelta(days=1)
_MOST_JOBS_READ = 2000
_MOST_NAMED = 5


class Check(Report, frozen=True, kw_only=True):
    name: str
    level: Level
    message: str


async def examine(store: ClientStore) -> list[Check]:
    try:
        facts = await store.server_facts()
        workers, lanes = await store.workers(), await store.lanes()
        usage, contained = await store.usage(), await store.contained()
        limits, spaces = await store.limits(), await store.workspaces.read()
        snapshots = await store.snapshots.read()
        is_led = all(it.state == "unreachable" for it in workers) or await store.has_scheduler()
        stopping = await _limits_that_stop_jobs(store, limits)
        of_store = await _store(store)
    except FarhandError as error:
        return [Check(name="reachability", level="error", message=str(error))]
    findings: dict[str, _Finding] = {"reachability": ("ok", f"Redis at {store.address} answers")}
    checks: dict[str, Callable[[_Facts], _Finding]] = {
        "version": _version,
        "eviction": _eviction,
        "persistence": _persistence,
        "memory": partial(_memory, usage),
    }
    for name, check in checks.items():
        try:
            findings[name] = check(facts)
        except KeyError:
            findings[name] = "warning", "unknown: the server does not tell this user (INFO)"
    findings["store"] = of_store
    findings["contained"] = _contained(contained)
    if limits:
        findings["limits"] = _limits(limits, stopping)
    findings |= {"workers": _workers(workers), "queues": _queues(lanes, workers)}
    if not is_led:
        findings["scheduler"] = "error", "no worker is the scheduler, so jobs wait; see their logs"
    if workers:
        findings["versions"] = _versions(workers)
        findings |= _sandboxes(workers)
    if spaces:
        findings["workspaces"] = _workspaces([each.status for each in spaces])
    if snapshots:
        findings["snapshots"] = _snapshots(snapshots)
    if not shutil.which("git"):
        needs = "syncing a repository and `apply` need it"
        findings["git"] = "warning", f"git is not on this machine's PATH; {needs}"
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


def _memory(usage: Usage, facts: _Facts) -> _Finding:
    # The jobs' size is a cautious estimate, which can be more than all that Redis has allocated.
    ours = f"jobs fill {usage.size / usage.limit:.0%} of --max-data {format_size(usage.limit)}"
    if usage.refuses_submits:
        return "error", f"{ours}; submits are refused"
    used, most = int(facts["used_memory"]), int(facts["maxmemory"])
    if not most:
        return "ok", f"Redis uses {format_size(used)}, with no maxmemory; {ours}"
    message = f"Redis uses {used / most:.0%} of maxmemory {format_size(most)}; {ours}"
    if used >= most:
        return "error", f"{message}; submits are refused"
    return ("warning", f"{message}; nearly full") if used > _NEARLY_FULL * most else ("ok", message)


async def _store(store: ClientStore) -> _Finding:
    setting = store.archives.setting
    if not (status := await setting.status()).url:
        return (
            "ok",
            "none, so files and output must fit in Redis (see `farhand store set`)",
        )
    try:
        await setting.check()
    except StoreFailed as error:
        return "error", str(error)
    if status.problem:
        return "error", f"it works from here, but not for the scheduler's worker: {status.problem}"
    return "ok", f"{status.url} works from this machine, and holds {format_size(status.size)}"


def _contained(faults: list[Contained]) -> _Finding:
    if not faults:
        return "ok", "no fault has had to be contained"
    latest = max(faults, key=lambda each: each.latest_at)
    age = datetime.now(UTC) - latest.latest_at
    counts = ", ".join(f"{each.kind} {each.total}" for each in sorted(faults))
    message = f"{counts}; the latest, {format_duration(age.total_seconds())} ago: {latest.latest}"
    return "warning" if age < _RECENT else "ok", message


def _workers(workers: list[WorkerStatus]) -> _Finding:
    if not workers:
        return "warning", "none is online; start one with `farhand worker`"
    broken = [each for each in workers if each.state == "unhealthy"]
    troubles = [f"{each.name} is unhealthy: {each.problem}" for each in broken]
    if full := [each.name for each in workers if each.disk_full]:
        troubles.append(f"no new workspace goes to {show_list(full)}, whose --data disk is full")
    if silent := [each.name for each in workers if each.state == "unreachable"]:
        troubles.append(f"not renewing their leases: {', '.join(silent)}")
    if troubles:
        return "error" if len(broken) == len(workers) else "warning", "; ".join(troubles)
    if any(each.state == "suspended" for each in workers):
        return "warning", "they are suspended; see `rq resume`"
    return "ok", f"{len(workers)} online, with {sum(each.slots for each in workers)} slots"


def _versions(workers: list[WorkerStatus]) -> _Finding:
    others = [f"{it.name} ({it.version})" for it in workers if it.version != __version__]
    if not others:
        return "ok", f"this machine and every worker run Farhand {__version__}"
    return "error", (
        f"this machine runs Farhand {__version__}, unlike {show_list(others[:_MOST_NAMED])}; "
        "install one version on all machines of the fleet"
    )


def _sandboxes(workers: list[WorkerStatus]) -> dict[str, _Finding]:
    """A row for sandboxes, one for their limits, and one for each feature that a worker lacks."""
    count = f"{sum(each.sandbox for each in workers)} of {len(workers)} workers offer them"
    findings: dict[str, _Finding] = {"sandboxes": ("ok", count)}
    for feature in dict.fromkeys(name for each in workers for name in each.sandbox_lacks):
        causes = _by_text({it.name: it.sandbox_lacks.get(feature) for it in workers})
        message = "; ".join(f"no {feature} on {names}: {cause}" for cause, names in causes)
        if feature == "sandbox":
            findings["sandboxes"] = "warning", f"{count}; {message}"
        else:
            findings[feature] = "warning", message
    if ways := _by_text({it.name: show_enforced(it.enforces) for it in workers}):
        findings["sandbox limits"] = "ok", "; ".join(f"{names}: {how}" for how, names in ways)
    return findings


def _by_text(texts: dict[str, str | None]) -> list[tuple[str, str]]:
    """Each text, with the names that have it."""
    names: dict[str, list[str]] = {}
    for name, text in texts.items():
        if text:
            names.setdefault(text, []).append(name)
    return [(text, show_list(each[:_MOST_NAMED])) for text, each in names.items()][:_MOST_NAMED]


def _workspaces(spaces: list[WorkspaceStatus]) -> _Finding:
    troubles = [
        f"{each.name} has failed: {each.message}"
        if each.state == "failed"
        else f"{each.name} is on worker {each.worker}, which is not online"
        for each in spaces
        if each.state in ("failed", "unreachable")
    ]
    troubles += [f"{it.name}: {it.message}" for it in spaces if it.message and it.state != "failed"]
    if not troubles:
        return "ok", f"{len(spaces)} kept, none failed or unreachable"
    if others := len(troubles[_MOST_NAMED:]):
        troubles[_MOST_NAMED:] = [f"and {others} more"]
    return "warning", f"{'; '.join(troubles)} (see `farhand workspace ls`)"


def _snapshots(snapshots: list[SnapshotStatus]) -> _Finding:
    if troubles := [f"{each.name}: {each.message}" for each in snapshots if each.message]:
        return "warning", f"{'; '.join(troubles[:_MOST_NAMED])} (see `farhand snapshot ls`)"
    return "ok", f"{len(snapshots)} stored"


async def _limits_that_stop_jobs(store: ClientStore, limits: list[LimitStatus]) -> set[str]:
    """The limits of 0 that one of the newest jobs in line names."""
    closed, named, read = {each.name for each in limits if not each.limit}, set[str](), 0
    if closed:
        async with aclosing(store.list_ids([State.QUEUED, State.WAITING], {})) as pages:
            async for ids in pages:
                named.update(*(job.limits for job in await store.statuses(ids) if job))
                if (read := read + len(ids)) >= _MOST_JOBS_READ or closed <= named:
                    break
    return closed & named


def _limits(limits: list[LimitStatus], stopping: set[str]) -> _Finding:
    if stopping:
        names = show_list(sorted(stopping))
        return "warning", f"jobs wait for a limit of 0: {names} (see `farhand limit set`)"
    full = sum(each.running >= each.limit for each in limits)
    return "ok", f"{len(limits)} set, {full} full"


def _queues(lanes: list[Lane], workers: list[WorkerStatus]) -> _Finding:
    staying = [each for each in workers if each.state not in ("draining", "unreachable")]
    unserved = [lane for lane in lanes if not lane.served]
    if stuck := [(lane, f"{lane.queued} queued") for lane in unserved if lane.queued]:
        return "error", _why_unserved(stuck, staying)
    if due := [(lane, f"{lane.delayed} delayed") for lane in unserved if lane.delayed]:
        return "warning", _why_unserved(due, staying)
    return "ok", f"{sum(lane.queued for lane in lanes)} jobs queued, each where a worker serves"


def _why_unserved(counted: list[tuple[Lane, str]], workers: list[WorkerStatus]) -> str:
    without_worker, causes = [], []
    for lane, count in counted:
        labels = "+".join(f"{key}={value}" for key, value in lane.on.items())
        name = f"{lane.queue}@{labels}" if labels else lane.queue
        name += f" on worker {lane.worker_id} ({count})" if lane.worker_id else f" ({count})"
        demand = Demand(lane.queue, lane.on, lane.resources, (), lane.worker_id, lane.abilities)
        if addressed := [each for each in workers if is_addressed(demand, each)]:
            causes.append(f"{name}: {why_unfit(demand, addressed)}")
        else:
            without_worker.append(name)
    if without_worker:
        causes.insert(0, f"no worker serves {', '.join(without_worker)}")
    return "; ".join(causes)
