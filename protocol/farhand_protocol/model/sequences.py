"""Two ways to walk a list. From Python 3.12 on, `itertools.batched` can replace both."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def pages(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def pairs(flat: Sequence[T]) -> Iterator[tuple[T, T]]:
    """Redis gives a hash's fields and values, or a sorted set's members and scores, in turn."""
    return zip(flat[::2], flat[1::2], strict=True)
