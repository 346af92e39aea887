"""An index that comes from a tensor's size rather than its values: a sequence longer than the position table."""

from dataclasses import dataclass

from .._ops.edits import cropped
from .._ops.layout import leaves_of
from .._replay.trial import Trial
from .batches import PEERS, LoaderBatch
from .trials import Trials

_MOST_SIZES = 4


@dataclass(frozen=True)
class TooLong:
    """A dimension that, cut to `allowed`, cures the step."""

    paths: list[str]
    dim: int
    width: int
    allowed: int
    is_unusual: bool  # a healthy batch was narrower


def find_too_long(trials: Trials, trial: Trial, batch: LoaderBatch, excess: int) -> TooLong | None:
    """Cut each dimension in turn by as much as the index was too large, and see whether that cures the step."""
    by_size: dict[int, dict[str, int]] = {}
    if (layout := batch.layout) is None:
        return None
    for path, axis in layout.rows.items():
        for dim, size in enumerate(layout.leaves[path].shape):
            if dim != axis and size > excess:
                by_size.setdefault(size, {}).setdefault(path, dim)
    for width, axes in sorted(by_size.items(), reverse=True)[:_MOST_SIZES]:
        path, dim = next(iter(axes.items()))
        leaves = (leaves_of(peer.batch).get(path) for peer in batch.healthy[:PEERS])
        healthy = [leaf.shape[dim] for leaf in leaves if leaf is not None]
        if max(healthy, default=0) >= width:
            continue
        shorter = trial.with_batch(batch.info.serial, cropped(layout, axes, width - excess))
        if trials.run(shorter, "trying a shorter batch").passed:
            return TooLong(list(axes), dim, width, width - excess, bool(healthy))
    return None
