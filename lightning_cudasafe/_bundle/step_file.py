"""Lay out a step's file. This runs before every step, so the commonest batches skip the general pickler."""

import pickle
from typing import Any

import torch
from torch import Tensor

from .._base.memory import MEMORY, Buffer
from .containers import ROOT, walk
from .pickling import Pickled, take_apart
from .tensorfile import DTYPES, arrange

Moment = tuple[dict[str, Any], bytes]  # the random states before a step, and the module's pickled attributes

_SCALARS = frozenset((str, int, float, bool, bytes, type(None)))
_KEYS = frozenset((str, int))


class _NotPlain(Exception):
    pass


def take_step_apart(batch: Any, moment: Moment) -> Pickled:
    names = {id(part): path for path, part in walk(batch) if isinstance(part, Tensor)}
    return take_apart({"batch": batch, "rng": moment[0], "settings": moment[1]}, names)


def plain_step(batch: Any, moment: Moment) -> list[Buffer] | None:
    """The whole file, if the batch is lists, tuples and dicts of scalars and of ordinary host tensors.

    The buffers are views of the tensors, and do not keep them alive.
    """
    layout: list[Any] = []
    views: dict[int, memoryview] = {}
    try:
        outline = _outline(batch, ROOT, layout, views)
    except (_NotPlain, RecursionError):
        return None
    structure = pickle.dumps({"outline": outline, "rng": moment[0], "settings": moment[1]}, 5)
    header, order = arrange(tuple(layout), len(structure))
    return [header, *map([*views.values()].__getitem__, order), structure]


def _outline(node: Any, path: str, layout: list[Any], views: dict[int, memoryview]) -> Any:
    """`node` with None for each tensor."""
    kind = type(node)
    if kind is Tensor:
        is_ordinary = node.is_cpu and node.layout is torch.strided and not node.is_nested and node.is_contiguous()
        if not is_ordinary or (dtype := node.dtype) not in DTYPES or node.requires_grad or node.is_neg():
            raise _NotPlain
        if not (address := node.data_ptr()) or address in views or node.__dict__:  # ties and attributes must be kept
            raise _NotPlain
        layout.append((path, dtype, node.shape))
        views[address] = MEMORY[address : address + node.nbytes]
        return None
    if kind is list or kind is tuple:
        if node and type(node[0]) in _SCALARS and _SCALARS.issuperset(map(type, node)):
            return node
        parts = [_outline(child, f"{path}[{at}]", layout, views) for at, child in enumerate(node)]
        return parts if kind is list else tuple(parts)
    if kind is dict and _KEYS.issuperset(map(type, node)):
        return {key: _outline(child, f"{path}[{key!r}]", layout, views) for key, child in node.items()}
    if kind in _SCALARS:
        return node
    raise _NotPlain
