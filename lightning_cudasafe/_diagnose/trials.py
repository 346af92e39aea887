"""The seam through which the judge runs trials, and the one budget for them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from typing import Protocol, overload

from torch import nn

from .._data.screening import Question, Reread, Screening
from .._live.fault import WitnessedFault, find_fault
from .._ops.failure import Failure
from .._replay.imports import Size
from .._replay.trial import Outcome, Replayer, Trial
from .._replay.trial_error import TrialErrorKind
from .batches import Batches


class Stop(Enum):
    """Why no more trials are run."""

    TIME = "the time limit was reached"
    TRIALS = "the limit on trials was reached"
    INTERRUPT = "it was interrupted"


class Stopped(Exception):
    """Raised in place of a trial. Whoever catches it goes on with what has been found."""


class Runner(Protocol):
    """All that the judge needs of the world. Unit tests put a fake here."""

    size: Size
    is_interrupted: bool

    def run(self, replayer: Replayer, trial: Trial, seconds: float, purpose: str) -> Outcome:
        """Run a trial for at most `seconds`. Raises Stopped if it is interrupted meanwhile."""

    @overload
    def ask_the_run(self, question: Question) -> Screening | None:
        """Return the answer, or None unless the crashed process is still there with its dataset."""

    @overload
    def ask_the_run(self, question: Reread) -> list[object] | None: ...


class Trials:
    """Owns the count of one bundle's trials, and their deadline."""

    def __init__(
        self,
        batches: Batches,
        runner: Runner,
        seconds: float,
        most: int | None = None,
        model: Callable[[], nn.Module] | None = None,
    ) -> None:
        """`most` limits their number. `model`, unless None, builds a module to use instead of the saved one."""
        self.batches = batches
        self.runner = runner
        self.folder = batches.folder
        self.manifest = batches.manifest
        self.step_infos = {info.serial: info for info in self.manifest.steps}
        self.has_fresh_model = model is not None
        self.count = 0
        self.withheld: set[str] = set()  # the names of the secrets whose placeholders some trial has read
        self.cut_short: str | None = None  # what was being done when time first ran out
        self._stop: Stop | None = None
        self._replayer = Replayer(self.folder, self.manifest.setup, self.manifest.cause, model)
        self._deadline = time.monotonic() + seconds
        self._most = most
        self._is_paused = False

    @property
    def stop(self) -> Stop | None:
        return Stop.INTERRUPT if self.runner.is_interrupted else self._stop

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @cached_property
    def witnessed(self) -> WitnessedFault | None:
        return find_fault(self.manifest.cause, self.manifest.setup)

    def was_witnessed(self, failure: Failure) -> bool:
        """Whether the run itself was seen to fail in that very place, and in the same way."""
        fault = self.witnessed
        if fault is None:
            return False
        site = failure.site
        is_same_place = (fault.serial, fault.module, fault.source) == (failure.serial, site.module, site.source)
        return is_same_place and site.op in fault.op.split() and fault.has_problem_of(failure)

    def run(self, trial: Trial, purpose: str, share_of_time: float = 1) -> Outcome:
        if self._is_paused:
            raise Stopped
        left = self.seconds_left
        if left <= 0:
            self._stop = self._stop or Stop.TIME
        elif self.count == self._most:
            self._stop = self._stop or Stop.TRIALS
        if self.stop is Stop.TIME:
            self.cut_short = self.cut_short or purpose
        if self.stop:
            raise Stopped
        self.count += 1
        outcome = self.runner.run(self._replayer, trial, left * share_of_time, f"{purpose} (trial {self.count})")
        self.withheld |= outcome.withheld
        if outcome.trial_error and outcome.trial_error.kind is TrialErrorKind.LATE:
            self.cut_short = self.cut_short or purpose
        if outcome.trial_error and self.seconds_left <= 0:
            self._stop = Stop.TIME
        return outcome

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Refuse all trials during the block, which shows what would be said if the diagnosis had to stop now."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
