"""A run's store: recent steps and snapshots in memory, with a crash writer beside them, until they are saved."""

import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from .._bundle.cleanup import remove_partial_files
from .._bundle.manifest import Cause, read_manifest
from .._bundle.pending import PendingBundle, TooManyBundles, add_model, add_the_rest
from .._bundle.saving import extend, holding
from .._bundle.step_file import Moment
from .._bundle.upload import upload
from .._data.indices import LoaderIndices
from .._data.records import Describe
from .._live.fault import print_unsaved
from .._live.kernels import strict, witnessing
from .._live.witness import Witnessing
from .._report import announce
from .._report.model import Step
from .._report.wording import command
from .._util.device import Device, waits_allowed
from .._util.errors import explained, leak
from .._util.signals import deferring
from .crash import is_unrelated, nonfinite_loss
from .crash_writer.link import CrashWriterLink, warn_of_no_crash_writer
from .items import ItemSaver, SavedItems, likeliest_first
from .loop import LoopState, learning_rate
from .memory_budget import MemoryBudget
from .place import StepStart
from .recorder import warn_of_stopping
from .ring_buffer.index import BACKWARD, BETWEEN_STEPS, PHASES, RingBufferIndex
from .ring_buffer.slots import RingBuffer
from .setup import changeable_setup, compiled_functions, describe_setup, is_writable
from .snapshots.state import StatePickler
from .snapshots.taking import Snapshots
from .steps import Steps
from .triggers import save_triggers

_WAIT_FOR_CRASH_WRITER = 60  # seconds
_LONGEST_HEADLINE = 400
_STEPS_FOR_LEADS = 64


@dataclass(frozen=True)
class Options:
    """The user's arguments that concern capture."""

    dirpath: Path | None
    memory_budget: int | None
    anchor_every: int | None
    max_bundles: int = 10
    stop_on_nonfinite: bool = False
    url: str | None = None  # where bundles are uploaded
    describe: Describe | None = None
    has_steps: bool = True  # else only batches are known, and there is nothing to snapshot
    strict: bool = False
    counts_here: bool = False  # this process will count the records at fault, so the bundle needs no sample of them


def pending_bundle(loop: LoopState, options: Options) -> PendingBundle:
    setup = describe_setup(loop, options.stop_on_nonfinite)
    return PendingBundle(options.dirpath or loop.default_dirpath, options.max_bundles, loop.rank, setup, options.url)


class RecentStore:
    """The Store of an ordinary run. One ring buffer holds steps and another holds snapshots, until a crash."""

    def __init__(self, loop: LoopState, options: Options) -> None:
        self._loop = loop
        self._device = Device(loop.device)
        self._options = options
        self._pending = pending_bundle(loop, options)
        setup = self._pending.setup
        dirpath = self._pending.dirpath
        self._budget = MemoryBudget(options.memory_budget, setup.ranks.get("num_devices", 1), self._held)
        self._is_snapshotting = options.has_steps
        self._stage = ("", 0)
        self._link: CrashWriterLink | None = None
        self._witness: Witnessing | None = None
        remove_partial_files(dirpath)
        if not is_writable(dirpath):
            announce.warn(f"{dirpath} cannot be written to, so a bundle would go to the temporary folder.")
        with ExitStack() as resources:
            self._index = RingBufferIndex()
            resources.callback(self._index.close)
            self._ring_buffers = [RingBuffer(self._index), RingBuffer(self._index)]
            self._steps = Steps(self._device, self._budget, self._ring_buffers[0], self._index)
            resources.callback(self._steps.close)
            self._snapshots = Snapshots(loop, self._budget, options.anchor_every, self._ring_buffers[1], setup)
            resources.callback(self._snapshots.close)
            if loop.device.type == "cuda" or options.strict or not options.has_steps:  # a CPU raises at the line
                self._start_witness(resources)
            self._resources = resources.pop_all()
        self.abandon = warn_of_stopping
        self.demand_snapshot = self._snapshots.demand
        self.enter = self._index.enter
        self.amend = self._steps.amend
        self.note_loop_event = self._steps.note_loop_event

    @property
    def phase(self) -> str:
        return self._index.phase

    @property
    def quiet_until(self) -> float:
        return self._snapshots.quiet_until

    def poll(self, has_ended: bool = False) -> None:
        self._steps.poll(has_ended)
        if self._options.stop_on_nonfinite and (info := self._steps.first_nonfinite) is not None:
            raise nonfinite_loss(info.step)

    def add(self, start: StepStart, batch: Any, moment: Moment, may_snapshot: bool, may_defer: bool) -> None:
        serial = start.serial
        place = start.place
        if self._witness is not None:
            self._witness.begin_step(self._pending.run_id, serial)
        should_evict = self._steps.add(start, batch, moment, may_defer)
        is_quiet = time.monotonic() < self._snapshots.quiet_until or not self._is_snapshotting
        if not is_quiet and self._snapshots.needs_attention(serial, place.stage):
            self._snapshot(serial, place.step, may_snapshot)
            should_evict = True
        if should_evict:
            oldest = self._snapshots.oldest if self._options.has_steps else serial - _STEPS_FOR_LEADS
            self._steps.evict(oldest, self._snapshots.newest_finite)
        # The first step compiles, and a new stage may set flags.
        if serial < 2 or (place.stage, place.epoch) != self._stage:
            self._stage = place.stage, place.epoch
            self._tell_crash_writer(is_first=serial == 0)

    def begin_backward(self, loss: Tensor) -> None:
        self.enter(BACKWARD)
        self._steps.note_loss(loss, learning_rate(self._loop))

    def end_step(self) -> None:
        self.enter(BETWEEN_STEPS)
        self._steps.finish_writing()

    def save_bundle(self, cause: Cause, error: Exception, indices: LoaderIndices) -> Path | None:
        is_bad_value = isinstance(error, (RuntimeError, IndexError)) and not is_unrelated(error)
        could_assert = cause.phase != PHASES[BETWEEN_STEPS] or (cause.is_about_a_value and not cause.in_loader)
        if cause.kind == "exception" and not (is_bad_value and could_assert):
            return None
        if self._witness is not None:
            self._witness.has_saved_a_crash = True
            cause = replace(cause, witness_log=self._witness.witness_log(self._pending.run_id))
        pending = self._updated().because(cause, self._index.history())
        pending = replace(pending, setup=replace(pending.setup, compiled_functions=compiled_functions()))
        with suppress(OSError):
            self._index.post(pending)  # should we die part way, the crash writer finishes the same bundle
        if self._index.crash_writer_took_over:  # another thread has crashed
            return None
        with deferring():
            with suppress(Exception):
                self._loop.close_progress_bar()
            announce.say(f"The run has failed with {cause.headline[:_LONGEST_HEADLINE]}")
            parts = [*self._steps.contents(cause), *self._snapshots.contents()]
            try:
                folder = pending.save_evidence(parts, announce.say)
            except TooManyBundles:
                print_unsaved(cause, pending.setup)
                raise
            announce.say(f"The crash is saved in {folder}")
            if pending.setup.world_size > 1:  # a watchdog or the launcher may end this rank at any moment
                announce.say(f"If no report follows, run: {command('cudasafe', 'replay', str(folder))}")
            has_room = add_model(folder, parts, announce.say)
        if pending.url:
            upload(folder, pending.url)  # early, since the machine may go with the job. A later upload reports
        if has_room:
            add_the_rest(folder, parts, announce.say)
        if self._options.has_steps:  # first, since a replay needs them and the rank may soon be killed
            self._save_items(folder, indices)
        try:
            save_triggers(folder, indices.loaders(), self._options.describe)
        except Exception as failure:  # the report can do without
            announce.say(f"The batch's records could not be read again ({explained(failure)}).")
        return folder

    def _save_items(self, folder: Path, indices: LoaderIndices) -> None:
        def keep(saved: SavedItems) -> None:
            with suppress(OSError), holding(folder) as manifest:
                extend(folder, replace(saved.listed_in(manifest), files=manifest.files | saved.files), {})

        # The count needs a fork, and one of several ranks may be killed before it has counted.
        takes_dataset_sample = (
            not (self._options.counts_here and sys.platform == "linux") or self._pending.setup.world_size > 1
        )
        saver = ItemSaver(indices.loaders(), StatePickler(self._loop), self._options.describe, takes_dataset_sample)
        saver.save(folder, likeliest_first(read_manifest(folder).steps), keep)

    def close(self) -> None:
        if self._link is not None:
            self._link.close(patience=_WAIT_FOR_CRASH_WRITER if self._index.crash_writer_took_over else 0)
        self._resources.close()
        self._budget.held = int  # That ends a cycle, which would keep the user's model until a garbage collection.
        # A kept exception keeps us too, and a worker forked later would abort on freeing pinned memory or an event.
        held = self._steps.give_up_device_objects(), self._snapshots.give_up_device_objects()
        if self._device.sticky_error(patience=0):
            leak(held)

    def _start_witness(self, resources: ExitStack) -> None:
        self._witness = witness = resources.enter_context(witnessing())
        resources.enter_context(witness.recording(self._pending.run_id, self._loop.module))
        self._pending = replace(self._pending, witness_file=witness.ring.file)
        if self._options.strict:
            resources.enter_context(strict())

    def _held(self) -> int:
        return self._ring_buffers[0].size + self._snapshots.size

    def _updated(self) -> PendingBundle:
        return replace(self._pending, setup=replace(self._pending.setup, **changeable_setup()))

    def _tell_crash_writer(self, is_first: bool) -> None:
        if is_first and self._steps.size * 8 > self._budget.batches:
            announce.warn(f"To stay within its memory budget, few past batches will be kept. {self._budget.remedy}")
        before = self._pending
        self._pending = self._updated()
        try:
            if is_first or self._pending != before:
                self._index.post(self._pending)
            if is_first and self._index.file is not None:  # not sooner: a start hook may set up its own faulthandler
                files = [*(ring_buffer.fileno() for ring_buffer in self._ring_buffers), self._pending.witness_file]
                self._link = CrashWriterLink(self._index.file, [file for file in files if file is not None])
        except OSError as error:
            warn_of_no_crash_writer(error)

    def _snapshot(self, serial: int, step: Step, may_snapshot: bool) -> None:
        try:
            with waits_allowed():
                self._snapshots.consider(serial, step, at_boundary=may_snapshot)
        except Exception as error:
            if self._device.sticky_error(patience=0):
                raise
            self._is_snapshotting = False
            announce.warn(f"The model will not be saved from here on, only the batches ({explained(error)}).")
