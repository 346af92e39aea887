"""What `run.batches` returns, and its iterators. Each behaves as the object that it stands for."""

import copy
import operator
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Self

from ..._data.lengths import known_length
from ..._util.bugs import passes_on

# Python looks these up on the class, so a proxy's class has those that its target's has.
_SPECIAL = ("__len__", "__length_hint__", "__getitem__", "__setitem__", "__reversed__")


class _Proxy:
    """Forwards attributes to its target, and pickles as the target, since a run cannot go to another process."""

    _cudasafe_target: Any
    _cudasafe_call: Callable[..., Any]

    def __init__(self, target: object, call: Callable[[Any], Any]) -> None:
        object.__setattr__(self, "_cudasafe_target", target)
        object.__setattr__(self, "_cudasafe_call", call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cudasafe_target.__class__

    @passes_on
    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_cudasafe_target"), name)

    @passes_on
    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._cudasafe_target, name, value)

    @passes_on
    def __delattr__(self, name: str) -> None:
        delattr(self._cudasafe_target, name)

    def __bool__(self) -> bool:
        return known_length(self._cudasafe_target) != 0

    def __reduce_ex__(self, protocol: object) -> Any:
        return operator.itemgetter(0), ((self._cudasafe_target,),)

    def __copy__(self) -> Self:
        return type(self)(copy.copy(self._cudasafe_target), self._cudasafe_call)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self._cudasafe_target, memo), self._cudasafe_call)


class LoaderProxy(_Proxy):
    """Stands for a loader, and can be iterated as often as that can."""

    @passes_on
    def __iter__(self) -> Iterator[Any]:
        return self._cudasafe_call(self._cudasafe_target)


class IteratorProxy(_Proxy):
    """Stands for the iterator of one pass over a loader."""

    def __iter__(self) -> "IteratorProxy":
        return self

    @passes_on
    def __next__(self) -> object:
        return self._cudasafe_call(self._cudasafe_target)

    def close(self) -> None:
        """Close the iterator if it can be closed, as a generator can."""
        if hasattr(self._cudasafe_target, "close"):
            self._cudasafe_target.close()


class ResettingProxy(IteratorProxy):
    """Stands for a loader that is its own iterator. Its `__iter__` may reset it, so each call begins a new pass."""

    def __init__(self, target: object, call: Callable[[Any], Any]) -> None:
        super().__init__(target, call)
        object.__setattr__(self, "_cudasafe_pass", None)

    @passes_on
    def __iter__(self) -> Self:
        object.__setattr__(self, "_cudasafe_pass", self._cudasafe_call(self._cudasafe_target))
        return self

    @passes_on
    def __next__(self) -> object:
        if self._cudasafe_pass is None:
            object.__setattr__(self, "_cudasafe_pass", self._cudasafe_call(self._cudasafe_target, is_started=True))
        return next(self._cudasafe_pass)


def loader_proxy(loader: object, iterate: Callable[..., Iterator[Any]]) -> Any:
    """Return a proxy for a loader. `iterate(loader)` begins a pass, and with `is_started` does not call `iter`."""
    base = ResettingProxy if hasattr(type(loader), "__next__") else LoaderProxy
    return _class_for(base, loader)(loader, iterate)


def pass_proxy(iterator: Iterator[Any], fetch: Callable[[Any], Any], end: Callable[[], None]) -> Any:
    """Return a proxy that gets each batch from `fetch(iterator)`. `end` is called when the proxy is freed."""
    proxy = _class_for(IteratorProxy, iterator)(iterator, fetch)
    weakref.finalize(proxy, end).atexit = False
    return proxy


def _class_for(base: type, target: object) -> type:
    return _subclass(base, tuple(name for name in _SPECIAL if hasattr(type(target), name)))


@cache
def _subclass(base: type, names: tuple[str, ...]) -> type:
    return type(base.__name__, (base,), {"__module__": __name__} | {name: _forwarded(name) for name in names})


def _forwarded(name: str) -> Callable[..., Any]:
    @passes_on
    def method(proxy: _Proxy, *args: Any) -> Any:
        return getattr(proxy._cudasafe_target, name)(*args)

    return method
