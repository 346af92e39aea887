"""Altered copies of a batch, for trials."""

from collections.abc import Collection, Mapping
from typing import Any

from .._bundle.containers import copied, replace_parts, walk
from .layout import Layout, leaves_of


def fits(layout: Layout, replacement: Layout) -> bool:
    """Whether the replacement's samples can be put into this batch without changing a shape."""

    def row_shapes(of: Layout) -> dict[str, Any]:
        return {path: of.leaves[path].movedim(axis, 0).shape[1:] for path, axis in of.rows.items()}

    return row_shapes(layout) == row_shapes(replacement) and layout.lists == replacement.lists


def substitute(layout: Layout, seats: Mapping[int, tuple[Layout, int]], only: str | None = None) -> Any:
    """The batch with each sample in `seats` replaced by that sample of that batch, in every field or `only` one."""
    batch = copied(layout.batch)
    parts = {}
    leaves = leaves_of(batch)
    offers = {id(replacement): replacement for replacement, _ in seats.values()}
    offered = {key: dict(walk(replacement.batch)) for key, replacement in offers.items() if layout.lists}
    for sample, (replacement, other) in seats.items():
        for path, axis in layout.rows.items():
            if only in (None, path):
                leaves[path].select(axis, sample).copy_(replacement.leaves[path].select(replacement.rows[path], other))
        for name in layout.lists:
            item = f"{name}[{sample}]"
            others = f"{name}[{other}]"
            path = item if only is None else only if layout.item_holding(only) == (name, sample) else ""
            if (source := path.replace(item, others, 1)) in offered[id(replacement)]:
                parts[path] = copied(offered[id(replacement)][source])
    return replace_parts(batch, parts)


def by_itself(layout: Layout, sample: int) -> Any:
    """A batch of this one sample."""
    batch = copied(layout.batch)
    everything = dict(walk(batch))
    parts = {path: layout.leaves[path].narrow(axis, sample, 1).clone() for path, axis in layout.rows.items()}
    return replace_parts(batch, parts | {name: everything[name][sample : sample + 1] for name in layout.lists})


def cropped(layout: Layout, axes: Mapping[str, int], width: int) -> Any:
    parts = {path: layout.leaves[path].narrow(axis, 0, width).clone() for path, axis in axes.items()}
    return replace_parts(copied(layout.batch), parts)


def others_than(samples: Collection[int], size: int) -> list[int]:
    return [sample for sample in range(size) if sample not in samples]
