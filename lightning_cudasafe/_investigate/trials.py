"""The one way to run a trial, and the one budget."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

from .._bundle.manifest import read_manifest
from .._replay.processes import TrialProcesses
from .._replay.spawn import NO_LIMIT, tell
from .._replay.trial import Outcome, Replayer, Trial
from .._replay.trouble import Obstacle
from .batches import Batches


class Stop(Enum):
    """Why no more trials are run."""

    TIME = "the time limit was reached"
    TRIALS = "the limit on trials was reached"
    INTERRUPT = "it was interrupted"


class Stopped(Exception):
    """Raised in place of a trial. Whoever catches it goes on with what has been found."""


class Trials:
    """Owns one bundle's batches, the count of its trials, their deadline, and Ctrl-C."""

    def __init__(self, folder: Path, processes: TrialProcesses, seconds: float, most: int | None, model: Any) -> None:
        """`most` limits their number. `model`, unless None, builds a module to use instead of the saved one."""
        self.folder, self.manifest, self.processes = folder, read_manifest(folder), processes
        self.records = {record.serial: record for record in self.manifest.steps}
        self.batches = Batches(folder, self.manifest)
        self.has_fresh_model = model is not None
        self.count = 0
        self.withheld: set[str] = set()  # the names of the secrets whose placeholders some trial has read
        self.stop: Stop | None = None
        self._replayer = Replayer(folder, self.manifest.setup, self.manifest.cause, model)
        self._deadline, self._most = time.monotonic() + min(seconds, NO_LIMIT), most
        self.cut_short: str | None = None  # what was being done when time first ran out
        self._is_waiting = self.is_paused = False
        signal.signal(signal.SIGINT, self._interrupt)

    def run(self, trial: Trial, purpose: str, share_of_time: float = 1) -> Outcome:
        if self.is_paused:
            raise Stopped
        left = self._deadline - time.monotonic()
        self.stop = self.stop or (Stop.TIME if left <= 0 else Stop.TRIALS if self.count == self._most else None)
        if self.stop is Stop.TIME:
            self.cut_short = self.cut_short or purpose
        if self.stop:
            raise Stopped
        self.count += 1
        tell(f"{purpose} (trial {self.count})")
        try:
            self._is_waiting = True
            outcome = self.processes.run(self._replayer, trial, left * share_of_time)
        finally:
            self._is_waiting = False
        self.withheld |= outcome.withheld
        if outcome.trouble and outcome.trouble.obstacle is Obstacle.LATE:
            self.cut_short = self.cut_short or purpose
        if outcome.trouble and time.monotonic() >= self._deadline:
            self.stop = Stop.TIME
        return outcome

    @contextmanager
    def paused(self) -> Iterator[None]:
        """To learn what would be said if it had to stop now."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def _interrupt(self, *signal_arguments: object) -> None:
        """Only a wait is cut short, so that what has been found stays whole."""
        self.stop = Stop.INTERRUPT
        if self._is_waiting:
            self._is_waiting = False
            raise Stopped
