"""Tell when optimizers have stepped and gradients were cleared, in a loop that has no hooks.

An optimizer's `step` is seen as a call, because a fused one changes no version counter. The counters show the rest:
gradients, a compiled optimizer, and an update that is written by hand.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._report.announce import insist
from .parts import Parts
from .session import Session

_PROBES = 4  # weights of each optimizer; one may be unused
_OFTEN = 3  # times that weights change outside the step with no optimizer; loading a checkpoint does it once
_LONG_BATCH = 8  # steps on one batch, after which a replay needs snapshots within it


class Marks(NamedTuple):
    """For each of a few weights, numbers that change when it or its gradient is written to or replaced."""

    weights: list[int]
    gradients: list[int | None]


@dataclass
class _Group:
    """The weights of one optimizer, or the models' if `watch` was given none."""

    weights: list[Tensor]
    ids: set[int]
    probes: list[Tensor]
    marks: Marks
    was_called: bool = False  # its optimizer, since the marks were read
    is_pending: bool = False  # its gradients have changed since it stepped
    has_stepped_in_batch: bool = False


class Updates:
    """Compares a few weights of each optimizer, and their gradients, at the start and the end of each step."""

    def __init__(self, parts: Parts, session: Session) -> None:
        self._parts = parts
        self._session = session
        self._groups: list[_Group] = []
        self._inside = self._outside = self._stepped_at = self._steps_in_batch = 0
        self._has_run_backward = False  # since the latest update
        self._has_warned = False
        self.is_mid_update = self.goes_on_accumulating = False
        session.on_backward = self._note_backward
        # Torch calls this empty method after every optimizer's step. Its public hooks are not safe among threads.
        session.patches.wrap_all(Optimizer, "_optimizer_step_code", self._note_call)

    @property
    def has_pending_gradients(self) -> bool:
        return any(group.is_pending for group in self._groups) or self.is_mid_update or not self._parts.optimizers

    @property
    def may_snapshot(self) -> bool:
        """Whether a snapshot may be taken. One is allowed in the middle of an update if no update is ever seen."""
        if not self.is_mid_update:
            return True
        is_accumulating = any(group.is_pending for group in self._groups) and self._inside + self._outside > 0
        return not is_accumulating and not 0 < self._steps_in_batch < _LONG_BATCH

    def before(self, count: int) -> dict[str, Any]:
        """Return what the loop has done to weights and gradients before the step with this `count`."""
        self._groups = self._groups or self._find_groups()
        has_stepped, touched = self._changes()
        self._outside += has_stepped
        if self._outside == _OFTEN and not self._inside:
            self._warn()
        for at in touched:
            if not self._has_run_backward:
                self._groups[at].is_pending = False  # they were cleared
        if has_stepped:
            self._stepped_at = count
        return {"stepped_at": self._stepped_at, "cleared": touched}

    def begin_step(self, *, begins_batch: bool) -> None:
        """Work out whether this step is in the middle of an update.

        A run that resumes from a checkpoint starts with a whole batch and no gradients, so it cannot start there.

        An optimizer that stepped during the latest batch accumulates nothing, even if a later backward pass of that
        batch went through its weights, as a generator's does through the discriminator.
        """
        self._steps_in_batch = 0 if begins_batch else self._steps_in_batch + 1
        is_accumulating = False
        for group in self._groups:
            is_accumulating |= group.is_pending and not group.has_stepped_in_batch
            if begins_batch:
                group.has_stepped_in_batch = False
        has_gradients = self._has_run_backward and any(
            weight.grad is not None for group in self._groups for weight in group.weights
        )
        self.goes_on_accumulating = begins_batch and is_accumulating and bool(self._parts.optimizers)
        self.is_mid_update = not begins_batch or is_accumulating or has_gradients

    def after(self) -> None:
        has_stepped, _ = self._changes()
        self._inside += has_stepped

    def _find_groups(self) -> list[_Group]:
        lists = [[each for group in one.param_groups for each in group["params"]] for one in self._parts.optimizers]
        groups = []
        for weights in lists or [list(self._parts.root().parameters())]:
            trained = [each for each in weights if each.requires_grad]
            probes = trained[: -1 : math.ceil(len(trained) / _PROBES) or 1] + trained[-1:]
            groups.append(_Group(weights, set(map(id, weights)), probes, _marks(probes)))
        return groups

    def _changes(self) -> tuple[bool, list[int]]:
        """Return whether weights were updated since the last look, and the groups whose gradients have changed."""
        has_stepped = False
        touched = []
        for at, group in enumerate(self._groups):
            earlier = group.marks
            group.marks = _marks(group.probes)
            if group.marks == earlier and not group.was_called:
                continue
            if group.marks.gradients != earlier.gradients:
                touched.append(at)
                group.is_pending = any(group.marks.gradients)
            if group.was_called or _was_updated(earlier, group.marks):
                has_stepped = True
                self._has_run_backward &= group.was_called  # `_note_call` cleared it, so it is from a later pass
                group.is_pending = False
                group.has_stepped_in_batch = True
            group.was_called = False
        return has_stepped, touched

    def _note_backward(self) -> None:
        self._has_run_backward = True

    def _note_call(self, call: Callable[[], None], optimizer: Optimizer) -> None:
        """Note an optimizer's step. It is matched by its weights, since `watch` may not have been given it."""
        call()
        if torch.compiler.is_compiling() or not self._session.indices.thread.is_own:
            return
        firsts = {id(weight) for group in optimizer.param_groups for weight in group["params"][:1]}
        for group in self._groups:
            if not group.ids.isdisjoint(firsts):
                group.was_called = True
                self._has_run_backward = False
                if not (self._session.is_in_step or self._session.is_over):
                    self._warn()

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            insist(
                "The optimizer steps outside `run.step`, so a replay would lack its updates, and could not trace "
                "a NaN through the weights. Move `optimizer.step()` into the step function."
            )


def _marks(weights: list[Tensor]) -> Marks:
    marks = Marks([], [])
    for weight in weights:
        gradient = weight.grad
        marks.weights.append(weight._version)
        marks.gradients.append(None if gradient is None else id(gradient) + gradient._version)
    return marks


def _was_updated(earlier: Marks, now: Marks) -> bool:
    """Whether every weight that has a gradient has moved. A forward pass may write to just one, as `max_norm` does."""
    versions = zip(earlier.weights, now.weights, now.gradients, strict=True)
    return earlier.weights != now.weights and all(old != new or gradient is None for old, new, gradient in versions)
