"""Turn a run's steps and snapshots into a bundle: first the evidence, then the weights. Standard library only.

After each stage the bundle is valid, so a full disk or a kill costs only the stages that are left.

The stages are the suspects and a few healthy steps, the model without its large tensors, the weights, and then older
steps. Each ends with a rename, so the manifest names only whole files.
"""

import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from .._report.wording import counted
from .._util import secrets
from . import jobs
from .byte_ranges import ByteRange, outline, structure_of
from .manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Cause,
    FrozenInfo,
    LossEntry,
    Manifest,
    Setup,
    SnapshotInfo,
    StepInfo,
    read_manifest,
)
from .saving import add_file, extend, folder_of, holding, save_bundle
from .scrubbing import learn_from, scrubbed_file

BundleParts = Sequence[tuple[StepInfo | SnapshotInfo | FrozenInfo, ByteRange]]

_FIRST_HEALTHY_STEPS = 4
_WORTH_AN_OUTLINE = 2**16  # bytes by which an outline must be smaller than its snapshot


class TooManyBundles(Exception):
    """`max_bundles` is reached. Its message is for the user."""


@dataclass(frozen=True)
class PendingBundle:
    """Where a run's bundle goes, and what its manifest says besides the steps and snapshots."""

    dirpath: Path
    max_bundles: int
    rank: int
    setup: Setup
    url: str | None = None  # where a copy goes
    witness_file: int | None = None  # the ring's descriptor, for the crash writer
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.time)
    cause: Cause | None = None
    created: str = ""
    history: list[LossEntry] = field(default_factory=list)

    def because(self, cause: Cause, history: Sequence[LossEntry] = ()) -> "PendingBundle":
        """Return a copy that has the crash's cause and time."""
        return replace(
            self, cause=cause, history=list(history), created=datetime.now(UTC).isoformat(timespec="seconds")
        )

    def manifest(self, steps: list[StepInfo], snapshots: list[SnapshotInfo]) -> Manifest:
        assert self.cause is not None
        cause, setup = secrets.known().scrub_fields((self.cause, self.setup))
        return Manifest(
            FORMAT_VERSION,
            self.run_id,
            self.rank,
            self.created,
            cause,
            setup,
            steps,
            snapshots,
            saved_at=time.time(),
            history=self.history,
        )

    def save_evidence(self, parts: BundleParts, say: Callable[[str], None]) -> Path:
        """Save a bundle with the suspect steps and a few healthy ones, and return its folder."""
        secrets.start_over()
        latest_step = [(info, data) for info, data in parts if isinstance(info, StepInfo)][-1:]
        for _, data in [*_best_first(parts)[:1], *latest_step]:  # the error's message may quote what these hold
            learn_from(structure_of(data))
        try:
            return self._save_in(self.dirpath, parts)
        except OSError as error:
            say(f"{self.dirpath} cannot be written to ({error}), so the temporary folder will be tried.")
            return self._save_in(Path(tempfile.gettempdir()), parts)

    def _save_in(self, dirpath: Path, parts: BundleParts) -> Path:
        steps = [info for info, _ in parts if isinstance(info, StepInfo)]
        healthy = [step for step in steps if not step.suspect]
        suspects = [step for step in steps if step.suspect]
        manifest = self.manifest(healthy[-_FIRST_HEALTHY_STEPS:] + suspects, [])
        if (folder_of(dirpath, manifest) / MANIFEST).exists():  # the process had got this far before it died
            return folder_of(dirpath, manifest)
        with jobs.claiming_lead(dirpath, self.setup.job, self.started) as leader:
            if leader is None:
                self._check_room(dirpath, manifest.cause)
            files = {info.file: scrubbed_file(data) for info, data in parts if info.file in manifest.data_files}
            folder = save_bundle(dirpath, replace(manifest, follows=leader.name if leader else None), files)
            keep_out_of_git(folder)
            if self.setup.job and leader is None:
                jobs.begin_work(folder)
        return folder

    def _check_room(self, dirpath: Path, cause: Cause) -> None:
        others = [manifest for _, manifest in jobs.manifests_in(dirpath) if not manifest.follows]
        held = sum(_counts_against(other.cause, cause) for other in others)
        if held >= self.max_bundles:
            raise TooManyBundles(
                f"This crash was not saved: {dirpath} already holds {counted(held, 'bundle')}, "
                f"and max_bundles={self.max_bundles} keeps a restart loop from filling the disk. "
                "Delete some, give another `dirpath`, or raise `max_bundles`."
            )


def keep_out_of_git(folder: Path) -> None:
    """Give a bundle inside a Git repository a `.gitignore`, or `git add .` would add its training data."""
    with suppress(OSError):
        if any((parent / ".git").exists() for parent in folder.resolve().parents):
            add_file(folder, ".gitignore", "*\n")


def _counts_against(old: Cause, new: Cause) -> bool:
    """Return whether an old crash counts towards `max_bundles` when a new one is saved.

    Only crashes that are at least as severe count, so that typos in development leave room for a real fault. A mistyped
    index raises the same exception as a bad value. So such exceptions count only if they are from the same line.
    """
    if old.kind == new.kind == "exception" and new.is_about_a_value:
        return old.is_about_a_value and old.source == new.source
    return _severity(old) >= _severity(new)


def _severity(cause: Cause) -> int:
    """Rank a dead GPU or a non-finite loss highest, and then an abort or an exception about a value."""
    if cause.kind in ("device_fault", "nonfinite_loss"):
        return 2
    return int(cause.kind == "abort" or cause.is_about_a_value)


def add_model(folder: Path, parts: BundleParts, say: Callable[[str], None]) -> bool:
    """Add the best snapshot without its large tensors, which is quick. Return whether there was room."""
    snapshots = _best_first(parts)
    if not snapshots:
        return True
    best, data = snapshots[0]
    small = outline(data)
    if not best.frozen and small.length > data.length - _WORTH_AN_OUTLINE:
        return _add(folder, [(best, data)], say)
    contents = best.contents if best.contents in ("no_module", "sharded") else "no_weights"
    return _add(folder, [(replace(best, contents=contents, frozen=False, outline=True), small)], say)


def add_the_rest(folder: Path, parts: BundleParts, say: Callable[[str], None]) -> None:
    """Add the weights that a replay needs most, then the older steps, then the other weights, until a write fails."""
    frozen = [(info, data) for info, data in parts if isinstance(info, FrozenInfo)]
    stages: list[BundleParts] = [
        [(snapshot, data), *(frozen if snapshot.frozen else [])] for snapshot, data in _best_first(parts)
    ]
    stages.insert(1, [(info, data) for info, data in parts if isinstance(info, StepInfo) and not info.suspect])
    if read_manifest(folder).follows:
        return
    for stage in stages:
        if not _add(folder, stage, say):
            break


def _best_first(parts: BundleParts) -> list[tuple[SnapshotInfo, ByteRange]]:
    """Return the snapshots, preferring those from before the suspects, then finite ones, then later ones."""
    snapshots = [(info, data) for info, data in parts if isinstance(info, SnapshotInfo)]
    first_suspect = min((info.serial for info, _ in parts if isinstance(info, StepInfo) and info.suspect), default=0)

    def preference(part: tuple[SnapshotInfo, ByteRange]) -> tuple[bool, bool, int]:
        snapshot, _ = part
        return snapshot.serial <= first_suspect, snapshot.finite, snapshot.serial

    return sorted(snapshots, key=preference, reverse=True)


def _add(folder: Path, stage: BundleParts, say: Callable[[str], None]) -> bool:
    """Add the parts that the bundle does not have yet, and return whether they could be written."""
    with holding(folder) as manifest:
        has_weights = any(not snapshot.outline for snapshot in manifest.snapshots)
        new = [(info, data) for info, data in stage if info.file not in manifest.files]
        snapshots = [info for info, _ in new if isinstance(info, SnapshotInfo)]
        if not new or (has_weights and any(snapshot.outline for snapshot in snapshots)):
            return True
        steps = [*manifest.steps, *(info for info, _ in new if isinstance(info, StepInfo))]
        replaces_outline = bool(snapshots)
        snapshots += [snapshot for snapshot in manifest.snapshots if not (replaces_outline and snapshot.outline)]
        grown = replace(manifest, steps=sorted(steps, key=_serial), snapshots=sorted(snapshots, key=_serial))
        try:
            extend(folder, grown, {info.file: scrubbed_file(data) for info, data in new})
        except OSError as error:
            if has_weights:
                lacks = "some older steps or weights"
            else:
                lacks = "the weights" if manifest.snapshots else "the model"
            say(f"The bundle has its latest batches, but {lacks} could not be added ({error}).")
            return False
    return True


def _serial(info: StepInfo | SnapshotInfo) -> int:
    return info.serial
