"""The searching process."""

import json
import os
import signal
from pathlib import Path

from ..._bundle.manifest import read_manifest
from ..._replay import process
from ..._replay.imports import Imports
from ..._replay.isolation import prepare_to_fork
from ..._replay.placing import TrialProcesses
from ..._report.bisection import Bisection
from ..._report.loading import from_plain
from .conclusion import conclude
from .hunt import Hunt
from .lab import Lab, Stopped
from .progress import Reporter
from .request import REFUSAL, REQUEST, RESULT, BisectError, Request


def main() -> None:
    process.take_output_for_progress()
    scratch = Path.cwd()
    request = from_plain(Request, json.loads((scratch / REQUEST).read_bytes()))
    prepare_to_fork()
    try:
        (scratch / RESULT).write_text(_search(request, Reporter()).to_json(), encoding="utf-8")
    except BisectError as refusal:
        (scratch / REFUSAL).write_text(str(refusal), encoding="utf-8")
    os._exit(0)  # tearing torch down takes a second


def _search(request: Request, reporter: Reporter) -> Bisection:
    folder = Path(request.folder)
    processes = TrialProcesses(
        Imports(request.folder, request.import_path, request.cwd), request.options.device or "cpu"
    )
    lab = Lab(folder, read_manifest(folder), processes, request.options, reporter)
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
