"""Reads workspaces' records, and gives the steps that move or remove one."""

from collections.abc import Sequence

from farhand_protocol.connection.pipeline import RETRY_FOR, Pipeline
from farhand_protocol.keys import KEY
from farhand_protocol.scheduling.decisions import Place
from farhand_protocol.scheduling.facts import WorkspaceFacts
from farhand_protocol.store.facts import read_facts
from farhand_protocol.store.transactions import WAKE_SCHEDULER, Step, expect, write

_SANDBOX_REMEMBERED = 90 * 86400  # In seconds. A job that makes the workspace anew gets it again.


async def read_workspaces(
    pipeline: Pipeline, names: Sequence[str], retry_for: float = RETRY_FOR
) -> tuple[int, dict[str, WorkspaceFacts]]:
    """Redis's time, and those of them that exist."""
    now, facts = await read_facts(pipeline, [f"workspace {name}" for name in names], retry_for)
    found = (facts[f"workspace {name}"] for name in names)
    return now, {each.name: each for each in found if isinstance(each, WorkspaceFacts)}


def key_of(space: WorkspaceFacts) -> str:
    return KEY["workspace"] + space.name


def unchanged(space: WorkspaceFacts, *fields: str) -> list[Step]:
    """It is still this workspace and generation, and these fields are as they were read."""
    return [expect(getattr(space, it) or "", "HGET", key_of(space), it) for it in ("id", *fields)]


def tell_scheduler(name: str, *worker_ids: str) -> list[Step]:
    """The workspace has changed, and with it what these workers host."""
    hosts = [("changed", "hosting", each) for each in worker_ids if each]
    return [("changed", "workspace", name), *hosts, WAKE_SCHEDULER]


def copies_of(stored: str) -> list[tuple[str, str]]:
    """The disk and the id of each copy that a move has left behind."""
    return [(line.partition(" ")[0], line.partition(" ")[2]) for line in stored.splitlines()]


def placement(decision: Place) -> list[Step]:
    space, worker = decision
    answer: Step = "HDEL", key_of(space), "placing"
    if not worker:
        return [*unchanged(space), answer]
    disk = worker.profile.disk
    guards = [*unchanged(space, "disk", "uses", "latest", "checkpoint"), _has(disk, worker.id)]
    steps: list[Step] = []
    if space.disk:  # Its worker has lost its lease, so the jobs there have ended or are lost.
        guards.append(_has(space.disk, ""))
        steps = _leaving(space)
    home = {"disk": disk, "worker": worker.profile.name, "data": worker.profile.data}
    steps += write(key_of(space), home), ("SADD", KEY["on_disk"] + disk, space.name)
    return [*guards, answer, *steps, *tell_scheduler(space.name, worker.id)]


def _has(disk: str, worker_id: str) -> Step:
    return expect(worker_id, "HGET", KEY["disks"], disk)


def switching(space: WorkspaceFacts, field: str, checkpoint: str) -> list[Step]:
    """Its `latest` or its `checkpoint` becomes this one, which must exist."""
    old = getattr(space, field)
    steps: list[Step] = [("use_checkpoint", checkpoint), ("HSET", key_of(space), field, checkpoint)]
    return [] if old == checkpoint else steps + [("release_checkpoint", old)] * bool(old)


def _leaving(space: WorkspaceFacts) -> list[Step]:
    """A new generation has a new id, and so a new folder. The copy that stays behind then gets no
    job and stores no checkpoint. Its worker compares it with what has moved when it is back.
    """
    generation, copy = space.generation + 1, f"{space.disk} {space.id}\n"
    fields = {"id": f"{first_id(space.id)}.{generation}", "copies": space.copies + copy}
    is_unsaved = space.made and (space.was_busy or not space.is_saved)
    fields["moved_unsaved"] = str(+is_unsaved)
    if is_unsaved:
        fields["unsaved_copies"] = space.unsaved_copies + copy
    if space.latest:
        fields["restoring"] = space.latest
        fields["restored_from"] = str(space.latest_at or space.checkpointed_at)
    return [
        *(("SREM", KEY[kind] + space.disk, space.name) for kind in ("unsaved", "on_disk")),
        ("HSET", KEY["left_behind"] + space.disk, space.id, f"{space.name} {space.stack}"),
        write(key_of(space), {**fields, "generation": generation}),
        ("HDEL", key_of(space), "made", "drained", "checkpoint_problem", "stack"),
    ]


def first_id(workspace_id: str) -> str:
    """The id that it had before any move."""
    before, _, generation = workspace_id.rpartition(".")
    return before if generation.isdecimal() else workspace_id


def removal(space: WorkspaceFacts) -> list[Step]:
    """Its worker deletes the folder, now or when it is back."""
    steps = unchanged(space, "disk", "uses", "latest", "checkpoint")
    steps += ("DEL", key_of(space)), ("SREM", KEY["workspaces"], space.name)
    if space.sandbox and space.made and space.state != "creating":
        former = KEY["former_sandbox"] + space.name
        steps.append(("SET", former, space.sandbox, "EX", _SANDBOX_REMEMBERED))
    steps += [("SREM", KEY[kind] + space.disk, space.name) for kind in ("on_disk", "unsaved")]
    for disk, folder in copies_of(space.copies) + [(space.disk, space.id)] * bool(space.disk):
        steps.append(("HDEL", KEY["left_behind"] + disk, folder))
        steps += ("SADD", KEY["trash"] + disk, folder), ("chores", disk)
    steps += [("release_checkpoint", each) for each in (space.latest, space.checkpoint) if each]
    steps += [("release", space.context)] * bool(space.context)
    return steps + tell_scheduler(space.name, space.holder)
