"""Choose the snapshot of a bundle from which a run can go on. Standard library only."""

from pathlib import Path

from .._report.model import Diagnosis, Resume
from .._report.wording import position
from .manifest import BARE, BISECT, BundleError, Manifest, SnapshotInfo, StepInfo

KEY = "lightning_cudasafe_resume"  # under which a checkpoint holds what we add to Lightning's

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
    """Return the snapshots that hold a whole state of training, or raise CannotResume. It needs no diagnosis."""
    if manifest.setup.loop == BARE:
        raise CannotResume(
            "it is from a plain script without `watch`, whose weights are not recorded. Resume from the script's own "
            "checkpoint, and add `watch` to its loop so that the next crash saves them"
        )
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
    trained = [snapshot for snapshot in manifest.snapshots if snapshot.step.stage == "train"]
    if not trained:
        raise CannotResume("it holds no state from after the sanity check, so start the run again")
    trained = [snapshot for snapshot in trained if not snapshot.mid_update]
    if not trained:
        raise CannotResume("all its weights are from the middle of a batch or of an accumulation of gradients")
    if whole := [snapshot for snapshot in trained if snapshot.contents == "full" and not snapshot.outline]:
        return whole
    if trained[-1].outline and trained[-1].contents not in ("sharded", "no_module"):
        raise CannotResume("the weights are partial: the process ended, or the disk was full, before they were written")
    raise CannotResume(_PARTIAL[trained[-1].contents])


def snapshot_to_resume(folder: Path, manifest: Manifest, report: Diagnosis) -> SnapshotInfo:
    """Return the latest snapshot from before anything went wrong, or raise CannotResume.

    A bad batch may have spoiled the weights long before the crash.
    """
    whole = check_resumable(folder, manifest)
    first = first_spoiled(manifest, report)
    if first is None:
        raise CannotResume("no step was under way, so it is not known which weights are sound")
    before = [snapshot for snapshot in whole if snapshot.serial <= first.serial]
    if not before:
        raise CannotResume(f"all its weights are from after the culprit's step ({position(first.step)})")
    finite = [snapshot for snapshot in before if snapshot.finite]  # as finite as the run's first snapshot
    if not finite or (report.blame == "state" and all(snapshot.finite for snapshot in manifest.snapshots)):
        raise CannotResume("its weights are non-finite: they already held NaN or infinity")
    return finite[-1]


def first_spoiled(manifest: Manifest, report: Diagnosis) -> StepInfo | None:
    """Return the culprit's step, or without a culprit the earliest step in which the fault may lie."""
    named = [each.step for each in (report.culprit, report.origin) if each]
    is_found = report.verdict in ("reproduced", "device_only") and report.step is not None
    for info in manifest.steps:
        if info.step in (*named, report.step) or (info.suspect and not is_found):
            return info
    return None


def resume_of(folder: Path, manifest: Manifest, report: Diagnosis) -> Resume | None:
    """Return where a checkpoint from this bundle would resume, or None if it can give none."""
    try:
        step = snapshot_to_resume(folder, manifest, report).step.global_step
    except CannotResume:
        return None
    return Resume(step, max((report.step or manifest.cause.step).global_step - step, 0))
