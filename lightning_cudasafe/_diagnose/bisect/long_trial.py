"""A trial of many steps that reports its progress, and leaves snapshots from which a later one can resume."""

import pickle
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..._bundle.manifest import SnapshotInfo, StepInfo
from ..._record.loop import LoopState
from ..._record.snapshots.state import StatePickler
from ..._replay.spawn import tell
from ..._replay.trial import Outcome, Trial
from ..trials import Trials

_TIME_PER_SNAPSHOT = 10  # times what taking it cost
_TELL_EVERY = 0.1  # seconds
_LATEST = "latest-snapshot.pickle"  # in the scratch folder: the SnapshotInfo of the last that a trial took
_PURPOSE = "running the steps"


def run_with_snapshots(trials: Trials, trial: Trial, takes_snapshots: bool) -> tuple[Outcome, SnapshotInfo | None]:
    """Run the trial, and return its outcome and the last snapshot that was taken on the way."""
    earlier = _latest_in(trials.folder)
    before_step = _BeforeStep(trial, trials.folder, takes_snapshots and not trial.shape_only)
    outcome = trials.run(replace(trial, before_step=before_step), _PURPOSE)
    latest = _latest_in(trials.folder)
    if latest == earlier:
        return outcome, None
    if earlier is not None:
        (trials.folder / earlier.file).unlink(missing_ok=True)
    return outcome, latest


def _latest_in(folder: Path) -> SnapshotInfo | None:
    file = folder / _LATEST
    return pickle.loads(file.read_bytes()) if file.exists() else None


class _BeforeStep:
    """What happens before each step, inside the trial's process."""

    def __init__(self, trial: Trial, folder: Path, takes_snapshots: bool) -> None:
        self._trial = trial
        self._folder = folder
        self._takes_snapshots = takes_snapshots
        self._last_training = max((r.serial for r in trial.steps if r.step.stage == "train"), default=-1)
        self._done = 0
        self._snapshot_due = 0.0
        self._line_due = 0.0
        self._taken: SnapshotInfo | None = None

    def __call__(self, info: StepInfo, loop: LoopState) -> None:
        began = time.monotonic()
        if began >= self._line_due:
            tell(f"{_PURPOSE} ({len(self._trial.steps) - self._done} left)")
            self._line_due = began + _TELL_EVERY
        has_stepped = info.step.global_step != self._trial.steps[self._done - 1].step.global_step
        no_pending_gradients = has_stepped or info.serial > self._last_training
        if self._takes_snapshots and self._done and no_pending_gradients and began >= self._snapshot_due:
            with suppress(Exception):  # without it, the pass resumes from further back
                self._take_snapshot(info, loop)
            self._snapshot_due = time.monotonic() + (time.monotonic() - began) * _TIME_PER_SNAPSHOT
        self._done += 1

    def _take_snapshot(self, info: StepInfo, loop: LoopState) -> None:
        snapshot = replace(self._trial.snapshot, serial=info.serial, step=info.step, frozen=False)
        (self._folder / snapshot.file).unlink(missing_ok=True)  # it may be a link into the user's bundle
        StatePickler(loop).pickle("full").write(self._folder / snapshot.file)
        (self._folder / _LATEST).write_bytes(pickle.dumps(snapshot))
        if self._taken is not None:
            (self._folder / self._taken.file).unlink()
        self._taken = snapshot
