"""An index that comes from a tensor's size rather than its values: a sequence longer than the position table."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._replay.trial import Trial
from .._trace.edits import cropped
from .._trace.layout import Layout
from .batches import LoaderBatch
from .trials import Trials

_MOST_SIZES = 4


@dataclass(frozen=True)
class TooLong:
    """A dimension that, cut to `allowed`, cures the step."""

    paths: list[str]
    dim: int
    width: int
    allowed: int
    samples: list[int] | None  # those that reach past the allowed width, where padding shows it
    is_unusual: bool  # a healthy batch was narrower


def find_too_long(trials: Trials, trial: Trial, batch: LoaderBatch, layout: Layout, excess: int) -> TooLong | None:
    """Cut each dimension in turn by as much as the index was too large, and see whether that cures the step."""
    by_size: dict[int, dict[str, int]] = {}
    for path, rows in layout.rows.items():
        for dim, size in enumerate(layout.leaves[path].shape):
            if dim != rows.axis and size > excess:
                by_size.setdefault(size, {}).setdefault(path, dim)
    for width, axes in sorted(by_size.items(), reverse=True)[:_MOST_SIZES]:
        path, dim = next(iter(axes.items()))
        healthy = [peer.leaves[path].shape[dim] for peer in batch.healthy if path in peer.leaves]
        if max(healthy, default=0) >= width:
            continue
        shorter = replace(trial, batches={batch.record.serial: cropped(layout, axes, width - excess)})
        if trials.run(shorter, "trying a shorter batch").passed:
            samples = _unpadded(layout, axes, width - excess)
            return TooLong(list(axes), dim, width, width - excess, samples, bool(healthy))
    return None


def _unpadded(layout: Layout, axes: dict[str, int], allowed: int) -> list[int] | None:
    """An attention mask says it best, so fields of zeros and ones come first."""
    grids = [
        layout.leaves[path].movedim((layout.rows[path].axis, dim), (0, 1))
        for path, dim in axes.items()
        if len(layout.rows[path].owners) == layout.size
    ]
    for grid in sorted(grids, key=lambda grid: not ((grid == 0) | (grid == 1)).all()):
        if (lengths := _lengths(grid.reshape(*grid.shape[:2], -1))) is not None:
            return (lengths > allowed).nonzero().flatten().tolist()
    return None


def _lengths(grid: Tensor) -> Tensor | None:
    """Padding is one value that most samples end with, or start with, and that stands nowhere else."""
    for ordered in (grid, grid.flip(1)):
        padding = (ordered == ordered[:, -1].flatten().double().mode().values).all(2)
        if padding.any() and (padding.to(torch.int8).diff() >= 0).all() and not padding.all(1).any():
            return None if padding.any(1).all() else (~padding).sum(1)
    return None
