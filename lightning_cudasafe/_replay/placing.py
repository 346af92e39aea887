"""Which process a trial runs in: a fork of this one, which cannot see the GPUs, or the worker, which can."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from .._bundle.manifest import BundleError, read_manifest
from . import process
from .imports import Imports
from .isolation import TrialDied, isolated
from .trial import Outcome, Stage, Trial
from .worker import Worker


class TrialProcesses:
    def __init__(self, imports: Imports, device: str) -> None:
        """Does the imports. `device` is the one that was asked for."""
        imports.load_framework()
        self._runs_cpu_trials = process.are_gpus_hidden()
        error = imports.load_users_code(for_cpu=self._runs_cpu_trials)
        is_plainly_missing = isinstance(error, (ModuleNotFoundError, AttributeError, BundleError))
        if error and self._runs_cpu_trials and not is_plainly_missing:
            os._exit(process.NEEDS_GPUS)
        self._worker = Worker(imports, read_manifest(Path(imports.bundle)).setup.device if device == "cpu" else device)

    def run(self, stage: Stage, trial: Trial, timeout: float) -> Outcome:
        began, run = time.monotonic(), isolated if trial.device == "cpu" and self._runs_cpu_trials else self._worker.run
        try:
            outcome = run(partial(stage.run, trial), timeout)
        except TrialDied as death:
            outcome = Outcome(trouble=str(death))
        return replace(outcome, seconds=time.monotonic() - began)
