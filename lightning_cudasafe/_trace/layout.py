"""Which elements of a batch belong to which sample. Dimension 0 is not always the answer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.memory import is_dense
from .._bundle.containers import is_within, walk


def leaves_of(batch: Any) -> dict[str, Tensor]:
    """Every tensor by its path. Numeric arrays appear as tensors over the same memory."""
    leaves = {}
    for path, part in walk(batch):
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf" and min(part.strides, default=0) >= 0:
            part = torch.from_numpy(part)
        if isinstance(part, Tensor) and is_dense(part):
            leaves[path] = part.detach()
    return leaves


@dataclass(frozen=True)
class Collated:
    """One loader's share of a recorded batch, with what is known of how it was put together."""

    batch: Any
    root: str
    size: int | None
    default_collate: bool
    axes: Mapping[str, int]  # that were seen to move with the samples

    @property
    def leaves(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in leaves_of(self.batch).items() if is_within(path, self.root)}


@dataclass(frozen=True)
class Rows:
    """A tensor whose slices along `axis` each belong to one sample."""

    axis: int
    owners: Tensor
    owner_column: bool = False  # column 0 holds the owner, as in many detectors' targets
    nodes: Tensor | None = None  # for a graph's edge list: the owner of each node

    def of(self, sample: int) -> Tensor:
        return (self.owners == sample).nonzero().flatten()


@dataclass(frozen=True)
class Layout:
    """Which parts of one loader's batch are whose."""

    batch: Any
    size: int
    assumed: bool  # nothing but the shapes says how many samples there are
    leaves: dict[str, Tensor]
    rows: dict[str, Rows] = field(default_factory=dict)
    lists: list[str] = field(default_factory=list)  # with one item per sample

    def item_holding(self, path: str) -> tuple[str, int] | None:
        name = next((name for name in self.lists if path.startswith(f"{name}[")), None)
        return None if name is None else (name, int(path[len(name) + 1 :].partition("]")[0]))

    def samples_in(self, path: str, mask: Tensor) -> set[int] | None:
        if (item := self.item_holding(path)) is not None:
            return {item[1]}
        if (rows := self.rows.get(path)) is None:
            return None
        return set(rows.owners[mask.nonzero()[:, rows.axis]].tolist())

    def values(self, path: str, samples: Sequence[int]) -> Tensor:
        """What these samples hold in the field that `path` names, flattened."""
        if (item := self.item_holding(path)) is not None:
            paths = [path.replace(f"{item[0]}[{item[1]}]", f"{item[0]}[{sample}]", 1) for sample in samples]
            return torch.cat([torch.zeros(0), *(self.leaves[p].flatten() for p in paths if p in self.leaves)])
        rows = self.rows[path]
        chosen = torch.isin(rows.owners, torch.tensor(samples, dtype=torch.long)).nonzero().flatten()
        return self.leaves[path].index_select(rows.axis, chosen).flatten()

    def fields_of(self, samples: Sequence[int]) -> list[str]:
        numbers = [path for path, part in walk(self.batch) if isinstance(part, (int, float, np.number))]
        held = [path for path in (*self.leaves, *numbers) if (item := self.item_holding(path)) and item[1] in samples]
        return [*self.rows, *held]

    def labels(self, sample: int) -> dict[str, str]:
        """The sample's own strings, such as an id or a path."""
        parts, found = dict(walk(self.batch)), {}
        for name in self.lists:
            item = f"{name}[{sample}]"
            for path, part in walk(parts[name][sample], item):
                if isinstance(part, (str, PurePath)):
                    found[_field_name(name if path == item else path)] = str(part)
        return found


def _field_name(path: str) -> str:
    return path.rpartition("['")[2][:-2] if path.endswith("']") else path.removeprefix("batch.")


def find_layout(collated: Collated, peers: Sequence[Collated]) -> Layout | None:
    """`peers` are other batches of the same loader. A pattern must hold in them too, or it is chance."""
    size = _size(collated)
    if size is None:
        return None
    others = [(peer.leaves, peer_size) for peer in peers if (peer_size := _size(peer))]
    leaves = collated.leaves
    lists = _sample_lists(collated, size, leaves)
    layout = Layout(collated.batch, size, size != collated.size and not collated.default_collate, leaves, {}, lists)
    loose = {path: leaf for path, leaf in leaves.items() if leaf.dim() and layout.item_holding(path) is None}
    for path, leaf in loose.items():
        known = 0 if collated.default_collate else collated.axes.get(path)
        for axis in range(leaf.dim()) if known is None else [known]:
            sizes = [(leaf, size), *((peer[path], count) for peer, count in others if path in peer)]
            if all(tensor.dim() > axis and tensor.shape[axis] == count for tensor, count in sizes):
                layout.rows[path] = Rows(axis, torch.arange(size))
                break
    for path in [path for path in loose if path not in layout.rows]:
        for guide, rows in _ragged_rows(path, loose, size).items():
            if all(path not in peer or guide in _ragged_rows(path, peer, count) for peer, count in others):
                layout.rows[path] = rows
                if guide != path:
                    layout.rows.pop(guide, None)  # it describes shapes, which a substitution keeps
                break
    return layout if layout.rows or layout.lists else None


def _size(collated: Collated) -> int | None:
    tensors = {path: leaf for path, leaf in collated.leaves.items() if leaf.dim()}
    if collated.default_collate and tensors:
        return len(next(iter(tensors.values())))
    lengths = [len(part) for path, part in walk(collated.batch) if _is_sequence(part) and path != collated.root]
    moved = [leaf.shape[collated.axes[path]] for path, leaf in tensors.items() if path in collated.axes]
    seen = moved or [size for leaf in tensors.values() for size in leaf.shape[:2]]
    whole = dict(walk(collated.batch))[collated.root]
    if (size := collated.size) is not None:
        if size in (*seen, *lengths) or (_is_sequence(whole) and len(whole) == size):
            return size
        if any(_ragged_rows(path, tensors, size) for path in tensors):
            return size
    common = Counter(moved or [len(leaf) for leaf in tensors.values()])
    return next(iter(common)) if len(common) == 1 else None


def _is_sequence(part: Any) -> bool:
    strings = isinstance(part, np.ndarray) and part.ndim == 1 and part.dtype.kind in "UO"
    return strings or (isinstance(part, (list, tuple)) and not hasattr(part, "_fields"))


def _sample_lists(collated: Collated, size: int, leaves: dict[str, Tensor]) -> list[str]:
    lists: list[str] = []
    for path, part in walk(collated.batch):
        if not (_is_sequence(part) and len(part) == size and is_within(path, collated.root)):
            continue
        inside = {name: leaf for name, leaf in leaves.items() if is_within(name, path)}
        # A pair (x, y) in a batch of two is a list of fields, not of samples.
        stacked = [name in collated.axes or size in leaf.shape[:1] for name, leaf in inside.items()]
        has_fields = any(name in collated.axes for name in inside) or (bool(stacked) and all(stacked))
        if path == collated.root and any(_is_sequence(item) and len(item) == size for item in part):
            has_fields = True
        if not any(is_within(path, outer) for outer in lists) and (path in collated.axes or not has_fields):
            lists.append(path)
    return lists


def _ragged_rows(path: str, leaves: Mapping[str, Tensor], size: int) -> dict[str, Rows]:
    """For samples joined end to end: each tensor that could say whose the rows are, and what it says."""
    leaf, found = leaves[path], {}
    if not leaf.dim():
        return {}
    # The weakest evidence last: any labels that count up, such as 0, 1, 2, 3, also read as where samples start.
    for name, guide in sorted(leaves.items(), key=lambda item: (item[1].shape == (size,), _sum(item[1]) != len(leaf))):
        is_integers = guide.dim() == 1 and not guide.is_floating_point() and guide.dtype != torch.bool
        if name != path and is_integers and (owners := _owners(guide.long(), len(leaf), size)) is not None:
            found[name] = Rows(0, owners)
    if leaf.dim() == 2 and leaf.shape[1] > 1 and _is_owner_vector(leaf[:, 0], size):
        found[path] = Rows(0, leaf[:, 0].long(), owner_column=True)
    if leaf.dim() == 2 and len(leaf) == 2 and leaf.dtype == torch.long and leaf.numel():
        found |= {name: rows for name, guide in leaves.items() if (rows := _edge_rows(leaf, guide, size))}
    return found


def _sum(guide: Tensor) -> int | None:
    return int(guide.sum()) if guide.dim() == 1 and not (guide.is_floating_point() or guide.is_complex()) else None


def _edge_rows(edges: Tensor, nodes: Tensor, size: int) -> Rows | None:
    """Graphs are joined in order, so an edge with one stray end still lies among its own graph's edges."""
    if nodes.dim() != 1 or nodes.dtype != torch.long or len(nodes) <= size or not _is_owner_vector(nodes, size):
        return None
    ends = nodes[edges.clamp(0, len(nodes) - 1)].masked_fill((edges < 0) | (edges >= len(nodes)), -1)
    sound = (ends[0] == ends[1]) & (ends[0] >= 0)
    before = ends[0].masked_fill(~sound, 0).cummax(0).values
    after = ends[0].masked_fill(~sound, size).flip(0).cummin(0).values.flip(0)
    possible = (ends >= before) & (ends <= after)
    if sound.float().mean() < 0.8 or not (sound & possible[0] | (possible[0] ^ possible[1])).all():
        return None
    return Rows(1, torch.where(possible[0], ends[0], ends[1]), nodes=nodes)


def _owners(guide: Tensor, total: int, size: int) -> Tensor | None:
    if len(guide) == total != size and _is_owner_vector(guide, size):
        return guide
    as_lengths, as_starts, as_bounds = guide, guide.diff(append=torch.tensor([total])), guide.diff()
    for lengths in (as_lengths, as_starts, as_bounds):
        if len(lengths) == size and lengths.min() >= 0 and lengths.sum() == total:
            return torch.arange(size).repeat_interleave(lengths)
    return None


def _is_owner_vector(values: Tensor, size: int) -> bool:
    if len(values) < 2 or values.dtype == torch.bool or values.is_complex():
        return False
    in_order = (values == values.long()).all() and (values.double().diff() >= 0).all()
    return bool(in_order and 0 <= values[0] < values[-1] < size)
