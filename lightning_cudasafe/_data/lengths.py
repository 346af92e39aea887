"""Read a dataset's length only where that can change nothing: a `__len__` may shuffle, download or count its calls.

Python has no way to ask whether a function has effects, and calling it to find out would cause them. So its code is
read, and in doubt the length is unknown.
"""

import dis
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from .._bundle.containers import stored_attributes
from .._util.bugs import is_users

_READS = {"len", "int", "min", "max", "sum", "shape", "size", "numel", "math", "np", "ceil", "floor", "round", "keys"}
_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_DEREF", "MAKE_FUNCTION"}
_DEEPEST = 8  # wrappers


def known_length(data: Any) -> int | None:
    """Return `len(data)`, or None if it has no length or asking for it may have an effect."""
    with suppress(Exception):  # an iterable dataset has none
        if _only_reads(data, _DEEPEST):
            return len(data)
    return None


def _only_reads(data: object, depth: int) -> bool:
    """Return whether `len(data)` has no effect. A library's `__len__` is trusted if those of the object's parts are."""
    method = getattr(type(data), "__len__", None)
    if not isinstance(method, FunctionType):
        return True
    attributes = getattr(data, "__dict__", {})
    parts: list[object] | None = list(attributes.values())
    if is_users(method.__code__.co_filename):
        parts = None if _writes(method.__code__) else _parts_read(data, set(method.__code__.co_names))
    elif "_IterableDataset_len_called" in attributes and attributes.get("_dataset_kind"):
        was_asked = attributes["_IterableDataset_len_called"] is not None  # a loader remembers being asked
        return was_asked and _only_reads(attributes["dataset"], depth - 1)
    return parts is not None and depth > 0 and all(_only_reads(part, depth - 1) for part in parts)


def _parts_read(data: object, names: set[str]) -> list[object] | None:
    """Return the stored values that the names lead to, as in `self.cfg.n`, or None if a name may run code."""
    parts = []
    owners = [data]
    while owners:
        found = []
        for owner in owners:
            stored = stored_attributes(owner)
            others = names - stored.keys() if owner is data else names - stored.keys() - _READS
            if any(hasattr(type(owner), name) for name in others):  # a method or a property
                return None
            found += [(name, stored[name]) for name in names & stored.keys()]
        names = names - {name for name, _ in found}
        owners = [part for _, part in found]
        parts += owners
    has_function = any(callable(part) and not hasattr(type(part), "__len__") for part in parts)
    return parts if names <= _READS and not has_function else None


@cache
def _writes(code: CodeType) -> bool:
    """Return whether the code may write to anything but its own variables."""
    return any(each.opname in _WRITES for each in dis.get_instructions(code))
