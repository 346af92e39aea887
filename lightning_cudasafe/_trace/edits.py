"""Altered copies of a batch, for trials."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._bundle.containers import replace_parts, walk
from .layout import Layout, leaves_of


def fits(layout: Layout, donor: Layout) -> bool:
    """Whether the donor's samples can be put into this batch without changing a shape."""

    def row_shapes(of: Layout) -> dict[str, Any]:
        return {path: of.leaves[path].movedim(rows.axis, 0).shape[1:] for path, rows in of.rows.items()}

    return row_shapes(layout) == row_shapes(donor) and layout.lists == donor.lists


def substitute(layout: Layout, donor: Layout, swaps: Mapping[int, int], only: str | None = None) -> Any:
    """The batch with each sample in `swaps` replaced by that sample of the donor, in every field or `only` one."""
    batch = _copied(layout.batch)
    leaves = leaves_of(batch)
    for path, rows in layout.rows.items():
        for sample, other in swaps.items() if only in (None, path) else ():
            targets, sources = rows.of(sample), donor.rows[path].of(other)
            if rows.nodes is not None:
                leaves[path][:, targets] = _ring((rows.nodes == sample).nonzero().flatten(), len(targets))
                continue
            if not len(sources):  # an empty bag has nothing to give
                sources = torch.cat([donor.rows[path].of(each) for each in swaps.values()])
            if len(sources):
                sources = sources[torch.arange(len(targets)) % len(sources)]
                values = donor.leaves[path].index_select(rows.axis, sources).to(leaves[path].dtype)
                if rows.owner_column:
                    values[:, 0] = sample
                leaves[path].index_copy_(rows.axis, targets, values)
    offered, parts = dict(walk(donor.batch)), {}
    for name in layout.lists:
        for sample, other in swaps.items():
            item, others = f"{name}[{sample}]", f"{name}[{other}]"
            if only is None and others in offered:
                parts[item] = copy.deepcopy(offered[others])
            elif only and layout.item_holding(only) == (name, sample) and only.replace(item, others, 1) in offered:
                parts[only] = copy.deepcopy(offered[only.replace(item, others, 1)])
    return replace_parts(batch, parts)


def _copied(batch: Any) -> Any:
    """Torch's deepcopy refuses a plain subclass of Tensor."""
    subclassed = (part for _, part in walk(batch) if isinstance(part, torch.Tensor) and type(part) is not torch.Tensor)
    copies = {id(part): (part, part.detach().clone()) for part in subclassed if not part.requires_grad}
    for part, clone in copies.values():
        vars(clone).update(vars(part))
    return copy.deepcopy(batch, {key: clone for key, (_, clone) in copies.items()})


def _ring(nodes: torch.Tensor, count: int) -> torch.Tensor:
    """Edges for a graph of these nodes. Another graph's would not fit them."""
    steps = torch.arange(count)
    return nodes[torch.stack([steps, steps + 1]) % len(nodes)]


def cropped(layout: Layout, axes: Mapping[str, int], width: int) -> Any:
    parts = {path: layout.leaves[path].narrow(axis, 0, width).clone() for path, axis in axes.items()}
    return replace_parts(_copied(layout.batch), parts)


def others_than(samples: Collection[int], size: int) -> list[int]:
    return [sample for sample in range(size) if sample not in samples]
