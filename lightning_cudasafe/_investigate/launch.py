"""`replay`: hand a bundle to a fresh process, and bring its report back."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._bundle.bundle import load_bundle, read_report
from .._bundle.manifest import REPORT, BundleError, Manifest, read_manifest
from .._bundle.seal import add_file
from .._replay.process import import_path, run_child
from .._report.announce import progress
from .._report.model import Report, Verdict

DEFAULT_TIME_LIMIT = 240.0
REQUEST = "request.json"
MODEL = "model.pickle"

_TIME_FOR_IMPORTS = 45  # seconds, on top of the limit


def replay(
    path: str | os.PathLike[str], *, device: str = "cpu", model: Any = None, time_limit: float = DEFAULT_TIME_LIMIT
) -> Report:
    """Run a bundle's suspect steps again in a fresh process, and diagnose the failure.

    This runs the code in the bundle, so only replay bundles that you trust.

    Args:
        path: The bundle's folder.
        device: Where to start. From "cpu", the replay moves to the run's device if it has to and can.
        model: A freshly built module to use instead of the saved one, to try a fix.
        time_limit: Seconds that all trials together may take.
    """
    folder = load_bundle(path).path
    manifest = read_manifest(folder)
    if (obstacle := _obstacle(folder, manifest, has_model=model is not None)) is None:
        with tempfile.TemporaryDirectory(prefix="cudasafe-") as name, progress() as show:
            scratch = Path(name)
            request = {"bundle": str(folder), "device": str(device), "time_limit": time_limit}
            (scratch / REQUEST).write_text(json.dumps(request | {"import_path": import_path(manifest.setup)}))
            if model is not None:
                import cloudpickle

                (scratch / MODEL).write_bytes(cloudpickle.dumps(model))
            obstacle = run_child(f"{__package__}.child", scratch, time_limit + _TIME_FOR_IMPORTS, show)
            report = read_report(scratch) if obstacle is None else None
    if obstacle is not None or report is None:
        report = bare_report(folder, manifest, "replay_failed", f"The replay failed for its own reasons: {obstacle}.")
    if model is None:  # a trial of a fix says nothing about the crash
        with suppress(OSError):  # the bundle may be read-only
            add_file(folder, REPORT, report.to_json())
    return report


def bare_report(folder: Path, manifest: Manifest, verdict: Verdict, explanation: str | None = None) -> Report:
    """What is known without a replay."""
    from .._diagnose.summary import summarise_step

    batch = []
    with suppress(BundleError, IndexError):
        batch = summarise_step(folder / manifest.suspects[-1].file)
    return Report(
        verdict,
        str(folder),
        manifest.cause.headline,
        surfaced_step=manifest.cause.step,
        suspects=[record.step for record in manifest.suspects],
        explanation=explanation,
        batch=batch,
    )


def _obstacle(folder: Path, manifest: Manifest, has_model: bool) -> str | None:
    files = [record.file for record in manifest.steps] + [anchor.file for anchor in manifest.anchors]
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise BundleError(f"{folder} lacks {missing[0]}. Copy the whole folder again.")
    if not manifest.suspects:
        return "no step was under way when the device died"
    if not manifest.anchors:
        return "the bundle holds only batches, because the model had not been saved"
    if not has_model and any(anchor.contents == "no_module" for anchor in manifest.anchors):
        return "the model could not be saved, so it needs a freshly built one: replay(path, model=...)"
    return None
