"""Tell from tensors' version counters when optimizers have stepped and gradients were cleared. No hook is needed."""

from typing import Any

from torch import Tensor

from ..._report.announce import warn
from .parts import Parts

_PROBES = 4  # weights of each optimizer; one may be unused

Marks = list[tuple[int, int | None]]


class Updates:
    """Owns what a few weights of each optimizer were like at the latest step's start and end."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._probes: list[list[Tensor]] = []
        self._marks: list[Marks] = []
        self._is_pending: list[bool] = []
        self._inside = self._outside = self._stepped_at = 0

    @property
    def has_pending_gradients(self) -> bool:
        return any(self._is_pending) or not self._probes

    @property
    def is_at_boundary(self) -> bool:
        """An optimizer that writes through `.data` is never seen to step, and must not keep all anchors away."""
        return not (any(self._is_pending) and self._inside + self._outside)

    def before(self, count: int) -> dict[str, Any]:
        """What the loop has done before the step with this `count`."""
        for optimizer in self._parts.optimizers[len(self._probes) :]:
            weights = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
            self._probes.append(weights[:: -(-len(weights) // _PROBES) or 1] + weights[-1:])
            self._marks.append(_marks(self._probes[-1]))
            self._is_pending.append(False)
        stepped, touched = self._changes()
        cleared = sorted(touched)
        self._outside += bool(stepped)
        if stepped and self._outside == 3 and not self._inside:
            warn(
                "The optimizer steps outside `run.step`, so a replay would lack its updates, and could not trace "
                "a NaN through the weights. Move `optimizer.step()` into the step function."
            )
        for at in (*stepped, *cleared):
            self._is_pending[at] = False
        self._stepped_at = count if stepped else self._stepped_at
        return {"stepped_at": self._stepped_at, "cleared": cleared}

    def after(self) -> None:
        stepped, touched = self._changes()
        self._inside += bool(stepped)
        for at in touched | stepped:
            self._is_pending[at] = at not in stepped and any(version is not None for _, version in self._marks[at])

    def _changes(self) -> tuple[set[int], set[int]]:
        """The optimizers whose weights have changed, and those whose gradients have."""
        before, self._marks = self._marks, list(map(_marks, self._probes))
        pairs = [(at, *pair) for at, old in enumerate(before) for pair in zip(old, self._marks[at], strict=True)]
        return {at for at, old, new in pairs if old[0] != new[0]}, {at for at, old, new in pairs if old[1] != new[1]}


def _marks(weights: list[Tensor]) -> Marks:
    return [(each._version, None if (grad := each.grad) is None else id(grad) + grad._version) for each in weights]
