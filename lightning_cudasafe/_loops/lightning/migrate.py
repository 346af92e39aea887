"""Read the bookmarks of the first release, which listed the module's changed attributes under `leftovers`."""

from typing import Any

from torch import Tensor, nn

from ..._capture.changes import MODEL, Kind, Node, Path
from ..._data.places import read_generator

_SCALARS = (bool, int, float, str, type(None))


def upgraded_bookmark(bookmark: dict[str, Any], module: nn.Module | None = None) -> dict[str, Any]:
    """A bundle's bookmark has only their names, and needs its `module`. A checkpoint's has their values too."""
    if "leftovers" not in bookmark:
        return bookmark
    nodes: dict[Path, Node] = {}
    tensors: dict[Path, Tensor] = {}
    parts = dict(module.named_modules()) if module else {}
    for (prefix, name), on_device, *saved in bookmark["leftovers"]:
        value = saved[0] if saved else getattr(parts.get(prefix), name, NotImplemented)
        generator = saved[1] if saved else read_generator(value)
        way = [step for part in prefix.split(".") if part for step in ((True, "_modules"), (False, part))]
        path = (MODEL, *way, (True, name))
        try:
            nodes[path] = (Kind.GENERATOR, generator) if generator else _node(value, path, on_device, tensors)
        except TypeError:  # that release carried over only plain data
            continue
    others = {key: part for key, part in bookmark.items() if key != "leftovers"}
    return others | {"changes": {"nodes": nodes, "tensors": tensors, "lost": []}}


def _node(value: Any, path: Path, on_device: bool, tensors: dict[Path, Tensor]) -> Node:
    kind = type(value)
    if kind in _SCALARS:
        return Kind.VALUE, value
    if kind is Tensor:
        tensors[path] = value
        return Kind.TENSOR, on_device, None
    if kind not in (list, tuple, dict):
        raise TypeError(kind)
    items = value.items() if kind is dict else enumerate(value)
    parts = {(False, key): _node(part, (*path, (False, key)), on_device, tensors) for key, part in items}
    return Kind.OBJECT, "builtins", kind.__name__, parts, None, None
