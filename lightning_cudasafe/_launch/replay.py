"""`replay`: hand a bundle to the investigating process, and bring its answer back."""

import os
import pickle
import platform
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from .._bundle.bundle import bundle_folder, earlier_report, save_report
from .._bundle.integrity import holds_bytecode, verify
from .._bundle.manifest import BARE, BundleError, Manifest, read_manifest
from .._bundle.resume import resume_of
from .._diagnose import stepless
from .._diagnose.options import DEFAULT_TIME_LIMIT, BisectOptions
from .._replay.calls import call
from .._replay.spawn import NO_LIMIT, Ending, import_path
from .._report.model import UNFINISHED, Advice, Caveat
from .._report.report import Report
from .._util.signals import unwinding
from .request import MODEL, QUESTION, READING, RECORDS, Request

if TYPE_CHECKING:
    from .._report.bisection import Bisection
    from .datasets import Datasets

FreshModel = Callable[..., object] | str  # a module, a function that builds one, or the command's "module:factory"

_TIME_FOR_IMPORTS = 45  # seconds, on top of the limit


def replay(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    model: FreshModel | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> Report:
    """Run a bundle's suspect steps again in a fresh process, and diagnose the failure.

    This runs the code in the bundle, so only replay bundles that you trust.

    The bundle's report.json is replaced only if this replay finds more, or as much where that report was unfinished.

    Args:
        path: The bundle's folder.
        device: Where to start. From "cpu", the replay moves to the run's device if it has to and can.
        model: A freshly built module to use instead of the saved one, to try a fix; or a function that builds one.
        time_limit: Seconds that all trials together may take.

    Raises:
        BundleError: If the folder is not a whole bundle that this release can read.
    """
    return diagnose_bundle(bundle_folder(path), str(device), model, time_limit)


def diagnose_bundle(
    folder: Path, device: str, model: FreshModel | None, time_limit: float, datasets: "Datasets | None" = None
) -> Report:
    """Diagnose a bundle. Only the crashed process has `datasets`."""
    deadline = time.monotonic() + time_limit
    manifest, obstacle = open_for_replay(folder, has_model=model is not None)
    # These need torch, so they are imported only once the bundle has opened.
    from .._diagnose.reports import bare_report, out_of_time
    from .._diagnose.witnessed import with_witness

    report = None
    ending = Ending(0, obstacle)
    earlier = earlier_report(folder)
    if model is None:
        witnessed_report(folder)  # this process may be killed in the replay or the count
    if obstacle is None:
        with unwinding(), tempfile.TemporaryDirectory(prefix="cudasafe-", ignore_cleanup_errors=True) as scratch:
            if model is not None:
                from .._replay import fresh_model

                fresh_model.save(model, Path(scratch, MODEL))
            report, ending = investigate(Path(scratch), folder, device, time_limit, None, False, datasets)
    if manifest.setup.loop == BARE:
        report = stepless.explained(bare_report(folder, manifest, "replay_failed"), manifest)
    elif not isinstance(report, Report):
        explanation = f"The replay failed for its own reasons: {ending.trial_error}."
        report = bare_report(folder, manifest, "replay_failed", explanation)
    if ending.is_late:
        finished = [caveat for caveat in report.caveats if caveat.code != UNFINISHED]
        report = replace(report, caveats=[*finished, out_of_time(None)])
    elif ending.trial_error and any(caveat.code == UNFINISHED for caveat in report.caveats):
        report = replace(report, advice=[*report.advice, Advice(f"The diagnosis ended early: {ending.trial_error}.")])
    if model is None:  # a trial of a fix says nothing about the crash
        screen = datasets.screen if datasets else None
        report = with_witness(report, folder, manifest, screen, deadline - time.monotonic())
        report = replace(report, resume=resume_of(folder, manifest, report))
        save_report(folder, report, earlier)
    return report


def witnessed_report(folder: Path, datasets: "Datasets | None" = None, time_limit: float = 0) -> Report | None:
    """Return the witness's report if it saw the fault, and save that until a replay has more to say."""
    manifest = read_manifest(folder)
    if not (manifest.cause.witness_log and manifest.cause.witness_log.witnesses):
        return None
    from .._diagnose.reports import bare_report
    from .._diagnose.witnessed import with_witness

    bare = bare_report(folder, manifest, "replay_failed")
    report = with_witness(bare, folder, manifest, datasets.screen if datasets else None, time_limit)
    if report.verdict != "witnessed":
        return None
    report = replace(report, caveats=[Caveat(UNFINISHED, "No replay has checked this yet.")])
    save_report(folder, report, earlier_report(folder))
    return report


def open_for_replay(folder: Path, *, has_model: bool) -> tuple[Manifest, str | None]:
    """Verify a bundle, and return its manifest and the reason why it cannot be replayed, if there is one."""
    manifest = read_manifest(folder)
    verify(folder, manifest)
    theirs = manifest.setup.versions["python"]
    ours = platform.python_version()
    if theirs.split(".")[:2] != ours.split(".")[:2] and holds_bytecode(folder, manifest):
        raise BundleError(
            f"{folder} holds code compiled by Python {theirs}, and this is {ours}. Replay it with {theirs}."
        )
    if manifest.setup.loop == BARE:
        return manifest, stepless.REASON
    if not manifest.suspects:
        return manifest, "no step was under way when the device died"
    if not manifest.snapshots:
        return manifest, "the bundle holds only batches, because the model had not been saved"
    if not has_model and any(snapshot.contents == "no_module" for snapshot in manifest.snapshots):
        return manifest, "the model could not be saved, so give a freshly built one with --model or model="
    return manifest, None


def investigate(
    scratch: Path,
    folder: Path,
    device: str,
    seconds: float,
    bisect: BisectOptions | None,
    is_fresh: bool,
    datasets: "Datasets | None" = None,
) -> "tuple[Report | Bisection | None, Ending]":
    """Run the investigating process, and return its latest answer, if it has given one, and how it ended."""
    path = import_path(read_manifest(folder).setup)
    request = Request(str(folder), path, os.getcwd(), device, seconds, bisect, is_fresh, datasets is not None)
    limit = NO_LIMIT if bisect else min(seconds + _TIME_FOR_IMPORTS, NO_LIMIT)  # a bisect ends with a diagnosis

    def answer_question(line: str) -> None:
        if datasets is not None and line == READING:
            (scratch / RECORDS).unlink(missing_ok=True)
            datasets.answer(pickle.loads((scratch / QUESTION).read_bytes()), scratch / RECORDS)
            (scratch / QUESTION).unlink()

    answer, ending = call(
        f"{__package__}.child", scratch, request, limit, is_interruptible=bisect is not None, on_line=answer_question
    )
    if isinstance(answer, Exception):
        raise answer
    return answer, ending
