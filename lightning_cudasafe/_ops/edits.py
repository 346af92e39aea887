"""Altered copies of a batch, for trials."""

from collections.abc import Collection, Mapping

import torch

from .._bundle.containers import copied, replace_parts, walk
from .layout import Layout, leaves_of


def fits(layout: Layout, replacement: Layout) -> bool:
    """Whether the replacement's samples can be put into this batch without changing a shape."""

    def row_shapes(of: Layout) -> dict[str, torch.Size]:
        return {path: of.leaves[path].movedim(axis, 0).shape[1:] for path, axis in of.rows.items()}

    return row_shapes(layout) == row_shapes(replacement) and layout.lists == replacement.lists


def substitute(layout: Layout, swaps: Mapping[int, tuple[Layout, int]], only: str | None = None) -> object:
    """Copy the batch with some samples replaced, in every field or `only` in one.

    `swaps` gives, for each sample to replace, another batch and the sample of it to put there.
    """
    batch = copied(layout.batch)
    parts = {}
    leaves = leaves_of(batch)
    replacements = {id(replacement): replacement for replacement, _ in swaps.values()}
    their_parts = {key: dict(walk(each.batch)) for key, each in replacements.items() if layout.lists}
    for sample, (replacement, other) in swaps.items():
        for path, axis in layout.rows.items():
            if only in (None, path):
                leaves[path].select(axis, sample).copy_(replacement.leaves[path].select(replacement.rows[path], other))
        for name in layout.lists:
            if only is not None and layout.item_holding(only) != (name, sample):
                continue
            item = f"{name}[{sample}]"
            path = only or item
            source = path.replace(item, f"{name}[{other}]", 1)
            if source in their_parts[id(replacement)]:
                parts[path] = copied(their_parts[id(replacement)][source])
    return replace_parts(batch, parts)


def by_itself(layout: Layout, sample: int) -> object:
    """Return a batch that holds only this sample."""
    batch = copied(layout.batch)
    everything = dict(walk(batch))
    parts = {path: layout.leaves[path].narrow(axis, sample, 1).clone() for path, axis in layout.rows.items()}
    return replace_parts(batch, parts | {name: everything[name][sample : sample + 1] for name in layout.lists})


def cropped(layout: Layout, axes: Mapping[str, int], width: int) -> object:
    """Return a copy of the batch in which each tensor in `axes` is cut to `width` along its axis."""
    parts = {path: layout.leaves[path].narrow(axis, 0, width).clone() for path, axis in axes.items()}
    return replace_parts(copied(layout.batch), parts)


def others_than(samples: Collection[int], size: int) -> list[int]:
    return [sample for sample in range(size) if sample not in samples]
