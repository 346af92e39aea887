"""All that a replay knows of a training loop."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import nn

from .._base.bugs import PACKAGE
from .._bundle.manifest import BundleError, Setup, StepRecord
from .._capture.loop import LoopState
from .._report.model import Step

_RUNNERS = {"lightning": "_loops.lightning.runner:LightningRunner"}  # by the manifest's `loop`


class StepRunner(Protocol):
    """Runs recorded steps as their loop did. It owns the objects of one anchor."""

    state: LoopState

    def __init__(
        self,
        setup: Setup,
        anchor: dict[str, Any],
        at: Step,
        device: torch.device,
        autocast: bool,
        model: nn.Module | None,
    ) -> None:
        """`anchor` was taken before step `at`. `model`, if given, replaces its module."""

    def prepare(self, record: StepRecord, attributes: bytes) -> None:
        """Put the loop and the module where they were just before this step."""

    def run(self, record: StepRecord, batch: Any) -> None: ...

    def before_backward(self, see: Callable[[torch.Tensor], None]) -> None:
        """Show `see` each loss, before a gradient scaler has touched it."""

    def before_reduction(self, see: Callable[[], None]) -> None:
        """Call `see` when the run's ranks would have shared their gradients."""


def runner_for(setup: Setup) -> type[StepRunner]:
    """Imports the loop's framework."""
    if setup.loop not in _RUNNERS:
        raise BundleError(f"The bundle is from a {setup.loop!r} loop, unknown here. Upgrade lightning_cudasafe.")
    module, _, name = _RUNNERS[setup.loop].partition(":")
    runner: type[StepRunner] = getattr(import_module(f"{PACKAGE}.{module}"), name)
    return runner
