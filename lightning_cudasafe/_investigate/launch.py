"""`replay`: hand a bundle to a fresh process, and bring its report back."""

import json
import os
import platform
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._bundle.bundle import bundle_folder, read_report
from .._bundle.integrity import holds_bytecode, verify
from .._bundle.manifest import REPORT, BundleError, Manifest, read_manifest
from .._bundle.seal import add_file
from .._replay.process import import_path, run_child
from .._report.announce import progress
from .._report.model import Report, Verdict

DEFAULT_TIME_LIMIT = 240.0
REQUEST = "request.json"
MODEL = "model.safetensors"

_TIME_FOR_IMPORTS = 45  # seconds, on top of the limit


def replay(
    path: str | os.PathLike[str], *, device: str = "cpu", model: Any = None, time_limit: float = DEFAULT_TIME_LIMIT
) -> Report:
    """Run a bundle's suspect steps again in a fresh process, and diagnose the failure.

    This runs the code in the bundle, so only replay bundles that you trust.

    Args:
        path: The bundle's folder.
        device: Where to start. From "cpu", the replay moves to the run's device if it has to and can.
        model: A freshly built module to use instead of the saved one, to try a fix; or a function that builds one.
        time_limit: Seconds that all trials together may take.

    Raises:
        BundleError: If the folder is not a whole bundle that this release can read.
    """
    folder = bundle_folder(path)
    manifest, obstacle = open_for_replay(folder, has_model=model is not None)
    report = None
    if obstacle is None:
        with tempfile.TemporaryDirectory(prefix="cudasafe-") as name, progress() as show:
            write_request(Path(name), folder, str(device), model, time_limit)
            obstacle = run_child(f"{__package__}.child", Path(name), time_limit + _TIME_FOR_IMPORTS, show).trouble
            report = read_report(Path(name)) if obstacle is None else None
    report = report or failed_report(folder, manifest, obstacle)
    if model is None:  # a trial of a fix says nothing about the crash
        with suppress(OSError):  # the bundle may be read-only
            add_file(folder, REPORT, report.to_json())
    return report


def open_for_replay(folder: Path, *, has_model: bool) -> tuple[Manifest, str | None]:
    """The manifest of an intact bundle, and why it cannot be replayed, if it cannot."""
    manifest = read_manifest(folder)
    verify(folder, manifest)
    theirs, ours = manifest.setup.versions["python"], platform.python_version()
    if theirs.split(".")[:2] != ours.split(".")[:2] and holds_bytecode(folder, manifest):
        raise BundleError(
            f"{folder} holds code compiled by Python {theirs}, and this is {ours}. Replay it with {theirs}."
        )
    if not manifest.suspects:
        return manifest, "no step was under way when the device died"
    if not manifest.anchors:
        return manifest, "the bundle holds only batches, because the model had not been saved"
    if not has_model and any(anchor.contents == "no_module" for anchor in manifest.anchors):
        return manifest, "the model could not be saved, so give a freshly built one with --model or model="
    return manifest, None


def write_request(scratch: Path, folder: Path, device: str, model: Any, time_limit: float) -> None:
    path = import_path(read_manifest(folder).setup)
    request = {
        "bundle": str(folder),
        "device": device,
        "time_limit": time_limit,
        "import_path": path,
        "cwd": os.getcwd(),
    }
    (scratch / REQUEST).write_text(json.dumps(request))
    if model is not None:
        from .._replay import fresh_model

        fresh_model.save(model, scratch / MODEL)


def failed_report(folder: Path, manifest: Manifest, reason: str | None) -> Report:
    return bare_report(folder, manifest, "replay_failed", f"The replay failed for its own reasons: {reason}.")


def bare_report(folder: Path, manifest: Manifest, verdict: Verdict, explanation: str | None = None) -> Report:
    """What is known without a replay."""
    from .._diagnose.summary import summarise_step

    return Report(
        verdict,
        str(folder),
        manifest.cause.headline,
        surfaced_step=manifest.cause.step,
        suspects=[record.step for record in manifest.suspects],
        explanation=explanation,
        device_error=manifest.cause.device_error,
        error_code=manifest.cause.error_code,
        batch=summarise_step(folder / manifest.suspects[-1].file) if manifest.suspects else [],
    )
