"""Run a bisect's trials: count them, keep to the budget, and let a long pass resume near where it failed."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from ..._bundle.manifest import AnchorRecord, Manifest, StepRecord
from ..._capture.state import StatePickler
from ..._replay.driver import Driver
from ..._replay.placing import TrialProcesses
from ..._replay.process import NO_LIMIT
from ..._replay.trial import Outcome, Stage, Trial
from ..bench import Bench, Share
from .progress import Reporter
from .request import Options

_BATCHES_IN_MEMORY = 6  # a step and its donors
_TIME_PER_ANCHOR = 10  # times what taking it cost
_WAYPOINT = "waypoint.pickle"


class Stopped(BaseException):
    """The search must end here. The message says why."""


class GaveUp(Stopped):
    """With budget to spare, so there is time for a diagnosis."""


class Lab:
    def __init__(
        self, folder: Path, manifest: Manifest, processes: TrialProcesses, options: Options, reporter: Reporter
    ) -> None:
        self.processes = processes
        self.folder, self.manifest, self.reporter, self.trials = folder, manifest, reporter, 0
        self._options = options
        self._stage = Stage(folder=folder, setup=manifest.setup, fatal=manifest.cause.device_died, model=None)
        self._deadline = time.monotonic() + options.time_limit
        self._is_waiting = self._is_interrupted = False
        self._waypoint: AnchorRecord | None = None
        self.bench = _CountedBench(self, self._stage)

    def run(self, trial: Trial, task: str, left: int | None = None, unit: str = "step") -> Outcome:
        return self._run(self._stage, trial, task, left, unit)

    def scan(self, trial: Trial) -> tuple[Outcome, AnchorRecord | None]:
        """Run many steps. For `find_all`, also returns the last anchor that was taken on the way."""
        note = self.folder / _WAYPOINT
        note.unlink(missing_ok=True)
        stage = _Scanning(**vars(self._stage), scan=_Scan(trial, self.reporter, self._options.find_all))
        outcome = self._run(stage, trial, "running the steps", len(trial.steps), "step")
        if not note.exists():
            return outcome, None
        earlier, self._waypoint = self._waypoint, pickle.loads(note.read_bytes())
        if earlier is not None and earlier != self._waypoint:
            (self.folder / earlier.file).unlink(missing_ok=True)
        return outcome, self._waypoint

    def interrupt(self, *signal_arguments: object) -> None:
        """Only a wait is cut short, so that what has been found stays whole."""
        self._is_interrupted = True
        if self._is_waiting:
            self._is_waiting = False
            self._check()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            self._is_waiting = True
            yield
        finally:
            self._is_waiting = False

    def _run(self, stage: Stage, trial: Trial, task: str, left: int | None, unit: str) -> Outcome:
        self._check()
        if self.trials == self._options.max_trials:
            raise Stopped("the limit on trials was reached")
        self.trials += 1
        self.reporter.task(task, self.trials, left, unit)
        with self.waiting():
            outcome = self.processes.run(stage, trial, min(self._deadline - time.monotonic(), NO_LIMIT))
        if outcome.trouble:
            self._check()
        return outcome

    def _check(self) -> None:
        if self._is_interrupted:
            raise Stopped("it was interrupted")
        if time.monotonic() >= self._deadline:
            raise Stopped("the time limit was reached")


class _CountedBench(Bench):
    """For the parts of a diagnosis that a bisect borrows. It holds few batches, and its trials are the lab's."""

    def __init__(self, lab: Lab, stage: Stage) -> None:
        super().__init__(stage, lab.manifest, lab.processes, NO_LIMIT, lambda line: None)
        self._lab = lab
        self._serials: dict[int, int] = {}  # by the id of a loaded batch
        self.recorded = lru_cache(_BATCHES_IN_MEMORY)(self._load)
        self.unhealthy: set[int] = set()  # steps that `find_all` has gone past

    def run(self, trial: Trial, purpose: str, share_of_time: float = 1) -> Outcome:
        return self._lab.run(trial, purpose)

    def shares(self, serial: int, healthy_before: int) -> list[Share]:
        return [
            replace(
                share, healthy=[peer for peer in share.healthy if self._serials[id(peer.batch)] not in self.unhealthy]
            )
            for share in super().shares(serial, healthy_before)
        ]

    def _load(self, serial: int) -> Any:
        recorded = super()._load(serial)
        self._serials[id(recorded["batch"])] = serial
        return recorded


class _Scan:
    """What happens before each step of a long trial, inside that trial's process."""

    def __init__(self, trial: Trial, reporter: Reporter, takes_anchors: bool) -> None:
        self._trial, self._reporter, self._takes_anchors = trial, reporter, takes_anchors
        self._last_training = max((r.serial for r in trial.steps if r.step.stage == "train"), default=-1)
        self._done, self._due = 0, 0.0
        self._taken: AnchorRecord | None = None

    def before(self, record: StepRecord, driver: Driver, folder: Path) -> None:
        self._reporter.steps_left(len(self._trial.steps) - self._done)
        has_stepped = record.step.global_step != self._trial.steps[self._done - 1].step.global_step
        no_pending_gradients = has_stepped or record.serial > self._last_training
        if self._takes_anchors and self._done and no_pending_gradients and time.monotonic() >= self._due:
            began = time.monotonic()
            with suppress(Exception):  # without it, the pass resumes from further back
                self._take_anchor(record, driver, folder)
            self._due = time.monotonic() + (time.monotonic() - began) * _TIME_PER_ANCHOR
        self._done += 1

    def _take_anchor(self, record: StepRecord, driver: Driver, folder: Path) -> None:
        anchor = replace(self._trial.anchor, serial=record.serial, step=record.step, frozen=False)
        (folder / anchor.file).unlink(missing_ok=True)  # it may be a link into the user's bundle
        StatePickler(driver.trainer).pickle("full").write(folder / anchor.file)
        (folder / _WAYPOINT).write_bytes(pickle.dumps(anchor))
        if self._taken is not None:
            (folder / self._taken.file).unlink()
        self._taken = anchor


@dataclass(frozen=True, kw_only=True)
class _Scanning(Stage):
    scan: _Scan

    def _prepare(self, driver: Driver, record: StepRecord, device: torch.device) -> Any:
        batch = super()._prepare(driver, record, device)
        self.scan.before(record, driver, self.folder)
        return batch
