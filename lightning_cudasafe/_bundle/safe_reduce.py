"""Ask an object how it is pickled without changing it.

A `__getstate__` may drop a handle, empty a cache or decode an image, because it expects the object to be on its way
to another process. So it is called on a duplicate.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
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

Reduction = tuple[object, ...]  # what `__reduce__` returns: a function, its arguments, and perhaps a state

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")
_TRUSTED_PACKAGES = {"torch", "lightning", "pytorch_lightning", "lightning_cudasafe", *sys.stdlib_module_names}
_COPIED = (list, dict, set, OrderedDict, defaultdict)
_CLOSING_METHODS = ("close", "flush", "shutdown", "disconnect", "commit")
_IS_HEAP_TYPE = 1 << 9
_TRUSTED_AFTER = 8

_calls_without_draws: Counter[type] = Counter()
# A duplicate with a finaliser is never freed, since that would release what it shares with the original. It is reused.
_spare_duplicates: dict[type, object] = {}


class _HandleUsed(BaseException):
    """A pickling hook has called a method of a handle. It is no Exception, because the hook might swallow that."""


class _HandleProxy:
    """Takes the place of a handle in a duplicate, so that a hook cannot close it. It is pickled as the handle."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def __reduce_ex__(self, protocol: object) -> Reduction:
        return revive.same, (self._handle,)

    def __getattr__(self, name: str) -> object:
        if name in _CLOSING_METHODS:
            return lambda *args, **kwargs: None
        found = getattr(self._handle, name)
        if callable(found) and name != "tell":
            raise _HandleUsed
        return found


def reduce_quietly(value: object, protocol: int) -> Reduction | str:
    """Return what `value.__reduce_ex__` would, without letting the user's hooks change the value."""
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
        duplicate = _spare_duplicates.pop(kind) if kind in _spare_duplicates else _new_duplicate(kind, base)
    except TypeError:  # it has a base in C after all
        return value.__reduce_ex__(protocol)
    try:
        return _reduce_through(duplicate, value, base, protocol)
    except _HandleUsed:
        return as_stored(value, base)
    finally:
        if hasattr(kind, "__del__"):
            _keep_as_spare(duplicate)


def _new_duplicate(kind: type, base: type) -> object:
    duplicate = revive.blank(kind, base)
    if hasattr(kind, "__del__"):
        leak(duplicate)
    return duplicate


def _reduce_through(duplicate: object, value: object, base: type, protocol: int) -> Reduction | str:
    """Fill `duplicate` with the state of `value`, and call the pickling hooks on it."""
    attributes = _attributes(value)
    shared = {name: _safe_to_share(part) for name, part in attributes.items()}
    revive.stored_state(duplicate, (shared, base, _items(value, base)))
    with _keeping_random_states(type(duplicate)):
        reduced = duplicate.__reduce_ex__(protocol)
    if isinstance(reduced, str) or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    # What the hook has passed on untouched is the original again, so that whoever else holds it shares it.
    originals = {id(shared[name]): part for name, part in attributes.items() if _is_untouched(shared[name], part)}
    return with_state(reduced, {name: originals.get(id(part), part) for name, part in reduced[2].items()})


def with_state(reduced: Sequence[object], state: object) -> Reduction:
    """Return a result of `__reduce__` with another state, which is its third item."""
    return *reduced[:2], state, *reduced[3:]


@contextmanager
def _keeping_random_states(kind: type) -> Iterator[None]:
    """Undo any random draws that the hooks of a user's class make within the block.

    Reading the states is slow, so a class is trusted once it has been pickled a few times without drawing.
    """
    module = sys.modules.get(kind.__module__)
    if _calls_without_draws[kind] >= _TRUSTED_AFTER or not is_users(getattr(module, "__file__", "<cell>")):
        yield
        return
    reader = rng.StateReader(torch.device("cpu"))
    before = reader.read()
    try:
        yield
    finally:
        if reader.read() == before:
            _calls_without_draws[kind] += 1
        else:
            rng.set_states(before, torch.device("cpu"))


def as_stored(value: object, base: type) -> Reduction:
    """Return a reduction that saves and loads what an object stores, without calling any of its methods."""
    state = _attributes(value), base, _items(value, base)
    return revive.blank, (type(value), base), state, None, None, revive.stored_state


def is_proxy(kind: type) -> bool:
    """Return whether instances of a class pass themselves off as something else, through a `__class__` property."""
    overrides = any(isinstance(base.__dict__.get("__class__"), property) for base in kind.__mro__)
    return overrides and not issubclass(kind, (type, ModuleType, Tensor, nn.Module, dict, list, tuple))


def _is_foreign(kind: type, name: str) -> bool:
    """Return whether a class has this method from Python code outside the trusted packages."""
    method = getattr(kind, name, None)
    return (
        isinstance(method, FunctionType)
        and method.__globals__.get("__name__", "").partition(".")[0] not in _TRUSTED_PACKAGES
    )


def _attributes(value: Any) -> dict[str, object]:
    found = stored_attributes(value)
    return found | {"default_factory": value.default_factory} if issubclass(type(value), defaultdict) else found


def _items(value: Any, base: Any) -> list[object]:
    if base is object:
        return []
    return list(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def _safe_to_share(part: Any) -> object:
    """Return what a duplicate gets for an attribute: a container's copy, a handle's proxy, or the object itself."""
    if type(part) in (*_COPIED, deque):
        return part.copy()
    can_be_closed = any(hasattr(type(part), name) for name in ("close", "shutdown"))
    return _HandleProxy(part) if can_be_closed and not isinstance(part, type) else part


def _is_untouched(shared: Any, part: Any) -> bool:
    if type(part) not in (*_COPIED, deque):
        return True
    now = shared.values() if isinstance(shared, dict) else shared
    before = part.values() if isinstance(part, dict) else part
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _keep_as_spare(duplicate: object) -> None:
    """Empty a duplicate, and keep it for the next object of its class."""
    with suppress(AttributeError):
        object.__setattr__(duplicate, "__dict__", {})
    for name in _attributes(duplicate).keys() - {"default_factory"}:
        object.__delattr__(duplicate, name)
    _spare_duplicates[type(duplicate)] = duplicate
