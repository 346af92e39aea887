"""Find which part of each tensor or list in a batch belongs to which sample. It is not always a row along dim 0."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._bundle.containers import is_within, walk
from .._util.memory import is_dense

_LOCATES = re.compile("id|index|offset|pos|start|row|line|shard", re.IGNORECASE)  # such fields are shown first


def leaves_of(batch: object, root: str = "batch") -> dict[str, Tensor]:
    """Return every tensor under `root`, by its path. Numeric arrays appear as tensors over the same memory."""
    leaves = {}
    for path, part in walk(batch):
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf" and min(part.strides, default=0) >= 0:
            part = torch.from_numpy(part)
        if isinstance(part, Tensor) and is_dense(part) and is_within(path, root):
            leaves[path] = part.detach()
    return leaves


def is_same_batch(first: object, second: object) -> bool:
    def values(batch: object) -> Mapping[str, object]:
        return {path: part for path, part in walk(batch) if isinstance(part, (int, float, str))} | leaves_of(batch)

    ours = values(first)
    theirs = values(second)
    return ours.keys() == theirs.keys() and all(is_equal(part, theirs[path]) for path, part in ours.items())


def is_equal(first: object, second: object) -> bool:
    """Compare two tensors or plain values, with NaN equal to NaN."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and bool(first == second or (first != first and second != second))
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first != first) & (second != second)).all())


@dataclass(frozen=True)
class Collated:
    """One loader's part of a recorded batch, with what is known of how it was collated."""

    batch: Any
    root: str
    size: int | None
    default_collate: bool
    axes: Mapping[str, int] | None = None  # from `axes_of`, if single items could be collated

    @property
    def leaves(self) -> dict[str, Tensor]:
        return leaves_of(self.batch, self.root)


class ListItem(NamedTuple):
    """One sample's item in a list that has an item for each."""

    list_path: str
    sample: int


@dataclass(frozen=True)
class Layout:
    """Which parts of one loader's batch belong to which sample."""

    batch: Any
    size: int
    assumed: bool  # nothing but the shapes says how many samples there are
    leaves: dict[str, Tensor]
    rows: dict[str, int] = field(default_factory=dict)  # tensors with a slice for each sample, and its axis
    lists: list[str] = field(default_factory=list)  # with one item per sample

    def item_holding(self, path: str) -> ListItem | None:
        """Return the list of samples that `path` lies in, and the sample's position there."""
        name = next((name for name in self.lists if path.startswith(f"{name}[")), None)
        return None if name is None else ListItem(name, int(path[len(name) + 1 :].partition("]")[0]))

    def samples_in(self, path: str, mask: Tensor) -> set[int] | None:
        """Return the samples that the masked elements belong to, or None if the tensor has no rows."""
        if (item := self.item_holding(path)) is not None:
            return {item.sample}
        return set(mask.nonzero()[:, self.rows[path]].tolist()) if path in self.rows else None

    def field_of(self, path: str) -> str:
        """Return the path with `*` for the sample's position, so that it is the same for every sample."""
        item = self.item_holding(path)
        return path if item is None else path.replace(f"{item.list_path}[{item.sample}]", f"{item.list_path}[*]", 1)

    def parts(self, sample: int) -> dict[str, Any]:
        """Return the sample's tensors, numbers and strings, by their paths."""
        found: dict[str, Any] = {}
        for path, axis in self.rows.items():
            leaf = self.leaves.get(path)
            if leaf is not None and leaf.dim() > axis and leaf.shape[axis] > sample:
                found[path] = leaf.narrow(axis, sample, 1)
        everything = dict(walk(self.batch)) if self.lists else {}
        for name in self.lists:
            if len(everything.get(name, ())) <= sample:
                continue
            for path, part in walk(everything[name][sample], f"{name}[{sample}]"):
                if path in self.leaves or isinstance(part, (str, PurePath, int, float, np.number)):
                    found[path] = self.leaves.get(path, part)
        return found

    def labels(self, sample: int, at_fault: Collection[str] = (), with_integers: bool = False) -> dict[str, str]:
        """Return the sample's strings, such as a file name. Without a dataset index, integers help to find it too."""
        found = {}
        for path, part in self.parts(sample).items():
            part = part.item() if isinstance(part, (Tensor, np.number)) and np.prod(part.shape) == 1 else part
            if isinstance(part, (str, PurePath)) or (with_integers and type(part) is int and path not in at_fault):
                found[_field_name(path if path in self.rows else path.removesuffix(f"[{sample}]"))] = str(part)
        return dict(sorted(found.items(), key=lambda field: with_integers and not _LOCATES.search(field[0])))

    def of_one(self, batch: object) -> "Layout":
        """Return the layout of a batch that the same collate function made of a single item."""
        return replace(self, batch=batch, size=1, leaves=leaves_of(batch))


def _field_name(path: str) -> str:
    return path.rpartition("['")[2][:-2] if path.endswith("']") else path.removeprefix("batch.")


def axes_of(whole: object, alone: Sequence[object], root: str) -> dict[str, int]:
    """Find the axis of each tensor and list that has a row for each item.

    `alone` holds batches of one item each. The axis is the first that has size 1 in all of them, and more in `whole`.
    """

    def shapes(batch: object) -> dict[str, Sequence[int]]:
        lists = {path: [len(part)] for path, part in walk(batch) if _is_sequence(part) and is_within(path, root)}
        return lists | {path: leaf.shape for path, leaf in leaves_of(batch, root).items()}

    singles = [shapes(batch) for batch in alone]
    axes = dict[str, int]()
    for path, shape in shapes(whole).items():
        for axis, size in enumerate(shape):
            if size > 1 and all(list(single.get(path, ())[axis : axis + 1]) == [1] for single in singles):
                axes.setdefault(path, axis)
    return axes


def find_layout(collated: Collated, peers: Sequence[Collated]) -> Layout | None:
    """Work out which parts of the batch belong to which sample.

    `peers` are other batches of the same loader. A pattern must hold in them too, or it is chance.
    """
    size = _size(collated)
    if size is None:
        return None
    others = [(peer.leaves, count) for peer, count in zip(peers, map(_size, peers), strict=True) if count]
    leaves = collated.leaves
    is_known = collated.default_collate or collated.axes is not None
    is_assumed = size != collated.size and not is_known
    layout = Layout(collated.batch, size, is_assumed, leaves, lists=_lists(collated, size))
    for path, leaf in leaves.items():
        if collated.axes is not None:
            possible = [collated.axes[path]] if path in collated.axes else []
        else:
            possible = [0] if collated.default_collate or collated.size is None else list(range(leaf.dim()))
        sizes = [(leaf, size), *((peer[path], count) for peer, count in others if path in peer)]
        axes = [axis for axis in possible if all(each.shape[axis : axis + 1] == (count,) for each, count in sizes)]
        is_unambiguous = len(axes) == 1 or size == 1  # a square tensor may have time first
        if axes and is_unambiguous and layout.item_holding(path) is None:
            layout.rows[path] = axes[0]
    return layout if layout.rows or layout.lists else None


def _size(collated: Collated) -> int | None:
    """Return the number of samples in the batch, if that can be told."""
    tensors = {path: leaf for path, leaf in collated.leaves.items() if leaf.dim()}
    if collated.default_collate and tensors:
        return len(next(iter(tensors.values())))
    lengths = {path: len(part) for path, part in walk(collated.batch) if _is_sequence(part)}
    if collated.axes is not None:
        sizes = {
            tensors[path].shape[axis] if path in tensors else lengths.get(path) for path, axis in collated.axes.items()
        }
        if collated.size in sizes:
            return collated.size
        return sizes.pop() if len(sizes) == 1 else None
    if collated.size in (*lengths.values(), *(size for leaf in tensors.values() for size in leaf.shape[:2])):
        return collated.size
    common = {len(leaf) for leaf in tensors.values()}  # more rows than items are tokens or nodes, not samples
    return common.pop() if len(common) == 1 and (collated.size is None or max(common) < collated.size) else None


def _is_sequence(part: object) -> bool:
    strings = isinstance(part, np.ndarray) and part.ndim == 1 and part.dtype.kind in "UO"
    return strings or (isinstance(part, (list, tuple)) and not hasattr(part, "_fields"))


def _lists(collated: Collated, size: int) -> list[str]:
    """Return the paths of the lists that have one item for each sample."""
    lists: list[str] = []
    leaves = collated.leaves
    for path, part in walk(collated.batch):
        if not (_is_sequence(part) and len(part) == size and is_within(path, collated.root)):
            continue
        # A pair (x, y) in a batch of two is a list of fields, not of samples.
        stacked = [size in leaf.shape[:1] for name, leaf in leaves.items() if is_within(name, path)]
        has_fields = bool(stacked) and all(stacked)
        has_fields |= path == collated.root and any(_is_sequence(item) and len(item) == size for item in part)
        is_of_samples = not has_fields if collated.axes is None else path in collated.axes
        if is_of_samples and not any(is_within(path, outer) for outer in lists):
            lists.append(path)
    return lists
