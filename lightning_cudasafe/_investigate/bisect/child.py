"""The searching process. It imports everything once and never touches the device, so each trial can be a fork."""

import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ..._bundle import revive
from ..._bundle.manifest import read_manifest
from ..._replay.isolation import TrialDied, isolated, prepare_to_fork
from ..._report.bisection import Bisection, healthy
from ..._report.loading import from_plain
from ..child import import_what_the_run_had
from . import store
from .conclusion import conclude
from .hunt import Hunt
from .lab import Lab, Stopped
from .progress import Reporter
from .request import NO_LIMIT, RECORDING, REFUSAL, REQUEST, RESULT, BisectError, Request


def main() -> None:
    reporter = Reporter(os.fdopen(os.dup(1), "w", encoding="utf-8"))
    os.dup2(2, 1)  # what the user's code prints is not progress
    scratch = Path.cwd()
    request = from_plain(Request, json.loads((scratch / REQUEST).read_bytes()))
    sys.path[:] = request.import_path
    prepare_to_fork()
    try:
        folder = Path(request.folder) if request.folder else _record(scratch, request, reporter)
        result = healthy() if folder is None else _search(folder, request, reporter)
        (scratch / RESULT).write_text(result.to_json(), encoding="utf-8")
    except BisectError as refusal:
        (scratch / REFUSAL).write_text(str(refusal), encoding="utf-8")
    os._exit(0)  # tearing torch down takes a second


def _record(scratch: Path, request: Request, reporter: Reporter) -> Path | None:
    from . import fit

    arguments = fit.unpack(scratch)
    import_module("torch._dynamo")  # or the recording and the search would each import it
    reporter.task("recording the epoch", trials=0)
    status = 0
    try:
        error = isolated(lambda: fit.record(scratch, arguments, request.options), NO_LIMIT)
    except TrialDied as death:
        error = str(death)
        status = next((-number for number in signal.Signals if error.endswith(f"killed by {number.name}")), 0)
    return store.collect(scratch / RECORDING, error, status)


def _search(folder: Path, request: Request, reporter: Reporter) -> Bisection:
    manifest = read_manifest(folder)
    import_what_the_run_had(manifest, request.import_path)
    with suppress(Exception):  # this imports the user's code once for all trials, which report any error
        revive.load_anchor(folder, manifest.anchors[0])
    lab = Lab(folder, manifest, request.options, reporter)
    hunt, stopped = Hunt(lab, request.options), None
    signal.signal(signal.SIGINT, lab.interrupt)
    reporter.accept_interrupts()
    try:
        hunt.run()
    except Stopped as reason:
        stopped = reason
    return conclude(lab, hunt, stopped, request)


if __name__ == "__main__":
    main()
