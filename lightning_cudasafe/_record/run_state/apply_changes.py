"""Put back what `changes.py` has saved. It works in place where it can, since other objects may hold the same one."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from operator import attrgetter
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._bundle.run_state import Kind, Node, Path, PathStep
from ..._util.generators import new_generator, set_generator
from ..._util.secrets import is_withheld
from .changes import FACTORIES, SEQUENCES, base_among, can_be_rebuilt, parts_of
from .owners import Owners

_ABSENT: Any = object()


@torch.no_grad()
def apply_changes(
    nodes: Mapping[Path, Node], tensors: Mapping[Path, Tensor], owners: Owners, device: torch.device
) -> None:
    """Put the saved changes into the owners. A change to something that the script has since lost is passed over."""
    applying = _Applying(tensors, owners, device)
    for path, node in nodes.items():
        old = applying.find(path)
        has_place = applying.find(path[:-1]) is not _ABSENT if len(path) > 1 else owners.variable(path[0])
        if old is _ABSENT and not has_place:
            continue
        new = applying.value(old, node, path)
        if new is not old:
            applying.put(path, new)


class _Applying:
    """One pass over the saved nodes.

    It keeps the objects that it has made by their paths, so that a link can lead to one that is not yet in place.
    """

    def __init__(self, tensors: Mapping[Path, Tensor], owners: Owners, device: torch.device) -> None:
        self._tensors = tensors
        self._owners = owners
        self._device = device
        self._filled: set[int] = set()
        roots = owners.managed | owners.values()
        self._objects: dict[Path, Any] = {(name,): root for name, root in roots.items()}

    def find(self, path: Path) -> Any:
        if path in self._objects or len(path) <= 1:
            return self._objects.get(path, _ABSENT)
        owner = self.find(path[:-1])
        if isinstance(owner, nn.Module) and path[-1][1] in owner._buffers:  # the first release named buffers so
            return owner._buffers[path[-1][1]]
        return _ABSENT if owner is _ABSENT else parts_of(owner).get(self._step(path[-1]), _ABSENT)

    def put(self, path: Path, value: object) -> None:
        if value is _ABSENT:
            return
        if len(path) > 1:
            _set(self.find(path[:-1]), path[-1], value)
        elif variable := self._owners.variable(path[0]):
            names, name = variable
            names[name] = value

    def value(self, old: Any, node: Node, path: Path) -> Any:
        """Return what takes the place of `old`, which may be that object itself, changed in place."""
        kind, *details = node
        if kind == Kind.KEPT:
            return old
        if kind == Kind.VALUE:
            return old if is_withheld(details[0]) else details[0]
        if kind == Kind.LINK:
            target = self.find(details[0])
            return old if target is _ABSENT else target
        if kind == Kind.WEIGHT:
            return old.requires_grad_(details[0]) if isinstance(old, Tensor) and old.is_leaf else old
        if kind == Kind.ANNOTATED:
            return self._object(self.value(old, details[0], path), path, details[1])
        if kind == Kind.MEMBER:
            members = _class(*details[:2])
            return members[details[2]] if members and issubclass(members, Enum) else old
        if kind == Kind.OBJECT:
            new = self._object(old, path, node)
        elif kind == Kind.GENERATOR:
            new = new_generator(details[0]) if old is None or old is _ABSENT else old
            set_generator(new, details[0])
        elif path not in self._tensors:  # it was too large for this rank to write, and no other rank has it
            return old
        elif kind == Kind.TENSOR:
            new = self._tensor(old, self._tensors[path], *details)
        else:
            new = _array(old, self._tensors[path], *details)
        self._objects[path] = new
        return new

    def _tensor(self, old: Any, saved: Tensor, on_device: bool, requires_grad: bool | None) -> Tensor:
        if _can_take(old, saved, on_device) and id(old) not in self._filled:
            self._filled.add(id(old))  # two attributes may begin with one tensor, and part later
            filled = old.copy_(saved)
            return filled if requires_grad is None else filled.requires_grad_(requires_grad)
        new = saved.detach().to(self._device if on_device else "cpu", copy=True)
        return new if requires_grad is None else nn.Parameter(new, requires_grad)

    def _object(self, old: Any, path: Path, node: Node) -> Any:
        _, module, name, parts, gone, option = node
        is_same_kind = type(old).__qualname__ == name
        kind = type(old) if is_same_kind else _class(module, name)
        if kind is None or not (is_same_kind or gone is None):
            return old
        base = base_among(kind, SEQUENCES)
        before = parts_of(old) if is_same_kind else {}
        new = old if is_same_kind or base in (tuple, frozenset) else _blank(kind, option)
        self._objects[path] = new
        values = {self._step(step): self._part(before, step, part, path) for step, part in parts.items()}
        if not is_same_kind and any(value is _ABSENT for value in values.values()):
            return old  # half an object would be worse than none
        after = values if gone is None else before | values
        items = [value for (is_attribute, _), value in after.items() if not is_attribute and value is not _ABSENT]
        if base in (tuple, frozenset):
            return base.__new__(kind, items)
        if base:
            base.clear(new)
            fill = base.update if base is set else base.extend
            fill(new, items)
        else:
            if gone is None:  # a whole dict has only the saved keys
                gone = [(is_attribute, key) for is_attribute, key in before if not is_attribute]
                gone = [step for step in gone if step not in values]
            for step in gone:
                _remove(new, self._step(step))
        for (is_attribute, key), value in values.items():
            if is_attribute or not base:
                _set(new, (is_attribute, key), value)
        return new

    def _part(self, before: dict[PathStep, Any], step: PathStep, node: Node, path: Path) -> object:
        return self.value(before.get(self._step(step), _ABSENT), node, (*path, step))

    def _step(self, step: PathStep) -> PathStep:
        """Return the step, with a key that is a link replaced by the object that it leads to."""
        is_attribute, key = step
        is_link = type(key) is tuple and key[:1] == (Kind.LINK,)
        return is_attribute, self.find(key[1]) if is_link else key


def _can_take(old: object, saved: Tensor, on_device: bool) -> bool:
    """Whether the saved values can be copied into `old` in place."""
    if not isinstance(old, Tensor):
        return False
    is_alike = old.shape == saved.shape and old.dtype == saved.dtype and old.is_cpu != on_device
    return is_alike and old.is_contiguous() and old.is_leaf and not old.is_inference()


def _class(module: str, name: str) -> Any:
    """Return the class of that name, or None if it is not imported or must not be made.

    Loading a checkpoint imports nothing, and makes nothing that would run code as it is freed.
    """
    try:
        kind = attrgetter(name)(sys.modules[module.replace("__mp_main__", "__main__")])
    except (KeyError, AttributeError):
        return None
    is_inert = isinstance(kind, type) and not hasattr(kind, "__del__")
    return kind if is_inert and (issubclass(kind, Enum) or can_be_rebuilt(kind)) else None


def _blank(kind: Any, option: Any) -> Any:
    """Make an empty instance without running the user's `__new__` or `__init__`."""
    if kind is deque:
        return deque(maxlen=option)
    if kind is defaultdict:
        return defaultdict(FACTORIES.get(option))
    native = next(base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))
    blank = native.__new__(kind)
    if issubclass(kind, nn.Module):
        nn.Module.__init__(blank)
    return blank


def _array(old: object, data: Tensor, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> object:
    saved = np.frombuffer(data.cpu().numpy().tobytes(), dtype).reshape(shape)
    if isinstance(old, np.ndarray) and (old.shape, old.dtype) == (saved.shape, saved.dtype) and old.flags.writeable:
        old[...] = saved
        return old
    return saved[()] if is_scalar else saved.copy()


def _set(owner: Any, step: PathStep, value: Any) -> None:
    """Set a part as it was read, which is without the owner's `__setattr__` or `__setitem__`."""
    is_attribute, key = step
    if value is _ABSENT or key is _ABSENT:
        return
    if not is_attribute:
        (OrderedDict if isinstance(owner, OrderedDict) else dict).__setitem__(owner, key, value)
    elif isinstance(owner, nn.Module) and key in vars(owner).get("_buffers", ()):
        owner._buffers[key] = value
    elif isinstance(getattr(type(owner), key, None), MemberDescriptorType):
        object.__setattr__(owner, key, value)
    else:
        object.__getattribute__(owner, "__dict__")[key] = value


def _remove(owner: Any, step: PathStep) -> None:
    is_attribute, key = step
    if is_attribute:
        getattr(owner, "__dict__", {}).pop(key, None)
    else:
        (OrderedDict if isinstance(owner, OrderedDict) else dict).pop(owner, key, None)
