"""One epoch on disk, in a bundle's format. It is written step by step, so that it outlives a process that aborts.

Steps that the run never reached get a seed, so a fault that needs one particular draw is not found in them.
"""

import json
import math
import pickle
import shutil
import signal
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn, Protocol

import torch

from .._bundle.manifest import MANIFEST, Cause, SnapshotInfo, StepInfo, read_manifest
from .._bundle.pending import PendingBundle
from .._bundle.pickling import Pickled
from .._bundle.step_file import Moment, take_step_apart
from .._data.indices import LoaderIndices
from .._diagnose.options import BisectError
from .._record.crash import is_unrelated, nonfinite_loss
from .._record.items import ItemSaver, SavedItems
from .._record.loop import LoopState
from .._record.place import StepStart
from .._record.ring_buffer.index import BACKWARD, BETWEEN_STEPS, PHASES
from .._record.setup import changeable_setup, compiled_functions, describe_setup
from .._record.snapshots.state import StatePickler
from .._report.from_json import from_plain
from .._report.model import Step
from .._util import secrets
from .._util.device import Device
from .._util.errors import explained, headline

Upcoming = tuple[object, Step, int]  # a batch, its step, and the number of loaders

_JOURNAL = "steps.jsonl"
_TIME_FOR_ALL_ITEMS = 1800  # seconds
_FIRST_SEED = 100  # larger than any seed that the judge tries
_CRASHED = "crashed"
_HEALTHY = "healthy"
_REFUSAL = "refusal.txt"
_CRASH_SIGNALS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL}


class EpochLoop(LoopState, Protocol):
    """What a bisect needs of a loop, beyond its LoopState."""

    def is_raised_by_callback(self, error: BaseException) -> bool: ...

    def remaining_batches(self, recorded: list[Step]) -> Iterator[Upcoming]:
        """Yield the batches that the epoch would still have had, without running a step or calling the device."""


class EpochStore:
    """Writes one rank's epoch to a folder. It waits for the device after each step, so only the latest is suspect."""

    quiet_until = -math.inf

    def __init__(self, loop: EpochLoop, folder: Path, limit: int, find_all: bool, stop_on_nonfinite: bool) -> None:
        self._loop = loop
        self._device = Device(loop.device)
        self._folder = folder / f"rank{loop.rank}"
        self._disk_limit = limit
        self._find_all = find_all
        self._setup = describe_setup(loop, stop_on_nonfinite)
        self._steps: list[StepInfo] = []
        self._settings: dict[str, bytes] = {}  # the latest of each stage
        self.phase = PHASES[BETWEEN_STEPS]
        if find_all and self._setup.world_size > 1:
            self._refuse("Each rank sees only part of the data. To list every bad sample, run on one device.")

    def enter(self, phase: int) -> None:
        self.phase = PHASES[phase]

    def add(self, start: StepStart, batch: object, moment: Moment, may_snapshot: bool, may_defer: bool) -> None:
        info = start.info()
        step = info.step
        if not self._steps or _epoch_of(self._steps[-1].step) != _epoch_of(step):
            self._begin_epoch(step)
        self._write_step(info, batch, moment)

    def amend(self, start: StepStart, batch: object, moment: Moment) -> None:
        self._steps.pop()
        self._write_step(start.info(), batch, moment)

    def begin_backward(self, loss: torch.Tensor) -> None:
        self.enter(BACKWARD)
        if self._setup.stop_on_nonfinite and loss.numel() == 1 and not math.isfinite(loss.item()):
            raise nonfinite_loss(self._steps[-1].step)

    def demand_snapshot(self) -> None:
        """Do nothing: only Lightning's runs are searched by the epoch, and those never demand a snapshot."""

    def note_loop_event(self, loop_event: str) -> None:
        """Do nothing: a search leaves steps out, so it runs only the start hooks that its steps need."""

    def end_step(self) -> None:
        self._device.wait()
        self.enter(BETWEEN_STEPS)

    def poll(self, has_ended: bool = False) -> None:
        self._device.wait()
        if has_ended and self._steps:
            (self._folder / _HEALTHY).touch()

    def save_bundle(self, cause: Cause, error: Exception, indices: LoaderIndices) -> None:
        is_exception = cause.kind == "exception"
        if is_exception and is_unrelated(error):  # a tuner may well catch it
            return
        if cause.phase == PHASES[BETWEEN_STEPS] or (is_exception and self._loop.is_raised_by_callback(error)):
            self._refuse(f"The run failed outside its steps, in a loader, a hook or a callback: {headline(error)}")
        failed = self._steps[-1]
        if self._find_all:
            self._add_remaining_batches(indices)
        self._write_manifest(cause)
        (self._folder / _CRASHED).touch()
        nearest = sorted(self._steps, key=lambda info: abs(info.serial - failed.serial))
        saver = ItemSaver(indices.loaders(), StatePickler(self._loop), None)
        if self._find_all:
            saver = replace(saver, seconds=_TIME_FOR_ALL_ITEMS, room=self._limit - self._used)
        saver.save(self._folder, nearest, lambda saved: self._write_manifest(cause, saved))

    def abandon(self, reason: str) -> None:
        self._refuse(f"The epoch could not be recorded: {reason}")

    def close(self) -> None:
        pass

    def _begin_epoch(self, step: Step) -> None:
        """Delete the epoch before, and write this one's snapshot."""
        snapshot = StatePickler(self._loop).pickle("full")
        if snapshot.lost_modules:
            self._refuse(f"The model cannot be saved for trials: {snapshot.lost_modules[0]} refuses to be pickled.")
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        self._steps = []
        self._used = 0
        self._limit = min(self._disk_limit, shutil.disk_usage(self._folder).free // 2)
        self._snapshot = SnapshotInfo(0, step, "full", True, snapshot.placeholders)
        secrets.start_over()
        self._write(self._snapshot.file, snapshot)
        self._write_manifest(Cause("abort", "Crash", "the process died", "step", step, None))  # if nothing is raised

    def _add_remaining_batches(self, indices: LoaderIndices) -> None:
        last = self._steps[-1]
        try:
            for batch, step, loaders in self._loop.remaining_batches([info.step for info in self._steps]):
                info = StepInfo(0, step, indices.of(batch), loaders, last.epoch_length, last.accumulate)
                states = {"seed": _FIRST_SEED + len(self._steps), "device": None}
                self._write_step(info, batch, (states, self._settings.get(step.stage, pickle.dumps({}))))
        except Exception as error:
            self._refuse(f"The rest of the epoch could not be loaded: {explained(error)}")

    def _write_step(self, info: StepInfo, batch: object, moment: Moment) -> None:
        info = replace(info, serial=len(self._steps))
        contents = take_step_apart(batch, moment)
        if self._find_all and info.serial == 0 and info.step.stage == "train" and info.epoch_length:
            self._check_room(contents.nbytes * info.epoch_length // 4)  # later batches may be smaller
        self._write(info.file, contents)
        with (self._folder / _JOURNAL).open("a") as journal:
            journal.write(json.dumps(asdict(info)) + "\n")
        self._steps.append(info)
        _, attributes = moment
        self._settings[info.step.stage] = attributes

    def _write_manifest(self, cause: Cause, saved: SavedItems | None = None) -> None:
        setup = replace(self._setup, **changeable_setup())
        if cause.kind != "abort":  # An abort's manifest is written in advance, when more may yet be compiled.
            setup = replace(setup, compiled_functions=compiled_functions())
        manifest = PendingBundle(self._folder, 1, self._loop.rank, setup).because(cause).manifest([], [self._snapshot])
        manifest = saved.listed_in(manifest) if saved else manifest
        (self._folder / MANIFEST).write_text(manifest.to_json())

    def _write(self, name: str, pickled: Pickled) -> None:
        self._check_room(pickled.nbytes)
        with (self._folder / name).open("wb") as file:
            file.writelines(pickled.buffers())
            self._used += file.tell()

    def _check_room(self, size: int) -> None:
        if self._used + size > self._limit:
            cause = "the disk limit" if self._limit == self._disk_limit else "half of the free disk space"
            self._refuse(
                f"The epoch needs more than {self._limit / 2**20:,.1f} MiB, which is {cause}, after "
                f"{len(self._steps)} steps. Raise disk_limit (--disk-limit), choose a larger disk with dirpath "
                "(--dirpath), or bisect the crash's bundle."
            )

    def _refuse(self, message: str) -> NoReturn:
        """Leave the message for the command and end the run, which is there only to be recorded."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / _REFUSAL).write_text(message, encoding="utf-8")
        raise SystemExit(2)


def _epoch_of(step: Step) -> tuple[int, bool]:
    return step.epoch, step.stage == "sanity_check"


def has_ended(recording: Path) -> bool:
    """Return whether a crash or a refusal has been written, which a script's later runs must not overwrite."""
    return any(recording.glob(f"*/{_CRASHED}")) or any(recording.glob(f"*/{_REFUSAL}"))


def collect(recording: Path, error: str | None, status: int) -> Path | None:
    """Once the run is over, make the crashed rank's folder a bundle and return it, or None if nothing failed."""
    for crashed in sorted(recording.glob(f"*/{_CRASHED}")):
        return _complete(crashed.parent)
    for refusal in recording.glob(f"*/{_REFUSAL}"):
        raise BisectError(refusal.read_text(encoding="utf-8"))
    ranks = [journal.parent for journal in recording.glob(f"*/{_JOURNAL}")]
    if status in _CRASH_SIGNALS and len(ranks) == 1 and not (ranks[0] / _HEALTHY).exists():
        return _complete(ranks[0])
    if error is not None:
        raise BisectError(f"The run ended, but not by a failure in one of its steps: {error}")
    if not ranks:
        raise BisectError(
            "The run made no step with a Lightning Trainer or a DataLoader, so there is nothing to search."
        )
    return None


def _complete(folder: Path) -> Path:
    manifest = read_manifest(folder)
    with (folder / _JOURNAL).open() as journal:
        written = [from_plain(StepInfo, json.loads(line)) for line in journal if line.endswith("\n")]
    steps = list({info.serial: info for info in written}.values())  # an amended step is written again
    cause = replace(manifest.cause, step=steps[-1].step) if manifest.cause.kind == "abort" else manifest.cause
    failed = max(info.serial for info in steps if info.step == cause.step)
    steps = [replace(info, suspect=info.serial >= failed) for info in steps]
    (folder / MANIFEST).write_text(replace(manifest, cause=cause, steps=steps).to_json())
    return folder
