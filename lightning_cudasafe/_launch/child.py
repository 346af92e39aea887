"""The investigating process: it wires the judge to real trials, and answers a Request."""

from pathlib import Path

from .._bundle.bundle import earlier_report, save_report
from .._bundle.manifest import BundleError, read_manifest
from .._diagnose.batches import Batches
from .._diagnose.bisect.result import bisect
from .._diagnose.diagnosis import diagnose
from .._diagnose.options import BisectError
from .._diagnose.trials import Trials
from .._replay import calls, spawn
from .._replay.fresh_model import builder
from .._replay.guard import unguarded
from .._replay.imports import Imports
from .._replay.isolation import prepare_to_fork
from .._replay.processes import TrialProcesses
from .._report.bisection import Bisection
from .._report.report import Report
from .request import MODEL, Request
from .runner import ProcessRunner


def answer(request: Request, scratch: Path) -> object:
    """Return the answer to a request. A refusal is returned too, and the caller raises it."""
    prepare_to_fork()
    try:
        return _investigate(request, scratch)
    except (BisectError, BundleError) as refusal:
        return refusal


def _investigate(request: Request, scratch: Path) -> Report | Bisection:
    folder = Path(request.folder)
    options = request.bisect
    earlier = earlier_report(folder)
    imports = Imports(request.folder, request.import_path, request.cwd)
    manifest = read_manifest(folder)
    runner = ProcessRunner(TrialProcesses(imports, manifest.setup, request.device), scratch, request.has_dataset)
    model = builder(Path(MODEL).absolute(), request.cwd) if Path(MODEL).exists() else None
    seconds = min(request.time_limit, spawn.NO_LIMIT)
    trials = Trials(Batches(folder, manifest), runner, seconds, options.max_trials if options else None, model)

    def keep(so_far: Report) -> None:
        calls.leave(scratch, so_far)
        if model is None:  # the process that waits for us may be killed too
            unguarded(save_report, folder, so_far, earlier)

    return bisect(trials, options, request.is_fresh) if options else diagnose(trials, request.device, keep, earlier)


if __name__ == "__main__":
    calls.serve(answer)
