"""The investigating process: it reads the request in its working directory, and leaves the answer there."""

import os
import pickle
from pathlib import Path

from .._bundle.manifest import BundleError, read_manifest
from .._replay import spawn
from .._replay.fresh_model import builder
from .._replay.imports import Imports
from .._replay.isolation import prepare_to_fork
from .._replay.processes import TrialProcesses
from .bisect.result import bisect
from .diagnosis import diagnose
from .request import ANSWER, MODEL, REQUEST, BisectError, Request
from .trials import Trials


def answer(request: Request) -> object:
    folder, options = Path(request.folder), request.bisect
    imports = Imports(request.folder, request.import_path, request.cwd)
    processes = TrialProcesses(imports, read_manifest(folder).setup, request.device)
    model = builder(Path(MODEL).absolute(), request.cwd) if Path(MODEL).exists() else None
    trials = Trials(folder, processes, request.time_limit, options.max_trials if options else None, model)
    return bisect(trials, options, request.is_fresh) if options else diagnose(trials, request.device)


if __name__ == "__main__":
    spawn.take_output_for_progress()
    prepare_to_fork()
    try:
        result = answer(pickle.loads(Path(REQUEST).read_bytes()))
    except (BisectError, BundleError) as refusal:
        result = refusal
    Path(ANSWER).write_bytes(pickle.dumps(result))
    os._exit(0)  # tearing torch down takes a second
