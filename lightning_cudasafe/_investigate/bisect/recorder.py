"""Keep the current epoch on disk while the real Trainer runs it, so that augmentation cannot move the fault."""

import pickle
import uuid
from collections.abc import Callable
from dataclasses import astuple, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ..._bundle.manifest import FORMAT_VERSION, AnchorRecord, Cause, Manifest
from ..._bundle.packing import take_step_apart
from ..._bundle.revive import CPU
from ..._capture import faults, rng, taps
from ..._capture.collation import save_collation
from ..._capture.device import Device
from ..._capture.either_callback import Callback
from ..._capture.feeds import Feeds
from ..._capture.notes import step_record
from ..._capture.patches import Patches
from ..._capture.settings import Settings, SettingsWatch
from ..._capture.state import StatePickler
from ..._capture.surroundings import describe_setup
from ..._report.model import Step
from .remainder import remaining_batches
from .request import BisectError
from .store import Store, has_ended


class RecordEpochs(Callback):
    """Leaves what `store.collect` reads."""

    def __init__(self, folder: str, disk_limit: int, find_all: bool) -> None:
        self._folder, self._disk_limit, self._find_all = Path(folder), disk_limit, find_all

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if has_ended(self._folder):
            return
        for other in trainer.callbacks:  # two sets of taps on one loader would undo each other
            if any(base.__name__ == "CudaSafeCallback" for base in type(other).__mro__):
                other.teardown(trainer, pl_module, stage)
        store = Store(self._folder / f"rank{trainer.global_rank}", self._disk_limit)
        _Recorder(trainer, store, self._find_all).start()


class _Recorder:
    def __init__(self, trainer: Any, store: Store, find_all: bool) -> None:
        self._trainer, self._store, self._find_all = trainer, store, find_all
        self._device = Device(trainer.strategy.root_device)
        self._feeds, self._patches = Feeds(), Patches()
        self._watch = SettingsWatch(trainer.lightning_module)
        self._settings: dict[str, Settings] = {}  # the latest of each stage
        self._device_rng: bytes | None = None
        self._in_step = False

    def start(self) -> None:
        trainer, patches = self._trainer, self._patches
        taps.tap_stage(trainer, patches, self._run_stage)
        taps.tap_batches(trainer, patches, self._tap)
        taps.tap_loaders(trainer, patches, self._watch_loader)
        # No hook runs after all of a step's others, which is where the device must be waited for.
        patches.wrap(trainer.fit_loop.epoch_loop, "advance", self._run_step)
        patches.wrap(trainer.predict_loop, "_predict_step", self._run_step)
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            patches.wrap(loop, "_evaluation_step", self._run_step)
        if self._find_all:  # a crash in the sanity check would hide the training data
            patches.set(trainer, "num_sanity_val_steps", 0)

    def _watch_loader(self, loader: Any, in_use: list[Any]) -> None:
        self._feeds.watch(loader, in_use)
        if self._find_all and isinstance(loader, DataLoader):  # pinning fails once the device is dead
            self._patches.set(loader, "pin_memory", False)

    def _run_step(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        self._device.wait()
        self._in_step = False
        return result

    def _tap(self, batch: Any, batch_idx: int, dataloader_idx: int, loaders: int) -> None:
        self._device.wait()
        step, module = Step(*taps.position(self._trainer, batch_idx, dataloader_idx)), self._trainer.lightning_module
        previous = self._store.steps[-1].step if self._store.steps else None
        if previous is None or _epoch_of(previous) != _epoch_of(step):
            self._begin_epoch(step)
        if previous is None or not step.in_loop_of(previous):
            # Every mode, not only those that changed: a trial may skip the steps where they did.
            modes = {(name, "training"): part.training for name, part in module.named_modules()}
            self._settings[step.stage] = self._watch.read() | modes
        states = rng.get_states(self._device.place)
        self._device_rng = states["device"]
        self._record(batch, step, loaders, states)
        self._in_step = True

    def _begin_epoch(self, step: Step) -> None:
        anchor = StatePickler(self._trainer).pickle("full")
        if anchor.lost_modules:
            raise BisectError(f"The model cannot be saved for trials: {anchor.lost_modules[0]} refuses to be pickled.")
        aborted = Cause(
            kind="device_fault", type="Crash", message="the process died", phase="step", step=step, source=None
        )
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            run_id=uuid.uuid4().hex,
            rank=step.rank,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            cause=aborted,  # stands if no exception is ever seen
            setup=describe_setup(self._trainer, self._device),
            steps=[],
            anchors=[AnchorRecord(serial=0, step=step, contents="full", finite=True, placeholders=anchor.placeholders)],
        )
        self._store.begin(manifest, anchor)

    def _record(self, batch: Any, step: Step, loaders: int, states: dict[str, Any]) -> None:
        serial, feeds = len(self._store.steps), self._feeds.of(batch)
        record = step_record(taps.note_step(self._trainer, serial, astuple(step), feeds, loaders))
        pickled = take_step_apart(batch, states, pickle.dumps(self._settings.get(step.stage, {})))
        if self._find_all and record.serial == 0 and step.stage == "train" and record.epoch_length:
            self._store.expect(pickled.nbytes * record.epoch_length // 4)  # later batches may be smaller
        self._store.add(record, pickled)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        try:
            with self._patches:
                return self._run_and_record(run)
        except BisectError as refusal:
            self._store.refuse(str(refusal))
            raise SystemExit(2) from None
        finally:
            self._feeds.close()

    def _run_and_record(self, run: Callable[[], Any]) -> Any:
        if self._find_all and self._trainer.world_size > 1:
            raise BisectError("Each rank sees only part of the data. To list every bad sample, run on one device.")
        try:
            result = run()
            self._device.wait()
        except BisectError:
            raise
        except Exception as error:
            self._on_crash(error)
            raise
        self._store.finish(None)
        return result

    def _on_crash(self, error: Exception) -> None:
        died, frames = self._device.sticky_error(patience=1), faults.frames_of(error)
        if died:
            faults.leak(self, error)
            taps.guard_teardown(self._trainer)
        headline = faults.headline(error)
        in_callback = any(frame.f_code.co_name == "_call_callback_hooks" for frame, _ in frames)
        if not (self._in_step and (died or not in_callback)):
            self._store.refuse(
                f"The run failed outside its steps, in setup, a loader, a hook or a callback: {headline}"
            )
            return
        if faults.is_out_of_memory(error) or (isinstance(error, RuntimeError) and not faults.could_be_bad_value(error)):
            self._store.refuse(f"The run failed for a reason other than its data: {headline}")
            return
        failed = self._store.steps[-1]
        if self._find_all:
            self._record_the_rest()
        # Probing is limited in time, so the failing step goes first.
        probed = [failed, *(record for record in self._store.steps if record is not failed)]
        save_collation(self._store.folder, [replace(r, suspect=True) for r in probed], self._feeds.loaders())
        self._store.finish(faults.cause_of(error, died, "step", failed.step))

    def _record_the_rest(self) -> None:
        try:
            for batch, step, loaders in remaining_batches(self._trainer, self._store.steps[:]):
                self._record(batch, step, loaders, rng.get_states(CPU) | {"device": self._device_rng})
        except BisectError:
            raise
        except Exception as error:
            raise BisectError(f"The rest of the epoch could not be loaded: {type(error).__name__}: {error}") from error


def _epoch_of(step: Step) -> tuple[int, bool]:
    return step.epoch, step.stage == "sanity_check"
