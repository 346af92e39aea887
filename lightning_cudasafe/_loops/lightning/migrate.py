"""Read the loop positions of the first release, which listed the module's changed attributes under `leftovers`."""

from typing import Any

from torch import Tensor, nn

from ..._data.places import read_generator
from ..._record.run_state.changes import MODEL, Kind, Node, Path

_SCALARS = (bool, int, float, str, type(None))


def upgraded_loop_position(loop_position: dict[str, Any], module: nn.Module | None = None) -> dict[str, Any]:
    """A bundle's loop position has only their names, and needs its `module`. A checkpoint's has their values too."""
    if "leftovers" not in loop_position:
        return loop_position
    nodes: dict[Path, Node] = {}
    tensors: dict[Path, Tensor] = {}
    parts = dict(module.named_modules()) if module else {}
    for (prefix, name), on_device, *saved in loop_position["leftovers"]:
        value = saved[0] if saved else getattr(parts.get(prefix), name, NotImplemented)
        generator = saved[1] if saved else read_generator(value)
        way = [step for part in prefix.split(".") if part for step in ((True, "_modules"), (False, part))]
        path = (MODEL, *way, (True, name))
        try:
            nodes[path] = (Kind.GENERATOR, generator) if generator else _node(value, path, on_device, tensors)
        except TypeError:  # that release carried over only plain data
            continue
    others = {key: part for key, part in loop_position.items() if key != "leftovers"}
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
