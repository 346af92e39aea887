"""Lay out a step's file. This runs before every step, so the commonest batches skip the general pickler."""

import copyreg
import pickle
from collections import UserDict
from dataclasses import is_dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._util.bugs import is_users
from .._util.memory import MEMORY, Buffer, Call
from . import revive
from .containers import ROOT, stored_parts
from .pickling import Pickled, take_apart
from .tensorfile import DTYPES, arrange

Moment = tuple[dict[str, Any], bytes]  # the random states before a step, and the module's pickled attributes
Found = dict[int, tuple[Any, memoryview, Tensor]]  # by address: a tensor's entry in the header, its bytes, and itself

_SCALARS = frozenset((str, int, float, bool, bytes, type(None)))
_KEYS = frozenset((str, int))
_BUILD = copyreg._reconstructor  # type: ignore[attr-defined]  # pickle's own way to make an instance without __init__


class _NotPlain(Exception):
    """The batch needs the general pickler."""


def take_step_apart(batch: Any, moment: Moment) -> Pickled:
    names = {id(part): path for path, part in stored_parts(batch) if issubclass(type(part), Tensor)}
    return take_apart({"batch": batch, "rng": moment[0], "settings": moment[1]}, names)


def plain_step(batch: Any, moment: Moment, found: Found) -> list[Buffer] | None:
    """Return the pieces of a step's file, or None if the batch needs the general pickler.

    The pieces are views of the batch's memory. `found` is filled with its tensors, and must outlive the views.
    """
    try:
        outline = _outline(batch, ROOT, found, is_filled=True)
        structure = pickle.dumps({"outline": outline, "rng": moment[0], "settings": moment[1]}, 5)
    except Exception:  # _NotPlain, or what the batch's own __getstate__ raised
        return None
    layout, views, _ = zip(*found.values(), strict=True) if found else ((), (), ())
    header, order = arrange(layout, len(structure))
    return [header, *map(views.__getitem__, order), structure]


def _outline(node: Any, path: str, found: Found, is_filled: bool = False) -> Any:
    """Return what is pickled in place of a part of the batch, and add its tensors to `found`.

    With `is_filled`, only lists, tuples and dicts lead to the part, so loading can put a tensor back by its path.
    """
    kind: Any = type(node)
    if kind is Tensor:
        is_ordinary = node.is_cpu and node.layout is torch.strided and not node.is_nested and node.is_contiguous()
        if not is_ordinary or (dtype := node.dtype) not in DTYPES or node.requires_grad or node.is_neg():
            raise _NotPlain
        if not (address := node.data_ptr()) or address in found or node.__dict__:  # ties and attributes must be kept
            raise _NotPlain
        found[address] = (entry := (path, dtype, node.shape)), MEMORY[address : address + node.nbytes], node
        return None if is_filled else _tensor(entry)
    if kind is list or kind is tuple:
        if node and type(node[0]) in _SCALARS and _SCALARS.issuperset(map(type, node)):
            return node
        return kind([_outline(child, item_path(path, at), found, is_filled) for at, child in enumerate(node)])
    if kind is dict and _KEYS.issuperset(map(type, node)):
        return {key: _outline(child, item_path(path, key), found, is_filled) for key, child in node.items()}
    if kind in _SCALARS or kind.__module__ == "tokenizers":  # a BatchEncoding's Encodings pickle themselves
        return node
    saved = _container(kind)
    if isinstance(node, tuple) and not getattr(node, "__dict__", None):
        parts = [_outline(child, f"{path}.{name}", found) for name, child in zip(kind._fields, node)]  # noqa: B905
        return Call(_BUILD, (saved, tuple, parts))
    if type(state := node.__getstate__()) is not dict or isinstance(node, (tuple, list, dict)):
        raise _NotPlain
    own = "data" if isinstance(node, UserDict) else None  # its items are named as the mapping's own
    named = {name: _outline(part, path if name == own else f"{path}.{name}", found) for name, part in state.items()}
    return Call(_BUILD, (saved, object, None), named)


@lru_cache(4096)
def item_path(path: str, key: int | str) -> str:
    """Return the path of a container's item. Each step needs the same ones, and looking one up is quicker."""
    return f"{path}[{key!r}]"


@lru_cache(4096)
def _tensor(entry: tuple[str, torch.dtype, torch.Size]) -> Call:
    name, dtype, shape = entry
    return Call(
        pickle.loads, (pickle.dumps(Call(revive.tensor, (name, dtype, (*shape,), None, False, Tensor, False))),)
    )


@lru_cache(256)
def _container(kind: type) -> Call:
    """Pickle the class of a named tuple, dataclass or UserDict that has no reducer of its own.

    The result is cached, so a class from the script is saved as it was at its first use.
    """
    is_known = (
        is_dataclass(kind) or issubclass(kind, UserDict) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )
    if not is_known or kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        raise _NotPlain
    if isinstance(kind.__getstate__, FunctionType) and is_users(kind.__getstate__.__code__.co_filename):
        raise _NotPlain  # it may change the batch
    if (pickled := take_apart(kind, {})).tensors:
        raise _NotPlain
    return Call(pickle.loads, (pickled.structure,))
