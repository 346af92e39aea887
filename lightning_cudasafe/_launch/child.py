"""The investigating process: it reads the request in its working directory, and leaves the answer there."""

import os
import pickle
from pathlib import Path

from .._bundle.bundle import earlier_report, save_report
from .._bundle.manifest import BundleError, read_manifest
from .._bundle.seal import put_file
from .._diagnose.batches import Batches
from .._diagnose.bisect.result import bisect
from .._diagnose.diagnosis import diagnose
from .._diagnose.options import BisectError
from .._diagnose.trials import Trials
from .._replay import spawn
from .._replay.fresh_model import builder
from .._replay.guard import unguarded
from .._replay.imports import Imports
from .._replay.isolation import prepare_to_fork
from .._replay.processes import TrialProcesses
from .._report.report import Report
from .request import ANSWER, MODEL, REQUEST, Request
from .runner import ProcessRunner

_SCRATCH = Path.cwd()  # the user's code may leave it


def answer(request: Request) -> object:
    folder, options = Path(request.folder), request.bisect
    earlier = earlier_report(folder)
    imports = Imports(request.folder, request.import_path, request.cwd)
    manifest = read_manifest(folder)
    runner = ProcessRunner(TrialProcesses(imports, manifest.setup, request.device), _SCRATCH, request.has_dataset)
    model = builder(Path(MODEL).absolute(), request.cwd) if Path(MODEL).exists() else None
    seconds = min(request.time_limit, spawn.NO_LIMIT)
    trials = Trials(Batches(folder, manifest), runner, seconds, options.max_trials if options else None, model)

    def keep(so_far: Report) -> None:
        leave(so_far)
        if model is None:  # the process that waits for us may be killed too
            unguarded(save_report, folder, so_far, earlier)

    return bisect(trials, options, request.is_fresh) if options else diagnose(trials, request.device, keep, earlier)


def leave(result: object) -> None:
    put_file(_SCRATCH, ANSWER, [pickle.dumps(result)])


if __name__ == "__main__":
    spawn.take_output_for_progress()
    spawn.end_with_parent()
    prepare_to_fork()
    try:
        leave(answer(pickle.loads(Path(REQUEST).read_bytes())))
    except (BisectError, BundleError) as refusal:
        leave(refusal)
    os._exit(0)  # tearing torch down takes a second
