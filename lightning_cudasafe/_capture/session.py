"""One call of fit, validate, test or predict: taps feed a recording, and a fault seals it."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._report import announce
from .._report.wording import command
from . import faults, taps
from .collation import save_collation
from .device import Device
from .faults import NonfiniteLoss, describe
from .feeds import Feeds
from .filing import TooManyBundles
from .ledger import BACKWARD, BETWEEN_STEPS, FORWARD, PHASES, TRANSFER
from .patches import Patches
from .recording import Options, Recording
from .state import StatePickler
from .surroundings import default_dirpath, is_writable

_PROBE_PATIENCE = 10  # seconds


class Session:
    def __init__(self, trainer: Any, options: Options, on_bundle: Callable[[Path], None]) -> None:
        self._trainer, self._options, self._on_bundle = trainer, options, on_bundle
        self._device = Device(trainer.strategy.root_device)
        self._pickler = StatePickler(trainer)
        self._feeds, self._patches = Feeds(), Patches()
        self._recording: Recording | None = None
        self._fetched: list[Any] = []
        self._is_running = self._has_complained = self._may_defer = False

    def start(self) -> None:
        trainer, patches = self._trainer, self._patches
        taps.tap_stage(trainer, patches, self._run_stage)
        taps.tap_trial_runs(trainer, patches, self._run)
        taps.tap_batches(trainer, patches, self._tap)
        taps.tap_iterators(trainer, patches, self._begin_fetching, self._tap_fetch)
        taps.tap_loaders(trainer, patches, partial(self._guarded, self._feeds.watch))
        if not is_writable(dirpath := self._options.dirpath or default_dirpath(trainer)):
            self._complain(f"{dirpath} cannot be written to, so a bundle would go to the temporary folder.")

    def enter(self, phase: int) -> None:
        if recording := self._recording:
            recording.ledger.enter(phase)

    def begin_backward(self, loss: torch.Tensor) -> None:
        if recording := self._recording:
            recording.ledger.enter(BACKWARD)
            self._guarded(recording.recorder.note_loss, loss)

    def end_step(self) -> None:
        if recording := self._recording:
            recording.ledger.enter(BETWEEN_STEPS)
            if self._may_defer:
                self._guarded(recording.recorder.finish_writing)

    def close(self) -> None:
        self._end_recording()
        self._patches.close()
        self._feeds.close()

    def _tap(self, batch: Any, batch_idx: int, dataloader_idx: int, loaders: int) -> None:
        if recording := self._recording:
            try:
                recording.record(batch, self._feeds.of(batch), batch_idx, dataloader_idx, loaders, self._may_defer)
                recording.ledger.enter(TRANSFER)
            except Exception as error:
                self._give_up(error)

    def _begin_fetching(self, batch_idx: int, dataloader_idx: int, loaders: int) -> None:
        self._fetched = []
        if recording := self._recording:
            self._guarded(lambda: recording.record([], [], batch_idx, dataloader_idx, loaders, fetches=0))
            self.enter(FORWARD)

    def _tap_fetch(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        def record(recording: Recording) -> None:
            self._fetched.append(copy.deepcopy(batch))  # the step may change it before it fetches again
            recording.record_fetch(self._fetched, self._feeds.of(batch), batch_idx, dataloader_idx)

        if self._recording:
            self._guarded(record, self._recording)

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """A failure of ours stops the recording, not the training. The device's own error goes on up."""
        is_workers = "DataLoader worker" in str(error)  # raised by a signal handler
        if isinstance(error, NonfiniteLoss) or is_workers or self._device.sticky_error(patience=0):
            raise error
        self._end_recording()
        self._complain(
            f"Recording has stopped, and a crash will leave no bundle ({describe(error)}). Training goes on."
        )

    def _begin_recording(self) -> None:
        self._recording = Recording(self._trainer, self._device, self._pickler, self._options, self._complain)

    def _end_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.close()

    def _complain(self, message: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            announce.warn(message)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        # Not for the Tuner's runs: it takes callbacks out, so nothing would wait for the writer before a fetch.
        self._may_defer = not (self._device.is_host or taps.hooks_touch_host_batch(self._trainer))
        try:
            return self._run(run)
        finally:
            self.close()

    def _run(self, run: Callable[[], Any]) -> Any:
        """The outermost loop gets a recording of its own: the Tuner puts the weights back after each of its runs."""
        if self._is_running:
            return run()
        self._is_running = True
        try:
            self._guarded(self._begin_recording)
            result = run()
            self._device.wait()  # or a fault in the last steps would surface in teardown
            if self._recording and self._options.stop_on_nonfinite:
                self._guarded(partial(self._recording.poll, is_idle=True))
            return result
        except BaseException as error:
            try:
                self._handle(error)
            except TooManyBundles as refusal:
                announce.say(str(refusal))
            except Exception as ours:
                self._complain(f"This crash could not be captured ({describe(ours)}).")
            except KeyboardInterrupt:
                announce.say("Interrupted. A bundle that was saved can still be replayed.")
            raise
        finally:
            self._is_running = False
            self._end_recording()

    def _handle(self, error: BaseException) -> None:
        recording, bad_value = self._recording, faults.could_be_bad_value(error)
        unrelated = not isinstance(error, Exception) or (isinstance(error, RuntimeError) and not bad_value)
        died = self._device.sticky_error(patience=0 if unrelated else _PROBE_PATIENCE)
        if died:
            faults.leak(self, recording, error)  # the traceback's frames may hold the user's pinned batches
            taps.guard_teardown(self._trainer)
        if not (recording and recording.latest and isinstance(error, Exception)):
            return
        phase, is_nonfinite = recording.ledger.phase, isinstance(error, NonfiniteLoss)
        if not (died or is_nonfinite or (bad_value and phase != PHASES[BETWEEN_STEPS])):
            return
        sealed = recording.seal(faults.cause_of(error, died, phase, recording.latest))
        if sealed is None:
            return
        folder, manifest = sealed
        taps.close_progress_bar(self._trainer)
        announce.say(f"The crash is saved in {folder}")
        if self._trainer.world_size > 1:  # a watchdog or the launcher may end this rank at any moment
            announce.say(f"If no report follows, run: {command('cudasafe', 'replay', str(folder))}")
        save_collation(folder, manifest.steps, self._feeds.loaders())
        self.close()  # the replay needs the memory
        self._on_bundle(folder)
