"""Run a script for a search of its records, again and again if it ends before the search has."""

import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import _attach
from .._bundle.manifest import Manifest, loader_name
from .._diagnose.bisect.records import STATE, FailingBatches, Fed, Feeding, Needs, RecordSearch, search
from .._replay.spawn import describe_exit
from .._report.model import Step
from .._report.report import Report
from .._util.bugs import PACKAGE
from .script import run_script

_VISITOR = f"{PACKAGE}._loops.trial_run.bisect:visitor"
_FETCHED_AHEAD = 2  # batches that a loop may have taken before it runs a step


class ScriptSearch:
    """Starts the script for each part of a search. Its processes hand the search's state on in `scratch`."""

    def __init__(self, command: Sequence[str], scratch: Path, state: RecordSearch, seconds: float, **options: Any):
        """`options` are those of `_attach.environment`."""
        self.state = state
        self._file = scratch / STATE
        self._seconds = seconds
        self._deadline: float | None = None
        self._command = [sys.executable, *command]
        self._variables = _attach.environment(scratch=str(scratch), visitor=_VISITOR, **options)
        self.status: int | None = None  # of the latest start

    def start(self) -> None:
        """Run the script once. Raises TimeoutExpired once the time is up, unless nothing has failed yet."""
        self._file.write_bytes(pickle.dumps(self.state))
        try:
            self.status = run_script(self._command, self._variables, self._is_late)
        finally:
            self.state = pickle.loads(self._file.read_bytes())

    def finish(self) -> str | None:
        """Start the script until the search is over, and return why it was stopped early, if it was."""
        before = None
        with suppress(subprocess.TimeoutExpired):
            while not self.state.is_over:
                state = self.state
                if self.status and state.under_way:  # the trial itself has ended the script
                    failing = next(each for each in state.failures if _needs(each) == state.under_way)
                    failing.outcomes[state.under_way] = None
                    failing.fatal.add(state.under_way)
                state.under_way = None
                progress = state.trials, len(state.failures), sum(state.batches_swept.values()), len(state.totals)
                is_swept = state.batches_swept.keys() <= state.totals.keys()
                if self.status == 0 and is_swept and not any(map(_needs, state.failures)):
                    break
                if progress == before or (self.status and not state.failures):
                    return f"the script {describe_exit(self.status)}" if self.status else "the script ends too soon"
                before = progress
                self.start()
            is_cut_short = self.state.is_out_of_trials and any(map(_needs, self.state.failures))
            return "the limit of trials was reached" if is_cut_short else None
        return "the time limit was reached"

    def _is_late(self) -> bool:
        """Return whether the time is up. The clock starts at the first failure or sweep, since training may be long."""
        if self._deadline is not None:
            return time.monotonic() > self._deadline
        state: RecordSearch = pickle.loads(self._file.read_bytes())
        if state.failures or state.batches_swept:
            self._deadline = time.monotonic() + self._seconds
        return False


def as_in_the_crash(manifest: Manifest, report: Report) -> FailingBatches | None:
    """Return the batches that were in use at the crash, so that a search need not train up to it again."""
    if report.step is None:
        return None
    steps = [info for info in manifest.steps if _loader(info.step) == _loader(report.step)]
    last = next((at for at, info in enumerate(steps) if info.step == report.step), None)
    if last is None:
        return None
    fed = [Fed(info.step, (info.feeds and info.feeds[0].indices) or []) for info in steps[: last + 1]]
    earlier = fed[: -_FETCHED_AHEAD - 1]
    return FailingBatches(_loader(report.step), fed[len(earlier) :], earlier[-1].indices if earlier else [], None)


def _loader(step: Step) -> str:
    return loader_name(step.stage, step.dataloader_idx, "batch")


def _needs(failing: FailingBatches) -> Feeding | None:
    """Return the trial that the search of these batches needs next, or None if it has ended."""
    try:
        search(failing)
    except Needs as needs:
        return needs.feeding
    return None
