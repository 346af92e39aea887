"""Walk a batch of any container types, naming each part by a Python expression such as batch['a'][2].boxes."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

ROOT = "batch"

_MAX_DEPTH = 8  # batches can hold cycles
_ATOMS = (Tensor, np.ndarray, np.generic, str, bytes, int, float, PurePath, Enum, type, ModuleType, nn.Module)


class Child(NamedTuple):
    """A direct part of a container."""

    suffix: str  # what it adds to its parent's path, such as "[2]" or ".boxes"
    key: Any  # its key, index or attribute name
    value: object


def children(node: object) -> list[Child]:
    if node is None or isinstance(node, _ATOMS):
        return []
    if isinstance(node, Mapping):
        return [Child(f"[{key!r}]", key, child) for key, child in node.items()]
    if isinstance(node, (list, tuple)):
        names = getattr(node, "_fields", None)
        return [Child(f".{names[i]}" if names else f"[{i}]", i, child) for i, child in enumerate(node)]
    return [Child(f".{name}", name, getattr(node, name)) for name in _attributes(node) if hasattr(node, name)]


def _attributes(node: Any) -> list[str]:
    if is_dataclass(node):
        return [field.name for field in fields(node)]
    if callable(getattr(type(node), "keys", None)):  # graph batches keep their attributes in a private store
        return [key for key in node.keys() if isinstance(key, str)]  # noqa: SIM118 (not a dict)
    return [*getattr(node, "__dict__", ()), *getattr(node, "__slots__", ())]


def walk(node: object, path: str = ROOT, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of every part of a batch, parents first."""
    yield path, node
    if depth < _MAX_DEPTH:
        for suffix, _, child in children(node):
            yield from walk(child, path + suffix, depth + 1)


def stored_parts(node: Any, path: str = ROOT, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Walk a live batch as `walk` does, but read only what its objects store, since their methods may be lazy."""
    yield path, node
    kind = type(node)
    if depth >= _MAX_DEPTH or issubclass(kind, _ATOMS):
        return
    if issubclass(kind, (list, tuple)):
        names = getattr(kind, "_fields", None)
        items = (list if issubclass(kind, list) else tuple).__iter__(node)
        parts = [(f".{names[i]}" if names else f"[{i}]", child) for i, child in enumerate(items)]
    elif issubclass(kind, Mapping):
        parts = [(f"[{key!r}]", child) for key, child in _stored_items(node)]
    else:
        stored = _stored_items(node) if hasattr(kind, "keys") else _stored(node)
        parts = [(f".{name}", child) for name, child in stored]
    for suffix, child in parts:
        yield from stored_parts(child, path + suffix, depth + 1)


def stored_attributes(node: object) -> dict[str, Any]:
    """Return an object's `__dict__` and slots, without calling any `__getattr__`."""
    kind = type(node)
    found = dict[str, object]()
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            with suppress(AttributeError):  # the slot is empty
                if isinstance(slot, MemberDescriptorType):
                    found[name] = slot.__get__(node)
    return found | (object.__getattribute__(node, "__dict__") if kind.__dictoffset__ else {})


def _stored(node: object) -> list[tuple[object, object]]:
    return [] if type(node).__module__ == "builtins" else list(stored_attributes(node).items())


def _stored_items(node: Any, depth: int = 2) -> list[tuple[object, object]]:
    """Return a mapping's items. One that is no dict keeps them in a dict, perhaps inside another mapping."""
    if issubclass(type(node), dict):
        return list(dict.items(node))
    inner = [part for _, part in _stored(node) if depth and issubclass(type(part), Mapping)]
    return _stored_items(inner[0], depth - 1) if inner else _stored(node)


def copied(batch: Any) -> Any:
    """Return a deep copy of a batch. It shares the handles that cannot be copied, such as a lock or an open file."""
    parts = [part for _, part in walk(batch)]
    copies = dict[int, object]()
    for part in parts:
        if isinstance(part, Tensor) and type(part) is not Tensor and not part.requires_grad:  # `deepcopy` may refuse
            clone = part.detach().clone()
            vars(clone).update(vars(part))
            copies[id(part)] = clone
    try:
        return copy.deepcopy(batch, dict(copies))
    except TypeError:
        return copy.deepcopy(batch, copies | {id(part): part for part in parts if _is_handle(part)})


def _is_handle(part: object) -> bool:
    try:
        copy.copy(part)
    except TypeError:
        return not any(isinstance(each, (Tensor, np.ndarray)) for _, each in walk(part))  # a trial would edit those
    return False


def is_within(path: str, parent: str) -> bool:
    return path == parent or path.startswith((f"{parent}[", f"{parent}."))


def replace_parts(node: Any, parts: Mapping[str, object], path: str = ROOT) -> Any:
    """Put `parts` at their paths. Mutable containers are changed in place."""
    if path in parts:
        return parts[path]
    changed = {
        key: replace_parts(child, parts, path + suffix)
        for suffix, key, child in children(node)
        if any(is_within(part, path + suffix) for part in parts)
    }
    if isinstance(node, tuple):
        items = [changed.get(i, item) for i, item in enumerate(node)]
        return tuple.__new__(type(node), items)
    for key, child in changed.items():
        if isinstance(node, (list, Mapping)) or hasattr(node, "keys"):
            node[key] = child
        else:
            object.__setattr__(node, key, child)  # it may be a frozen dataclass
    return node
