"""The fresh process: reads request.json in its working directory, and leaves report.json there."""

import json
import os
from pathlib import Path

from .._bundle.manifest import REPORT, read_manifest
from .._replay import process
from .._replay.fresh_model import builder
from .._replay.imports import Imports
from .._replay.isolation import prepare_to_fork
from .._replay.placing import TrialProcesses
from .._replay.trial import Stage
from .bench import Bench
from .diagnosis import diagnose
from .launch import MODEL, REQUEST


def main() -> None:
    process.take_output_for_progress()
    request = json.loads(Path(REQUEST).read_bytes())
    folder = Path(request["bundle"])
    manifest = read_manifest(folder)
    prepare_to_fork()
    processes = TrialProcesses(Imports(request["bundle"], request["import_path"], request["cwd"]), request["device"])
    model = builder(Path(MODEL).absolute(), request["cwd"]) if Path(MODEL).exists() else None
    stage = Stage(folder, manifest.setup, manifest.cause.device_died, model)
    bench = Bench(stage, manifest, processes, request["time_limit"], process.tell)
    Path(REPORT).write_text(diagnose(bench, request["device"]).to_json(), encoding="utf-8")
    os._exit(0)  # tearing torch down takes a second


if __name__ == "__main__":
    main()
