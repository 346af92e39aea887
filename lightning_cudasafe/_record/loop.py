"""What the recorder needs to know of a training loop."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from .._bundle.revive import Placeholder


class Lighten(Protocol):
    """Marks an object or function whose large attributes stay out of a snapshot, and returns it."""

    def __call__(self, owner: Any, candidates: dict[str, Any] | None = None, omitted: Collection[str] = ()) -> Any:
        """If `candidates` are given, only they are measured. The `omitted` attributes stay out at any size."""


class LoopState(Protocol):
    """The live objects of one run. Each folder of `_loops` has an implementation, which also calls a Recorder."""

    device: torch.device
    rank: int
    default_dirpath: Path

    @property
    def module(self) -> nn.Module: ...

    @property
    def optimizers(self) -> list[Optimizer]: ...

    @property
    def sharded(self) -> nn.Module | None:
        """The outermost wrapper, if the weights are spread over ranks."""

    @property
    def homes(self) -> Collection[str]:
        """The Python modules that a step's code is in, besides the model's."""

    def describe(self) -> dict[str, Any]:
        """Return the fields of Setup that depend on the loop."""

    def snapshot_contents(self, lighten: Lighten, *, is_full: bool) -> dict[str, Any]:
        """Return what the loop's StepRunner needs in a snapshot, beside the module."""

    def stand_in_for(self, value: Any) -> Placeholder | None:
        """Return a placeholder if the value is an object of the framework's that must not be saved."""

    def protect_teardown(self) -> None:
        """Make sure that the user still gets the first exception, although the device has died."""

    def pass_on_sigterm(self) -> None:
        """End the job for a SIGTERM that came during the crash's handling, even if the script catches the exception."""

    def close_progress_bar(self) -> None: ...


def learning_rate(loop: LoopState) -> float:
    """Return the first parameter group's rate, or NaN if it cannot be read without waiting for the device."""
    for optimizer in loop.optimizers:
        for group in optimizer.param_groups:
            rate: Any = group.get("lr")
            return float(rate) if isinstance(rate, (int, float)) or getattr(rate, "is_cpu", False) else math.nan
    return math.nan
