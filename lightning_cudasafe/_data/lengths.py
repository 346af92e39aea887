"""Read a dataset's length only where that can change nothing: a `__len__` may shuffle, download or count its calls."""

import dis
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from .._util.bugs import is_users

_READS = {"len", "int", "min", "max", "sum", "shape", "size", "numel", "math", "np", "ceil", "floor", "round", "keys"}
_DEEPEST = 8  # wrappers


def known_length(data: Any) -> int | None:
    with suppress(Exception):  # an iterable dataset has none
        if _only_reads(data, _DEEPEST):
            return len(data)
    return None


def _only_reads(data: Any, depth: int) -> bool:
    """A library's `__len__` is trusted, as far as those of the object's parts can be."""
    method = getattr(type(data), "__len__", None)
    if not isinstance(method, FunctionType):
        return True
    parts = dict(getattr(data, "__dict__", {}))
    if is_users(method.__code__.co_filename):
        names = _names_read(method.__code__)
        if names is None or not all(
            name in parts or (name in _READS and not hasattr(type(data), name)) for name in names
        ):
            return False
        parts = {name: parts[name] for name in names & parts.keys()}
    elif "_IterableDataset_len_called" in parts and parts.get("_dataset_kind"):  # a loader remembers being asked
        return parts["_IterableDataset_len_called"] is not None and _only_reads(parts["dataset"], depth - 1)
    return depth > 0 and all(_only_reads(part, depth - 1) for part in parts.values())


@cache
def _names_read(code: CodeType) -> frozenset[str] | None:
    """None if it writes to anything but its own variables."""
    writes = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_DEREF", "MAKE_FUNCTION")
    return None if any(each.opname in writes for each in dis.get_instructions(code)) else frozenset(code.co_names)
