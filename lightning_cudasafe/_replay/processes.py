"""Which process a trial runs in: a fork of this one, which cannot see the GPUs, or the worker, which can."""

import os
from functools import partial
from pathlib import Path

import torch

from .._bundle.manifest import BundleError, Setup
from . import spawn
from .imports import Imports, Size
from .isolation import isolated
from .trial import SHAPE_ONLY, Outcome, Replayer, Trial
from .trial_error import TrialError
from .worker import Worker


class TrialProcesses:
    """Imports the bundle's code into this process, and runs each trial in a fork of it or in the worker."""

    def __init__(self, imports: Imports, setup: Setup, device: str) -> None:
        """`device` is the one that the user asked for, which may differ from the run's."""
        imports.load_framework(Path.cwd())
        is_hidden = spawn.are_gpus_hidden()
        loaded = imports.load_users_code(for_cpu=is_hidden)
        if is_hidden and not isinstance(loaded, (Size, BundleError)):
            os._exit(spawn.NEEDS_GPUS)
        self.size = loaded if isinstance(loaded, Size) else Size()
        self._runs_cpu_trials = is_hidden or not torch.cuda.is_available()
        self._worker = Worker(imports, setup.device if device in ("cpu", SHAPE_ONLY) else device)

    def run(self, replayer: Replayer, trial: Trial, timeout: float) -> Outcome:
        job = partial(replayer.run, trial)
        is_here = trial.device == "cpu" and self._runs_cpu_trials
        result = isolated(job, timeout) if is_here else self._worker.run(job, timeout)
        return Outcome(trial_error=result) if isinstance(result, TrialError) else result
