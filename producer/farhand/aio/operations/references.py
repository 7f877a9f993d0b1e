"""Checks the paths, and looks up the jobs, that a caller names."""

import asyncio

from farhand.aio.backend import Backend
from farhand.submission.keywords import HasId
from farhand_protocol.model.errors import InvalidInput, JobNotFound
from farhand_protocol.model.names import check_reference, check_text
from farhand_protocol.model.spec import Word, from_word, to_local
from farhand_protocol.scheduling.dependencies import BATCH_PREFIX


def local_path(given: Word, what: str) -> str:
    if not (path := from_word(given, what)) or "\0" in path:
        raise InvalidInput(f"{what}: {path!r:.60} is not a path")
    return to_local(path)


async def resolve_parents(backend: Backend, parents: list[str | HasId]) -> list[str]:
    """Ids, and `batch=NAME` as it is unless a job has that name."""

    async def resolve(reference: str) -> str:
        try:
            return await backend.store.resolve(reference)
        except JobNotFound:
            if not reference.startswith(BATCH_PREFIX):
                raise
        return check_text(reference, "the batch")

    references = [check_reference(getattr(parent, "id", parent)) for parent in parents]
    return list(dict.fromkeys(await asyncio.gather(*map(resolve, references))))
