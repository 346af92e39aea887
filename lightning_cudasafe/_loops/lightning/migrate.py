"""Read the loop positions of the first release, which listed the module's changed attributes under `leftovers`.

This needs `_record` and `_data`, so it cannot be in `_bundle/migrate.py`.
"""

from typing import Any

from torch import Tensor, nn

from ..._data.places import read_generator
from ..._record.run_state.changes import MODEL, Kind, Node, Path

_SCALARS = (bool, int, float, str, type(None))


def upgraded_loop_position(loop_position: dict[str, Any], module: nn.Module | None = None) -> dict[str, Any]:
    """Return a loop position in the present form.

    An old one in a bundle has only the attributes' names, and needs `module` for their values. One in a checkpoint has
    the values too.
    """
    if "leftovers" not in loop_position:
        return loop_position
    nodes: dict[Path, Node] = {}
    tensors: dict[Path, Tensor] = {}
    parts = dict(module.named_modules()) if module else {}
    for (prefix, name), on_device, *saved in loop_position["leftovers"]:
        value = saved[0] if saved else getattr(parts.get(prefix), name, NotImplemented)
        generator = saved[1] if saved else read_generator(value)
        path: Path = (MODEL,)
        for submodule in filter(None, prefix.split(".")):
            path += ((True, "_modules"), (False, submodule))
        path += ((True, name),)
        try:
            nodes[path] = (Kind.GENERATOR, generator) if generator else _node(value, path, on_device, tensors)
        except TypeError:  # that release carried over only plain data
            continue
    others = {key: part for key, part in loop_position.items() if key != "leftovers"}
    return others | {"changes": {"nodes": nodes, "tensors": tensors, "lost": []}}


def _node(value: Any, path: Path, on_device: bool, tensors: dict[Path, Tensor]) -> Node:
    """Return the node for a value of plain data, and add its tensors to `tensors`. Other values raise TypeError."""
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
