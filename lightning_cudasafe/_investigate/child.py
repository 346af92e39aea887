"""The fresh process: reads request.json in its working directory, and leaves report.json there."""

import json
import logging
import os
import sys
import warnings
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path

from .._bundle.manifest import REPORT, Manifest, read_manifest
from .launch import MODEL, REQUEST


def import_what_the_run_had(manifest: Manifest, import_path: list[str]) -> None:
    sys.path[:] = import_path
    import_module(manifest.setup.lightning)
    import_module("torch._dynamo")  # optimizers and dispatch modes import it on first use
    with suppress(ImportError):  # a backend outside torch registers its device when imported
        import_module(manifest.setup.device_module)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def import_users_code(folder: Path, manifest: Manifest, callers_folder: str) -> None:
    """Once for all trials, which report any error; and where it can read the files that it expects beside it."""
    from .._bundle import revive

    home = manifest.setup.working_directory
    with chdir(home if os.path.isdir(home) else callers_folder), suppress(Exception):
        revive.load_anchor(folder, manifest.anchors[0])
        revive.load_step(folder / manifest.suspects[0].file)


def main() -> None:
    progress = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # what the user's code prints is not progress
    request = json.loads(Path(REQUEST).read_bytes())
    folder = Path(request["bundle"])
    manifest = read_manifest(folder)

    from .._replay.fresh_model import builder
    from .._replay.isolation import prepare_to_fork
    from .._replay.trial import Stage
    from .bench import Bench
    from .diagnosis import diagnose

    prepare_to_fork()
    import_what_the_run_had(manifest, request["import_path"])
    model = builder(Path(MODEL).absolute(), request["cwd"]) if Path(MODEL).exists() else None
    import_users_code(folder, manifest, request["cwd"])
    stage = Stage(folder, manifest.setup, manifest.cause.device_died, model)
    bench = Bench(stage, manifest, request["time_limit"], lambda line: print(line, file=progress, flush=True))
    Path(REPORT).write_text(diagnose(bench, request["device"]).to_json(), encoding="utf-8")
    os._exit(0)  # tearing torch down takes a second


if __name__ == "__main__":
    main()
