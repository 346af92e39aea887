"""Read what only the bundles and checkpoints of older releases hold. Importing this imports no torch."""

import json
import pathlib
from typing import TYPE_CHECKING, Any

from .._util.bugs import DEMO, PACKAGE
from .manifest import COLLATION, BundleError
from .run_state import MODEL, Kind, LoopPosition, Node, Path

if TYPE_CHECKING:
    from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None))

# The classes of ours that older pickles name, each with its present module and name.
_MOVED = {
    f"{PACKAGE}._capture.recording.Options": (f"{PACKAGE}._record.recent", "Options"),
    f"{PACKAGE}._run.AttachedCallback": (f"{PACKAGE}.callback", "_AttachedCallback"),
    f"{PACKAGE}._investigate.bisect.recorder.RecordEpochs": (f"{PACKAGE}._loops.lightning.epoch", "RecordEpochs"),
    f"{PACKAGE}._demo.Segmenter": (DEMO, "Segmenter"),
}


def present_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and name under which this release has a global that a pickle names."""
    return _MOVED.get(f"{module}.{name}", (module, name))


def read_collation(folder: pathlib.Path) -> list[dict[str, Any]]:
    """Return what a bundle from before items were saved knows of custom collate functions. Others have nothing."""
    try:
        return list(json.loads((folder / COLLATION).read_bytes()))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(f"{folder / COLLATION} cannot be read ({error}). Copy the bundle again.") from error


def upgraded_loop_position(loop_position: Any, module: "nn.Module | None" = None) -> LoopPosition:
    """Return a Lightning loop position in the present form.

    The first release listed the module's changed attributes under `leftovers`. A bundle has only their names, and needs
    `module` for their values. A checkpoint has the values too.
    """
    from .._util.generators import read_generator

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
    upgraded = loop_position | {"changes": {"nodes": nodes, "tensors": tensors, "lost": []}}
    del upgraded["leftovers"]
    return upgraded


def _node(value: Any, path: Path, on_device: bool, tensors: dict[Path, "Tensor"]) -> Node:
    """Return the node for a value of plain data, and add its tensors to `tensors`. Other values raise TypeError."""
    from torch import Tensor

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
