"""Ask an object how it is pickled without changing it.

A `__getstate__` may drop a handle, empty a cache or decode an image, because it expects the object to be on its way
to another process. So it is called on a duplicate.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._util import rng
from .._util.bugs import is_users
from .._util.errors import leak
from . import revive
from .containers import stored_attributes

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")
_CAREFUL = {"torch", "lightning", "pytorch_lightning", "lightning_cudasafe", *sys.stdlib_module_names}
_COPIED = (list, dict, set, OrderedDict, defaultdict)
_ENDINGS = ("close", "flush", "shutdown", "disconnect", "commit")
_IS_HEAP_TYPE = 1 << 9
_TRUSTED_AFTER = 8

_quiet_calls: Counter[type] = Counter()
_immortal: dict[type, Any] = {}  # one duplicate for each class with a finaliser, which would release what the two share


class _HandleUsed(BaseException):
    """Not an Exception, which the hook might swallow."""


class _Shield:
    """Stands in a duplicate for something that can be closed. It is pickled as that thing."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __reduce_ex__(self, protocol: Any) -> Any:
        return revive.same, (self._handle,)

    def __getattr__(self, name: str) -> Any:
        if name in _ENDINGS:
            return lambda *args, **kwargs: None
        if callable(found := getattr(self._handle, name)) and name != "tell":
            raise _HandleUsed
        return found


def reduce_quietly(value: Any, protocol: int) -> Any:
    """As `value.__reduce_ex__`."""
    kind: Any = type(value)
    base = next(base for base in kind.__mro__ if not base.__flags__ & _IS_HEAP_TYPE or base in _COPIED)
    is_lazy = base in _COPIED and any(_is_foreign(kind, name) for name in ("items", "__iter__", "__getitem__"))
    if is_lazy and kind.__reduce__ is base.__reduce__ and kind.__reduce_ex__ is base.__reduce_ex__:
        return as_stored(value, base)  # pickle would read its items through those methods
    if base is object and _is_foreign(kind, "__getattribute__") and not any(_is_foreign(kind, each) for each in _HOOKS):
        return as_stored(value, base)  # pickle would ask it for its class
    if base not in (object, *_COPIED) or not any(_is_foreign(kind, name) for name in _HOOKS):
        return kind.__reduce_ex__(value, protocol)
    try:
        duplicate = _immortal.pop(kind) if kind in _immortal else _new_duplicate(kind, base)
    except TypeError:  # it has a base in C after all
        return value.__reduce_ex__(protocol)
    try:
        return _reduce_through(duplicate, value, base, protocol)
    except _HandleUsed:
        return as_stored(value, base)
    finally:
        if hasattr(kind, "__del__"):
            _retire(duplicate)


def _new_duplicate(kind: type, base: Any) -> Any:
    duplicate = base.__new__(kind)
    if hasattr(kind, "__del__"):
        leak(duplicate)
    return duplicate


def _reduce_through(duplicate: Any, value: Any, base: Any, protocol: int) -> Any:
    attributes = _attributes(value)
    lent = {name: _lent(part) for name, part in attributes.items()}
    revive.stored_state(duplicate, (lent, base, _items(value, base)))
    with _keeping_random_states(type(duplicate)):
        reduced = duplicate.__reduce_ex__(protocol)
    if isinstance(reduced, str) or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    # What the hook has passed on untouched is the original again, so that whoever else holds it shares it.
    originals = {id(lent[name]): part for name, part in attributes.items() if _is_untouched(lent[name], part)}
    return *reduced[:2], {name: originals.get(id(part), part) for name, part in reduced[2].items()}, *reduced[3:]


@contextmanager
def _keeping_random_states(kind: type) -> Iterator[None]:
    """Reading them is slow, so a class of the user's is trusted once it has not drawn a few times."""
    if _quiet_calls[kind] >= _TRUSTED_AFTER or not is_users(
        getattr(sys.modules.get(kind.__module__), "__file__", "<cell>")
    ):
        yield
        return
    reader = rng.StateReader(torch.device("cpu"))
    before = reader.read()
    try:
        yield
    finally:
        if reader.read() == before:
            _quiet_calls[kind] += 1
        else:
            rng.set_states(before, torch.device("cpu"))


def as_stored(value: Any, base: Any) -> Any:
    """Without any method of its own, also on loading."""
    state = _attributes(value), base, _items(value, base)
    return revive.blank, (type(value), base), state, None, None, revive.stored_state


def is_proxy(kind: Any) -> bool:
    """Whether it passes itself off as something else."""
    overrides = any(isinstance(base.__dict__.get("__class__"), property) for base in kind.__mro__)
    return overrides and not issubclass(kind, (type, ModuleType, Tensor, nn.Module, dict, list, tuple))


def _is_foreign(kind: type, name: str) -> bool:
    method = getattr(kind, name, None)
    return isinstance(method, FunctionType) and method.__globals__.get("__name__", "").partition(".")[0] not in _CAREFUL


def _attributes(value: Any) -> dict[str, Any]:
    found = stored_attributes(value)
    return found | {"default_factory": value.default_factory} if issubclass(type(value), defaultdict) else found


def _items(value: Any, base: Any) -> list[Any]:
    return [] if base is object else list(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def _lent(part: Any) -> Any:
    if type(part) in (*_COPIED, deque):
        return part.copy()
    return (
        _Shield(part)
        if any(hasattr(type(part), name) for name in ("close", "shutdown")) and not isinstance(part, type)
        else part
    )


def _is_untouched(lent: Any, part: Any) -> bool:
    if type(part) not in (*_COPIED, deque):
        return True
    now, before = (each.values() if isinstance(each, dict) else each for each in (lent, part))
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _retire(duplicate: Any) -> None:
    """It lets go of what it shared, and is kept for the next object of its class."""
    with suppress(AttributeError):
        object.__setattr__(duplicate, "__dict__", {})
    for name in _attributes(duplicate).keys() - {"default_factory"}:
        object.__delattr__(duplicate, name)
    _immortal[type(duplicate)] = duplicate
