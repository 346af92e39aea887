"""Write the checkpoint that a bundle can give. A fresh process does it, because that runs the bundle's code."""

import os
import shutil
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._bundle.bundle import is_diagnosed, read_report
from .._bundle.manifest import BundleError, SnapshotInfo, read_manifest
from .._bundle.resume import KEY, CannotResume, check_resumable, resume_of, snapshot_to_resume
from .._bundle.saving import this_writer
from .._launch.replay import open_for_replay, replay
from .._replay import calls, spawn
from .._report.model import Resume
from .._report.report import Report
from .._util.bugs import PACKAGE
from .._util.signals import unwinding

_WRITERS = {  # by the manifest's `loop`
    "lightning": "_loops.lightning.checkpoint",
    "plain": "_loops.plain.checkpoint",
    "huggingface": "_loops.huggingface.checkpoint",
}


@dataclass(frozen=True)
class Rescue:
    """What the fresh process is asked to do."""

    bundle: Path
    snapshot: SnapshotInfo
    output: Path
    import_path: list[str]
    cwd: str
    had_gpu: bool


def diagnosed(bundle: Path) -> Report:
    """Return the bundle's report. It is made now if the crashed process died before making it."""
    return (is_diagnosed(bundle) and read_report(bundle)) or replay(bundle)


def write_checkpoint(bundle: Path, output: Path, time_limit: float = spawn.NO_LIMIT) -> Resume:
    """Write the file or folder, whole or not at all. Raises CannotResume, and BundleError for a damaged bundle."""
    check_resumable(bundle, read_manifest(bundle))
    manifest, _ = open_for_replay(bundle, has_model=False)
    if manifest.setup.loop not in _WRITERS:
        raise CannotResume(f"it is from a {manifest.setup.loop!r} loop, which has no checkpoints that we can write")
    report = diagnosed(bundle)  # only the culprit's step says which weights are sound
    snapshot = snapshot_to_resume(bundle, manifest, report)
    resume = resume_of(bundle, manifest, report)
    prefix = f".cudasafe-{this_writer()}-"  # If we are killed, a later start can then tell that and remove it.
    with unwinding(), tempfile.TemporaryDirectory(prefix=prefix, dir=output.absolute().parent) as name:
        scratch = Path(name)
        setup = manifest.setup
        written = scratch / "written.ckpt"
        rescue = Rescue(bundle, snapshot, written, spawn.import_path(setup), os.getcwd(), setup.device != "cpu")
        refusal, ending = calls.call(f"{PACKAGE}.{_WRITERS[setup.loop]}", scratch, rescue, time_limit)
        if refusal:
            raise CannotResume(refusal)
        if ending.trial_error:
            raise BundleError(f"The checkpoint could not be written: {ending.trial_error}.")
        if output.is_dir() or written.is_dir():  # a folder cannot be replaced in one move
            remove_checkpoint(output)
        written.replace(output)
    assert resume is not None
    return resume


def remove_checkpoint(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_rescued(file: Path) -> bool:
    """Return whether `write_checkpoint` made this checkpoint, without unpickling anything."""
    if file.is_dir():
        marker = file / KEY  # It was written last. A later run may have saved its own work in the folder.
        return marker.exists() and all(each.stat().st_ctime_ns <= marker.stat().st_ctime_ns for each in file.iterdir())
    with suppress(OSError, zipfile.BadZipFile, StopIteration), zipfile.ZipFile(file) as archive:
        return KEY.encode() in archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    return False
