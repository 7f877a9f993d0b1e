"""Derives a blocking method from an async one, with its signature, static types and docs."""

from __future__ import annotations  # Evaluating the overloads would slow the import.

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, get_args, overload

from farhand.aio.backend import Backend
from farhand.aio.client import AsyncClient
from farhand.blocking.portal import Portal, T


class _HasBackend(Protocol):
    _backend: Backend


A = TypeVar("A", bound=_HasBackend)
F = TypeVar("F", bound="Facade[Any]")
P = ParamSpec("P")
Method = Callable[Concatenate[Any, P], T]


class Facade(Generic[A]):
    """Blocks on the methods of its twin: an async object that is used in the portal's thread."""

    def __init__(self, portal: Portal, twin: A) -> None:
        self._portal = portal
        self._latest_twin = twin

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and member.__module__ == __name__:
                member.__module__, member.__qualname__ = cls.__module__, f"{cls.__name__}.{name}"

    @classmethod
    def _around(cls, portal: Portal, twin: A) -> Self:
        return cls(portal, twin)

    @property
    def _twin(self) -> A:
        if (client := self._portal.client)._backend is not self._latest_twin._backend:
            self._latest_twin = self._after_fork(self._latest_twin, client)
        return self._latest_twin

    def _call(self, work: Callable[[A], Awaitable[T]]) -> T:
        twin = self._twin
        return self._portal.call(lambda: work(twin))

    def _after_fork(self, inherited: A, client: AsyncClient) -> A:
        """The twin that a forked process is to use with its own client."""
        return inherited


@overload
def awaited(method: Method[P, Awaitable[T]]) -> Method[P, T]: ...
@overload
def awaited(method: Method[P, Awaitable[object]], facade: type[F]) -> Method[P, F]: ...
def awaited(method: Any, facade: Any = None) -> Any:
    """For a coroutine. Its result is given the `facade`, if there is one."""

    def call(self: Facade[Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = self._call(lambda twin: method(twin, *arguments, **keywords))
        return facade._around(self._portal, result) if facade else result

    return _describe(call, method, facade or method.__annotations__["return"])


@overload
def called(method: Method[P, T]) -> Method[P, T]: ...
@overload
def called(method: Method[P, object], facade: type[F]) -> Method[P, F]: ...
def called(method: Any, facade: Any = None) -> Any:
    """For a plain method that needs no event loop. It runs in the caller's thread."""

    def call(self: Facade[Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = method(self._twin, *arguments, **keywords)
        return facade._around(self._portal, result) if facade else result

    return _describe(call, method, facade or method.__annotations__["return"])


@overload
def entered(
    method: Method[P, AbstractAsyncContextManager[T]],
) -> Method[P, AbstractContextManager[T]]: ...
@overload
def entered(
    method: Method[P, AbstractAsyncContextManager[object]], facade: type[F]
) -> Method[P, AbstractContextManager[F]]: ...
def entered(method: Any, facade: Any = None) -> Any:
    """For a context manager. Until the method has returned one, it runs in the caller's thread."""

    @contextmanager
    def enter(self: Facade[Any], /, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        with self._portal.enter(method(self._twin, *arguments, **keywords)) as value:
            yield facade._around(self._portal, value) if facade else value

    return _describe(enter, method, _holding(AbstractContextManager, method, facade))


def iterated(method: Method[P, AsyncGenerator[T]]) -> Method[P, Generator[T]]:
    """For a generator. Each item costs a visit to the portal's thread."""

    def iterate(self: Facade[Any], /, *arguments: P.args, **keywords: P.kwargs) -> Generator[T]:
        inspect.signature(method).bind(self, *arguments, **keywords)  # A wrong call fails at once.
        return self._portal.iterate(lambda: method(self._twin, *arguments, **keywords))

    return _describe(iterate, method, _holding(Generator, method))


def signed_as(method: Callable[..., Any]) -> Callable[[T], T]:
    """For what implements repeated overloads: mypy carries only the first through a ParamSpec."""
    return lambda forwarder: _describe(forwarder, method, method.__annotations__["return"])


def _holding(container: Any, method: Any, item: type | None = None) -> object:
    return container[item or get_args(method.__annotations__["return"])[0]]


def _describe(derived: T, method: Any, returns: object) -> T:
    # Unlike functools.wraps, leave no `__wrapped__`: tools that follow it would find a coroutine.
    vars(derived).pop("__wrapped__", None)
    doc = method.__doc__ and method.__doc__.replace("Cancelling this", "Interrupting this")
    for name, value in {
        "__name__": method.__name__,
        "__doc__": doc,
        "__annotations__": method.__annotations__ | {"return": returns},
        "__signature__": inspect.signature(method).replace(return_annotation=returns),
    }.items():
        setattr(derived, name, value)
    return derived
