"""The interface between a replay and a training loop."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol

import torch
from torch import nn

from .._bundle.manifest import BundleError, Cause, Setup, StepInfo
from .._bundle.revive import LoadedSnapshot
from .._record.loop import LoopState
from .._report.model import Step
from .._util.bugs import PACKAGE
from .._util.errors import frames_of, headline, users_line

_RUNNERS = {  # by the manifest's `loop`
    "lightning": "_loops.lightning.runner:LightningRunner",
    "plain": "_loops.plain.runner:PlainRunner",
    "huggingface": "_loops.huggingface.runner:TrainerRunner",
}


@dataclass
class HookLog:
    """What a trial knows of the user's hooks and callbacks."""

    runs_callbacks: bool = True
    cause: Cause | None = None  # the run's exception, which a hook may raise again
    running: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # those that could not run, with why
    unknown: str | None = None  # the first that needed values which a replay without weights lacks
    # The hooks that may change the step, with what each may change: "batch", "values" or "gradients".
    altering_hooks: dict[str, str] = field(default_factory=dict)

    @property
    def missing_altering_hooks(self) -> dict[str, str]:
        return {name: kind for name, kind in self.altering_hooks.items() if name in self.skipped}

    def leave_out(self, name: str, may_change: str, reason: str) -> None:
        """Note that something did not run which may change the step, as an altering hook may."""
        self.skipped[name] = reason
        self.altering_hooks[name] = may_change

    def is_the_runs(self, error: BaseException) -> bool:
        """Whether this is the exception that ended the run, by its type and its line or its words."""
        if self.cause is None or type(error).__name__ != self.cause.type:
            return False
        is_same_line = self.cause.source == users_line(frames_of(error))
        return is_same_line or re.sub(r"\d+", "", self.cause.headline) == re.sub(r"\d+", "", headline(error))


class StepRunner(Protocol):
    """Runs recorded steps as their loop did, on the objects of one snapshot."""

    state: LoopState
    owners: list[object]  # the module and whatever else may hold its tokenizer

    def __init__(
        self,
        setup: Setup,
        snapshot: LoadedSnapshot,
        at: Step,
        device: torch.device,
        autocast: bool,
        model: nn.Module | None,
        hooks: HookLog,
    ) -> None:
        """`snapshot` was taken before step `at`. `model`, if given, replaces its module."""

    def prepare(self, info: StepInfo, attributes: bytes) -> None:
        """Put the loop and the module where they were just before this step."""

    def run(self, info: StepInfo, batch: object) -> None:
        """Run the step, and the hooks that followed it."""

    def before_backward(self, see: Callable[[torch.Tensor], None]) -> None:
        """Show `see` each loss, before a gradient scaler has touched it."""

    def before_reduction(self, see: Callable[[], None]) -> None:
        """Call `see` when the run's ranks would have shared their gradients."""


def fit_optimizers(optimizers: list[torch.optim.Optimizer], device: torch.device) -> None:
    """Move the optimizers' state to the device that their weights are on."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if group.get("capturable") and device.type == "cpu":
                group["capturable"] = False
        for parameter, state in optimizer.state.items():
            if not (isinstance(state, dict) and isinstance(parameter, torch.Tensor)):
                continue
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.dim():
                    state[name] = value.to(parameter.device)


def runner_for(setup: Setup) -> type[StepRunner]:
    """Return the runner for the bundle's loop. This imports the loop's framework."""
    if setup.loop not in _RUNNERS:
        raise BundleError(f"The bundle is from a {setup.loop!r} loop, unknown here. Upgrade lightning_cudasafe.")
    module, _, name = _RUNNERS[setup.loop].partition(":")
    runner: type[StepRunner] = getattr(import_module(f"{PACKAGE}.{module}"), name)
    return runner
