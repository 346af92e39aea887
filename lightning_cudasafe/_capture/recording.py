"""One run of a loop: the recorder and the anchors, with a sentinel beside them, until they are sealed."""

import itertools
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._bundle.manifest import Cause, Manifest
from .._report import announce
from .._report.model import Step
from . import taps
from .anchors import Anchors
from .budget import share_out
from .device import Device, waits_allowed
from .faults import NonfiniteLoss, describe, leak
from .filing import Filing, Records
from .ledger import Ledger
from .notes import FeedNote, StepNote
from .recorder import Recorder
from .settings import SettingsWatch
from .spool import Spool
from .state import StatePickler
from .surroundings import changeable_setup, default_dirpath, describe_setup
from .tether import Tether

_WAIT_FOR_SENTINEL = 60  # seconds


@dataclass(frozen=True)
class Options:
    dirpath: Path | None
    memory_budget: int | None
    anchor_every: int | None
    max_bundles: int = 10
    stop_on_nonfinite: bool = False


class Recording:
    def __init__(
        self, trainer: Any, device: Device, pickler: StatePickler, options: Options, complain: Callable[[str], None]
    ) -> None:
        self._trainer, self._device, self._options, self._complain = trainer, device, options, complain
        self._budget = share_out(options.memory_budget, trainer.num_devices)
        self._settings_watch, self._settings = SettingsWatch(trainer.lightning_module), b""
        self._last_train_step: int | None = None
        self._anchoring = True
        self._tether: Tether | None = None
        self._serials = itertools.count()
        self._note: StepNote | None = None
        self._loop: object = None  # the latest step's stage, epoch and loader
        dirpath = options.dirpath or default_dirpath(trainer)
        setup = describe_setup(trainer, device, stop_on_nonfinite=options.stop_on_nonfinite)
        self._filing = Filing(dirpath, options.max_bundles, uuid.uuid4().hex, trainer.global_rank, setup, time.time())
        with ExitStack() as resources:
            self.ledger = Ledger()
            resources.callback(self.ledger.close)
            self._spools = [Spool(self.ledger), Spool(self.ledger)]
            self.recorder = Recorder(device, self._budget.batches, self._spools[0], self.ledger)
            resources.callback(self.recorder.close)
            self._anchors = Anchors(
                pickler, device, self._budget.anchors, options.anchor_every, announce.warn, self._spools[1]
            )
            resources.callback(self._anchors.close)
            self._resources = resources.pop_all()

    @property
    def latest(self) -> Step | None:
        return self._note and Step(*self._note[1])

    def record(
        self,
        batch: Any,
        feeds: list[FeedNote],
        batch_idx: int,
        dataloader_idx: int,
        loaders: int,
        may_defer: bool = False,
        fetches: int | None = None,
    ) -> None:
        self.poll()
        serial, at = next(self._serials), taps.position(self._trainer, batch_idx, dataloader_idx)
        stage, epoch, _, _, global_step, _ = at
        is_new_loop = (loop := (stage, epoch, dataloader_idx)) != self._loop
        if is_new_loop:
            self._loop, self._settings = loop, pickle.dumps(self._settings_watch.read())
        self._note = taps.note_step(self._trainer, serial, at, feeds, loaders, fetches)
        should_evict = self.recorder.record(self._note, batch, self._settings, may_defer)
        if self._anchoring and self._anchors.needs_attention(serial, stage):
            self._anchor(serial, Step(*at))
            should_evict = True
        if stage == "train":
            self._last_train_step = global_step
        if should_evict:
            self.recorder.evict(self._anchors.oldest, self._anchors.newest_finite)
        if serial == 0:
            self._on_first_step()
        elif (is_new_loop or serial == 1) and self._has_setup_changed():  # the first step is the one that compiles
            self.ledger.post(self._filing)

    def record_fetch(self, batches: list[Any], feeds: list[FeedNote], batch_idx: int, dataloader_idx: int) -> None:
        """The latest step has taken one more batch from `dataloader_iter`. `batches` are all that it has taken."""
        assert self._note is not None
        (serial, at, earlier, loaders, *_), count = self._note, len(batches)
        if count == 1:
            at = (*at[:2], batch_idx, dataloader_idx, *at[4:])
        else:  # the step's batch is now a list of them
            feeds = (_in_list(earlier, 0) if count == 2 else earlier) + _in_list(feeds, count - 1)
        self._note = taps.note_step(self._trainer, serial, at, feeds, loaders, count)
        batch = batches[0] if count == 1 else batches
        self.recorder.amend(self._note, batch, self._settings, is_first_fetch=count == 1)

    def poll(self, *, is_idle: bool = False) -> None:
        """Call between steps. Raises the device's error if it has died."""
        self.recorder.poll(is_idle=is_idle)
        if self._options.stop_on_nonfinite and (record := self.recorder.first_nonfinite) is not None:
            raise NonfiniteLoss(
                f"The loss was NaN or infinite in epoch {record.step.epoch}, batch {record.step.batch_idx} "
                "(stop_on_nonfinite=True)"
            )

    def seal(self, cause: Cause) -> tuple[Path, Manifest] | None:
        """None if another thread has crashed, and the sentinel is doing it."""

        def records() -> Records:
            return [*self.recorder.contents(cause), *self._anchors.contents()]

        self._has_setup_changed()
        filing = self._filing.because(cause)
        with suppress(OSError):
            self.ledger.post(filing)  # should we die part way, the sentinel finishes the same bundle
        return None if self.ledger.sentinel_took_over else filing.seal(records, self._complain)

    def close(self) -> None:
        tether, self._tether = self._tether, None
        if tether is not None:
            tether.close(patience=_WAIT_FOR_SENTINEL if self.ledger.sentinel_took_over else 0)
        self._resources.close()
        # A kept exception keeps us too, and a worker forked later would abort on freeing pinned memory or an event.
        pinned = self.recorder.give_up_device_objects(), self._anchors.give_up_device_objects()
        if self._device.sticky_error(patience=0):
            leak(pinned)

    def _has_setup_changed(self) -> bool:
        before = self._filing.setup
        self._filing = replace(self._filing, setup=replace(before, **changeable_setup()))
        return self._filing.setup != before

    def _on_first_step(self) -> None:
        self._has_setup_changed()
        if self.recorder.size * 8 > self._budget.batches:
            announce.warn("To stay within its memory budget, few past batches will be kept. Raise `memory_budget`.")
        if self.ledger.file is None:
            return
        try:  # not sooner: a start hook may set up a faulthandler of its own
            self.ledger.post(self._filing)
            self._tether = Tether(self.ledger.file, [spool.fileno() for spool in self._spools])
        except OSError as error:
            self._complain(f"The sentinel could not start ({describe(error)}), so an abort will leave no bundle.")

    def _anchor(self, serial: int, step: Step) -> None:
        if step.stage == "train":  # no gradients are pending just after an optimizer step
            at_boundary = step.global_step != self._last_train_step
        else:  # within fit, an anchor in eval mode would not serve the training steps after it
            at_boundary = self._trainer.state.fn != "fit"
        try:
            with waits_allowed():
                self._anchors.consider(serial, step, at_boundary=at_boundary)
        except Exception as error:
            if self._device.sticky_error(patience=0):
                raise
            self._anchoring = False
            self._complain(f"The model will not be saved from here on, only the batches ({describe(error)}).")


def _in_list(feeds: list[FeedNote], position: int) -> list[FeedNote]:
    return [(feed[0].replace("batch", f"batch[{position}]", 1), *feed[1:]) for feed in feeds]
