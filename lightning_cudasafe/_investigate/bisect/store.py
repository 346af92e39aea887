"""One epoch on disk, in a bundle's format. It is written step by step, so that it outlives a process that aborts."""

import json
import shutil
import signal
from dataclasses import asdict, replace
from pathlib import Path

from ..._bundle.manifest import MANIFEST, Cause, Manifest, StepRecord, read_manifest
from ..._bundle.pickling import Pickled
from ..._report.loading import from_plain
from .request import REFUSAL, BisectError

_JOURNAL = "steps.jsonl"
_CAUSE = "cause.json"
_FINISHED = "finished"
_CRASH_SIGNALS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL}


class Store:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._asked = folder, limit
        self._limit, self._used = limit, 0
        self.steps: list[StepRecord] = []

    def begin(self, manifest: Manifest, anchor: Pickled) -> None:
        """Forgets the epoch before."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.steps, self._used = [], 0
        self._limit = min(self._asked, shutil.disk_usage(self.folder).free // 2)
        self._write(manifest.anchors[0].file, anchor)
        (self.folder / MANIFEST).write_text(json.dumps(asdict(manifest)))

    def add(self, record: StepRecord, contents: Pickled) -> None:
        self._write(record.file, contents)
        with (self.folder / _JOURNAL).open("a") as journal:
            journal.write(json.dumps(asdict(record)) + "\n")
        self.steps.append(record)

    def expect(self, size: int) -> None:
        if self._used + size > self._limit:
            cause = "the disk limit" if self._limit == self._asked else "half of the free disk space"
            raise BisectError(
                f"The epoch needs more than {self._limit / 2**20:,.1f} MiB, which is {cause}, after "
                f"{len(self.steps)} steps. Raise disk_limit (--disk-limit), choose a larger disk with dirpath "
                "(--dirpath), or bisect the crash's bundle."
            )

    def finish(self, cause: Cause | None) -> None:
        if cause is not None:
            (self.folder / _CAUSE).write_text(json.dumps(asdict(cause)))
        if self.steps:
            (self.folder / _FINISHED).touch()

    def refuse(self, message: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / REFUSAL).write_text(message, encoding="utf-8")

    def _write(self, name: str, pickled: Pickled) -> None:
        self.expect(pickled.nbytes)
        self._used += pickled.write(self.folder / name)


def has_ended(recording: Path) -> bool:
    """Whether a crash or a refusal is on record, which a script's later runs must not overwrite."""
    return any(recording.glob(f"*/{_CAUSE}")) or any(recording.glob(f"*/{REFUSAL}"))


def collect(recording: Path, error: str | None, status: int) -> Path | None:
    """Once the run is over: the crashed rank's folder, made a bundle, or None if nothing failed."""
    for cause in sorted(recording.glob(f"*/{_CAUSE}")):
        if (cause.parent / _FINISHED).exists():
            return _complete(cause.parent, from_plain(Cause, json.loads(cause.read_bytes())))
    for refusal in recording.glob(f"*/{REFUSAL}"):
        raise BisectError(refusal.read_text(encoding="utf-8"))
    ranks = [journal.parent for journal in recording.glob(f"*/{_JOURNAL}")]
    if status in _CRASH_SIGNALS and len(ranks) == 1 and not (ranks[0] / _FINISHED).exists():
        return _complete(ranks[0], None)
    if error is not None:
        raise BisectError(f"The run ended, but not by a failure in one of its steps: {error}")
    if not ranks:
        raise BisectError("The run made no step with a Lightning Trainer, so there is nothing to search.")
    return None


def _complete(folder: Path, cause: Cause | None) -> Path:
    manifest = read_manifest(folder)
    with (folder / _JOURNAL).open() as journal:
        steps = [from_plain(StepRecord, json.loads(line)) for line in journal if line.endswith("\n")]
    cause = cause or replace(manifest.cause, step=steps[-1].step)
    failed = max(record.serial for record in steps if record.step == cause.step)
    steps = [replace(record, suspect=record.serial >= failed) for record in steps]
    (folder / MANIFEST).write_text(json.dumps(asdict(replace(manifest, cause=cause, steps=steps))))
    return folder
