"""One call of fit, validate, test or predict: taps feed the recorder and the anchors, and a fault seals them."""

import inspect
import os
import pickle
import platform
import sys
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._bundle.manifest import FORMAT_VERSION, Cause, Manifest, Setup, StepRecord
from .._bundle.seal import seal
from .._report import announce
from . import faults, taps
from .anchors import Anchors
from .budget import share_out
from .collation import save_collation
from .device import Device
from .feeds import Feeds
from .patches import Patches
from .recorder import Recorder
from .settings import SettingsWatch

BETWEEN_STEPS = "between steps"

_PROBE_PATIENCE = 10  # seconds
_TRAINER_ARGUMENTS = ("max_epochs", "max_steps", "gradient_clip_val", "gradient_clip_algorithm")


@dataclass(frozen=True)
class Options:
    dirpath: Path | None
    memory_budget: int | None
    anchor_every: int | None


class Session:
    def __init__(self, trainer: Any, options: Options, on_bundle: Callable[[Path], None]) -> None:
        self._trainer, self._on_bundle = trainer, on_bundle
        self._dirpath = options.dirpath or _default_dirpath(trainer)
        self._device = Device(trainer.strategy.root_device)
        self._budget = share_out(options.memory_budget, trainer.num_devices)
        self._recorder = Recorder(self._device, self._budget.batches)
        self._anchors = Anchors(trainer, self._device, self._budget.anchors, options.anchor_every, announce.warn)
        self._feeds, self._patches = Feeds(), Patches()
        self._settings_watch, self._settings = SettingsWatch(trainer.lightning_module), b""
        self._latest: StepRecord | None = None
        self._last_train_step: int | None = None
        self._recording = self._anchoring = True
        self._has_complained = self._may_defer = False
        self.phase = BETWEEN_STEPS

    def start(self) -> None:
        taps.tap_stage(self._trainer, self._patches, self._run_stage)
        taps.tap_batches(self._trainer, self._patches, self._tap)
        taps.tap_loaders(self._trainer, self._patches, lambda *args: self._guarded(self._feeds.watch, *args))
        self._may_defer = not (self._device.is_host or taps.hooks_touch_host_batch(self._trainer))
        if _takes_iterator(self._trainer.lightning_module):
            self._stop_recording("steps that take `dataloader_iter` are not supported")
        elif not _is_writable(self._dirpath):
            self._complain(f"{self._dirpath} cannot be written to, so a bundle would go to the temporary folder.")

    def begin_backward(self, loss: torch.Tensor) -> None:
        self.phase = "backward"
        self._guarded(self._recorder.note_loss, loss)

    def end_step(self) -> None:
        self.phase = BETWEEN_STEPS
        self._guarded(self._recorder.finish_writing)

    def close(self) -> None:
        self._recording = False
        for part in (self._patches, self._feeds, self._recorder, self._anchors):
            part.close()

    def _tap(self, *step: Any) -> None:
        self._guarded(self._record, *step)
        self.phase = "transfer"

    def _record(self, batch: Any, batch_idx: int, dataloader_idx: int, loaders: int) -> None:
        trainer = self._trainer
        self._recorder.poll()
        serial = 0 if self._latest is None else self._latest.serial + 1
        step = taps.current_step(trainer, batch_idx, dataloader_idx)
        if self._latest is None or not step.in_loop_of(self._latest.step):
            self._settings = pickle.dumps(self._settings_watch.read())
        feeds, length = self._feeds.of(batch), taps.epoch_length(trainer)
        self._latest = StepRecord(serial, step, feeds, loaders, length, trainer.accumulate_grad_batches)
        size = self._recorder.record(self._latest, batch, self._settings, stays_unchanged=self._may_defer)
        if serial == 0 and size * 8 > self._budget.batches:
            announce.warn("To stay within its memory budget, few past batches will be kept. Raise `memory_budget`.")
        if self._anchoring:
            self._anchor(self._latest)
        self._recorder.evict(self._anchors.oldest, self._anchors.newest_finite)

    def _anchor(self, record: StepRecord) -> None:
        step = record.step
        if step.stage == "train":  # no gradients are pending just after an optimizer step
            at_boundary, self._last_train_step = step.global_step != self._last_train_step, step.global_step
        else:  # within fit, an anchor in eval mode would not serve the training steps after it
            at_boundary = self._trainer.state.fn != "fit"
        try:
            self._anchors.poll()
            self._anchors.consider(record.serial, step, at_boundary=at_boundary)
        except Exception as error:
            if self._device.is_dead(patience=0):
                raise
            self._anchoring = False
            self._complain(f"The model will not be saved from here on, only the batches ({_describe(error)}).")

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        """A failure of ours stops the recording, not the training. The device's own error goes on up."""
        if not self._recording:
            return
        try:
            action(*args)
        except Exception as error:
            if self._device.is_dead(patience=0) or "DataLoader worker" in str(error):  # raised by a signal handler
                raise
            self._stop_recording(_describe(error))

    def _stop_recording(self, reason: str) -> None:
        self._recording = False
        self._complain(f"Recording has stopped, and a crash will leave no bundle ({reason}). Training goes on.")

    def _complain(self, message: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            announce.warn(message)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        try:
            result = run()
            self._device.wait()  # or a fault in the last steps would surface in teardown
            return result
        except BaseException as error:
            try:
                self._handle(error)
            except Exception as ours:
                self._complain(f"This crash could not be captured ({_describe(ours)}).")
            except KeyboardInterrupt:
                announce.say("Interrupted. A bundle that was saved can still be replayed.")
            raise
        finally:
            self.close()

    def _handle(self, error: BaseException) -> None:
        bad_value = faults.could_be_bad_value(error)
        unrelated = not isinstance(error, Exception) or (isinstance(error, RuntimeError) and not bad_value)
        died = self._device.is_dead(patience=0 if unrelated else _PROBE_PATIENCE)
        if died:
            faults.leak(self, error)  # the traceback's frames may hold the user's pinned batches
            taps.guard_teardown(self._trainer)
        is_trigger = (died and isinstance(error, Exception)) or (bad_value and self.phase != BETWEEN_STEPS)
        if not (is_trigger and self._recording and self._latest):
            return
        kind = "device_fault" if died else "exception"
        source = faults.users_line(faults.frames_of(error))
        folder, manifest = self._seal(
            Cause(kind, type(error).__name__, str(error), self.phase, self._latest.step, source)
        )
        taps.close_progress_bar(self._trainer)
        announce.say(f"The crash is saved in {folder}")
        save_collation(folder, manifest.steps, self._feeds.loaders())
        self.close()  # the replay needs the memory
        self._on_bundle(folder)

    def _seal(self, cause: Cause) -> tuple[Path, Manifest]:
        def write(dirpath: Path) -> tuple[Path, Manifest]:
            steps, anchors = self._recorder.contents(device_died=cause.device_died), self._anchors.contents()
            manifest = Manifest(
                FORMAT_VERSION,
                uuid.uuid4().hex,
                self._trainer.global_rank,
                datetime.now(UTC).isoformat(timespec="seconds"),
                cause,
                _setup(self._trainer, self._device),
                [record for record, _ in steps],
                [record for record, _ in anchors],
            )
            files = {record.file: data for record, data in steps} | {record.file: data for record, data in anchors}
            return seal(dirpath, manifest, files), manifest

        try:
            return write(self._dirpath)
        except OSError as error:
            self._complain(f"{self._dirpath} cannot be written to ({error}), so the temporary folder will be tried.")
            return write(Path(tempfile.gettempdir()))


def _setup(trainer: Any, device: Device) -> Setup:
    package = taps.lightning_package(trainer)
    return Setup(
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "lightning": sys.modules[package].__version__,
            "lightning_cudasafe": __version__,
        },
        lightning=package,
        entry=trainer.state.fn.value,
        device=str(device.place),
        device_module=device.module.__name__,
        precision=str(trainer.precision),
        world_size=trainer.world_size,
        trainer_arguments={name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS},
        working_directory=os.getcwd(),
        import_path=[os.path.abspath(entry) for entry in sys.path],
    )


def _default_dirpath(trainer: Any) -> Path:
    root = trainer.default_root_dir
    return Path("." if "://" in root else root, "cudasafe").absolute()  # a bundle must be local to be replayed


def _is_writable(folder: Path) -> bool:
    """Without creating it: a healthy run leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _takes_iterator(module: Any) -> bool:
    steps = (module.training_step, module.validation_step, module.test_step, module.predict_step)
    return any("dataloader_iter" in inspect.signature(step).parameters for step in steps)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
