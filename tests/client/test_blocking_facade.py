"""Each blocking class offers what its async twin does."""

import inspect
import re
from typing import get_overloads

import pytest

import farhand

CLASSES = ["Client", "Job", "Batch", "Session", "Shell", "Workspace"]


def describe(function):
    """Its parameters, and its result without what only says how that is awaited or entered."""
    signature = inspect.signature(function)
    result = re.sub(
        r"[\w.]+\.|Async|class |ForwardRef|[<>'()]", "", repr(signature.return_annotation)
    )
    result = result.replace("AbstractContextManager", "Iterator")
    return list(signature.parameters.values()), result


def methods(cls):
    """With overloads, callers see their types, and of the implementation only its parameters."""
    found = {}
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            parameters = inspect.signature(method).parameters.values()
            found[name] = (
                [(each.name, each.kind, each.default) for each in parameters],
                [describe(each) for each in get_overloads(method) or [method]],
            )
    return found


def test_every_async_class_is_compared():
    exported = {name for name in farhand.__all__ if name.startswith("Async")}
    assert exported == {f"Async{name}" for name in CLASSES}


@pytest.mark.parametrize("name", CLASSES)
def test_same_methods_and_signatures(name):
    assert methods(getattr(farhand, name)) == methods(getattr(farhand, f"Async{name}")) != {}


def test_same_attributes(fleet, key):
    def public(subject):
        return {name for name in dir(subject) if not name.startswith("_")}

    async def public_of_twin(space, client):
        return public(space._on(client))

    job, session, shell = fleet.submit("true"), fleet.session(key), fleet.shell(key)
    for handle in (session, shell):
        handle.status()  # The async twin is made on first use.
        assert public(handle) == public(handle._handle)
    assert public(job) == public(job._job)
    space = fleet.workspace(key)
    assert public(space) == space._portal.call(lambda aio: public_of_twin(space, aio))
    space.remove(force=True)
    with fleet.batch("true", shards=1) as batch:
        assert public(batch) == public(batch._batch)
