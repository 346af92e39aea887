"""Which snapshot of a bundle a run can go on from. Standard library only."""

from pathlib import Path

from .._report.model import Diagnosis, Resume
from .._report.wording import position
from .manifest import BISECT, BundleError, Manifest, SnapshotInfo, StepInfo

KEY = "lightning_cudasafe_resume"  # of what a checkpoint holds beyond Lightning's own

_PARTIAL = {
    "sharded": "the weights were sharded across ranks, and were not saved",
    "no_weights": "the weights are partial: they did not fit the memory budget. Raise `memory_budget`",
    "no_optimizer_state": "the state is partial: the optimizer's did not fit the memory budget. Raise `memory_budget`",
    "no_module": "the model could not be pickled, so its optimizers and hooks were not saved",
}


class CannotResume(BundleError):
    """A bundle can give no checkpoint."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"This bundle can give no checkpoint: {self.reason}."


def check_resumable(folder: Path, manifest: Manifest) -> list[SnapshotInfo]:
    """All that can be said without a diagnosis. Returns the snapshots that hold a whole state of training."""
    if manifest.follows:
        raise CannotResume(f"another rank failed first, and the weights are in {folder.with_name(manifest.follows)}")
    if manifest.setup.entry != "fit":
        raise CannotResume(f"it is from `{manifest.setup.entry}`, so no training was lost")
    if (folder / BISECT).exists():
        raise CannotResume("it is the reduced case of a bisect. Give the bundle of the crash")
    if not manifest.setup.resumable:
        raise CannotResume("it lacks the loop's progress and the loader's place, which earlier releases did not record")
    if not manifest.snapshots:
        raise CannotResume("it holds only batches, because the model had not been saved")
    if not (trained := [snapshot for snapshot in manifest.snapshots if snapshot.step.stage == "train"]):
        raise CannotResume("it holds no state from after the sanity check, so start the run again")
    if not (trained := [snapshot for snapshot in trained if not snapshot.mid_update]):
        raise CannotResume("all its weights are from the middle of a batch or of an accumulation of gradients")
    if whole := [snapshot for snapshot in trained if snapshot.contents == "full" and not snapshot.outline]:
        return whole
    if trained[-1].outline and trained[-1].contents not in ("sharded", "no_module"):
        raise CannotResume("the weights are partial: the process ended, or the disk was full, before they were written")
    raise CannotResume(_PARTIAL[trained[-1].contents])


def snapshot_to_resume(folder: Path, manifest: Manifest, report: Diagnosis) -> SnapshotInfo:
    """The latest from before anything went wrong. A bad batch may have spoiled the weights long before the crash."""
    whole = check_resumable(folder, manifest)
    first = first_spoiled(manifest, report)
    if first is None:
        raise CannotResume("no step was under way, so it is not known which weights are sound")
    if not (before := [snapshot for snapshot in whole if snapshot.serial <= first.serial]):
        raise CannotResume(f"all its weights are from after the culprit's step ({position(first.step)})")
    finite = [snapshot for snapshot in before if snapshot.finite]  # as much so as the run's first snapshot
    if not finite or (report.blame == "state" and all(snapshot.finite for snapshot in manifest.snapshots)):
        raise CannotResume("its weights are non-finite: they already held NaN or infinity")
    return finite[-1]


def first_spoiled(manifest: Manifest, report: Diagnosis) -> StepInfo | None:
    """The culprit's step, or without one the earliest in which the fault may lie."""
    named = [each.step for each in (report.culprit, report.origin) if each]
    is_found = report.verdict in ("reproduced", "device_only") and report.step is not None
    return next(
        (each for each in manifest.steps if each.step in (*named, report.step) or (each.suspect and not is_found)), None
    )


def resume_of(folder: Path, manifest: Manifest, report: Diagnosis) -> Resume | None:
    try:
        step = snapshot_to_resume(folder, manifest, report).step.global_step
    except CannotResume:
        return None
    return Resume(step, max((report.step or manifest.cause.step).global_step - step, 0))
