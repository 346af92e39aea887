"""Record each step's batch and random states, and keep those that a diagnosis could need."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.manifest import Cause, StepInfo
from .._bundle.pending import BundleParts
from .._bundle.step_file import Found, Moment, plain_step, take_step_apart
from .._report.announce import warn
from .._util.device import Device, HostBuffer, Staging, devices_of, waits_allowed
from .._util.memory import Buffer, host_bytes, is_dense
from .memory_budget import MemoryBudget
from .place import StepStart, unpack
from .ring_buffer.index import RingBufferIndex
from .ring_buffer.slots import RingBuffer, Slot

_MOST_STEPS = 2000
_HEALTHY_STEPS = 3  # kept while the budget allows, as controls and replacements, even if older than every snapshot
_STEPS_BEFORE_NONFINITE = 8  # the batch that ruined the weights comes just before the first bad loss
_LARGE_LEAF = 2**20
_BETWEEN_EVICTIONS = 2**20  # bytes; small steps are several times cheaper to evict together
_BETWEEN_LOOKS = 16 * 2**20  # bytes of growth; asking the system what is free takes a millisecond
_LOSS_SLOTS = 4096  # more losses than a launch queue holds


@dataclass(slots=True)
class _Held:
    """A step in the ring buffer."""

    serial: int
    global_step: int
    slot: Slot
    arriving: "_Arriving | None"
    end: Any = None  # the device reaches this mark once the step is over
    losses: tuple[Tensor, ...] = ()
    finite_loss: bool | None = None
    loss: float = 0
    rate: float = math.nan


@dataclass
class _Arriving:
    """A batch that the loader gave on the device, on its way to the host."""

    buffers: list[Buffer]
    landed: list[Tensor]  # a flag behind each device's copies
    is_written: bool = False


class Steps:
    """Keeps recent steps in a ring buffer. A step is a suspect until the device has been seen to finish it."""

    def __init__(self, device: Device, budget: MemoryBudget, ring_buffer: RingBuffer, index: RingBufferIndex) -> None:
        self._device = device
        self._budget = budget
        self._ring_buffer = ring_buffer
        self._index = index
        self._poisoning: list[_Held] = []  # the steps just before a non-finite loss, which outlast newer ones
        self._healthy: deque[_Held] = deque()
        self._suspects: deque[_Held] = deque()
        self.size = self._evict_at = self._look_at = 0
        self._first_nonfinite: _Held | None = None
        self._losses = None if device.is_host else HostBuffer(_LOSS_SLOTS, torch.float32)
        self._loss_count = 0
        self._has_warned = False
        self._writer = ThreadPoolExecutor(1, "cudasafe")
        self._writing: Future[None] | None = None
        self._in_use: object = None  # keeps alive the memory that the writer thread reads

    @property
    def first_nonfinite(self) -> StepInfo | None:
        return None if self._first_nonfinite is None else unpack(self._first_nonfinite.slot.info())

    def poll(self, is_idle: bool) -> None:
        """Call between steps. Raises the device's error if it has died. `is_idle`: it has just been waited for."""
        if self._in_use is not None:
            self.finish_writing()
        suspects = self._suspects
        is_idle = is_idle or self._device.is_host
        if suspects and not is_idle and suspects[-1].end is None:
            suspects[-1].end = self._device.mark()
        while suspects and (is_idle or self._device.has_reached(suspects[0].end)):
            self._confirm(suspects.popleft())
        if suspects and suspects[-1].arriving is not None:
            all(map(self._land, suspects))  # the crash writer can save only what is in the ring buffer
        self._in_use = None  # only now: freeing a pinned batch on a dead device aborts the process

    def add(self, start: StepStart, batch: Any, moment: Moment, stays_unchanged: bool) -> bool:
        """Record a step, and return whether it is time to `evict`.

        With `stays_unchanged`, the step will not write to its host tensors, so a thread may copy the large ones.
        """
        self._suspects.append(self._hold(start, batch, moment, stays_unchanged))
        return self.size > self._evict_at

    def amend(self, start: StepStart, batch: Any, moment: Moment) -> None:
        old = self._suspects[-1]
        new = self._hold(start, batch, moment, stays_unchanged=False)
        self._release(old)
        old.slot = new.slot
        old.arriving = new.arriving

    def _hold(self, start: StepStart, batch: Any, moment: Moment, stays_unchanged: bool) -> _Held:
        found: Found = {}
        buffers = plain_step(batch, moment, found)
        arriving = None
        if buffers is None:
            buffers, arriving = self._any_step(batch, moment)
        slot = self._ring_buffer.reserve(sum(map(len, buffers)), start.packed())
        if arriving is None and stays_unchanged and max(map(len, buffers)) >= _LARGE_LEAF:
            buffers = [buffer if len(buffer) >= _LARGE_LEAF else bytes(buffer) for buffer in buffers]
            self._in_use = buffers, found
            self._writing = self._writer.submit(self._ring_buffer.write_at_once, slot, buffers)
        elif arriving is None:
            self._ring_buffer.write(slot, buffers)
        self.size += slot.touched
        return _Held(start.serial, start.place.global_step, slot, arriving)

    def _any_step(self, batch: Any, moment: Moment) -> tuple[list[Buffer], _Arriving | None]:
        with waits_allowed():  # for a sparse tensor
            pickled = take_step_apart(batch, moment)
        if pickled.surprises and not self._has_warned:
            self._has_warned = True
            warn(f"A part of the batch cannot be saved ({pickled.surprises[0]}), so a replay will lack it.")
        if all(tensor.is_cpu for tensor in pickled.tensors.values()):
            return list(pickled.raw_buffers()), None
        header = tensorfile.header(pickled.tensors, pickled.structure)
        pieces = [host_bytes(piece) for copies in Staging().copy(pickled.tensors).values() for piece in copies]
        ones = (torch.ones(1, dtype=torch.uint8, device=each.place) for each in devices_of(pickled.tensors.values()))
        landed = [HostBuffer(1, torch.uint8).receive(0, one) for one in ones]
        arriving = _Arriving([header, *pieces, pickled.structure], landed)
        return arriving.buffers, arriving

    def note_loss(self, loss: Tensor, rate: float) -> None:
        if not self._suspects or loss.numel() != 1:
            return
        if type(loss) is not Tensor and not is_dense(loss := getattr(loss, "_local_tensor", loss)):
            return  # a DTensor's local part can be read, but the loss in any other wrapper goes unrecorded
        held = self._suspects[-1]
        held.rate = rate
        if loss.is_cpu:
            held.loss += loss.item()
            held.finite_loss = math.isfinite(held.loss)
        elif self._losses is not None and not self._device.is_capturing():
            self._loss_count += 1
            held.losses += (self._losses.receive(self._loss_count % _LOSS_SLOTS, loss.detach().reshape(1).float()),)

    def note_loop_event(self, loop_event: str) -> None:
        """Add a loop event to the latest step. That step's end is marked only when the next begins, after the hooks."""
        if self._suspects:
            self._index.add_loop_event(self._suspects[-1].slot.row, loop_event)

    def finish_writing(self) -> None:
        """Call before the next fetch, which may reuse the batch's memory."""
        if (writing := self._writing) is not None:
            self._writing = None
            writing.result()

    def evict(self, oldest_snapshot: int, newest_finite_snapshot: int) -> None:
        if self._ring_buffer.size >= self._look_at:
            self._budget.look()
            self._look_at = self._ring_buffer.size + min(self._budget.batches // 16, _BETWEEN_LOOKS) + 1
        healthy = self._healthy
        nonfinite = self._first_nonfinite
        if nonfinite is not None and nonfinite.serial < newest_finite_snapshot:  # the weights survived it
            healthy.extendleft(reversed(self._poisoning))
            self._poisoning = []
            self._first_nonfinite = None
            nonfinite = None
        while (left := len(healthy)) > 1 and (
            self.size > self._budget.batches
            or left > _MOST_STEPS
            or (healthy[0].serial < oldest_snapshot and left > _HEALTHY_STEPS)
        ):
            held = healthy.popleft()
            if nonfinite is not None and 0 <= nonfinite.serial - held.serial <= _STEPS_BEFORE_NONFINITE:
                self._poisoning.append(held)
            else:
                self._release(held)
        if self._ring_buffer.size > self._budget.batches + 2 * self._suspects[-1].slot.touched:  # the budget has shrunk
            self._ring_buffer.trim()
        self._evict_at = min(self.size + _BETWEEN_EVICTIONS, self._budget.batches)

    def contents(self, cause: Cause) -> BundleParts:
        """Return the steps for a bundle. This makes no call to the device, which may be dead."""
        self.finish_writing()
        if cause.kind == "nonfinite_loss" and (last := self._first_nonfinite) is not None:
            healthy = [h for h in (*self._poisoning, *self._healthy) if h.serial < last.serial]
            suspects = [last]
        else:
            while not cause.device_died and len(self._suspects) > 1:  # the probe has seen the device finish them
                self._confirm(self._suspects.popleft())
            # A batch whose copy never landed came after the fault.
            healthy = [*self._poisoning, *self._healthy]
            suspects = [h for h in self._suspects if self._land(h)]
        groups = [(held, False) for held in healthy] + [(held, True) for held in suspects]
        return [(self._info(held, is_suspect), self._ring_buffer.read(held.slot)) for held, is_suspect in groups]

    def _info(self, held: _Held, is_suspect: bool) -> StepInfo:
        return replace(
            unpack(held.slot.info()),
            suspect=is_suspect,
            finite_loss=held.finite_loss,
            then=self._index.loop_events(held.slot.row),
            on_device=held.arriving is not None,
        )

    def close(self) -> None:
        self._writer.shutdown()
        self._ring_buffer.close()

    def give_up_device_objects(self) -> object:
        pinned = self._losses, self._in_use, [(held.end, held.losses, held.arriving) for held in self._suspects]
        self._losses = self._in_use = None
        for held in self._suspects:
            held.end = None
            held.losses = ()
            held.arriving = None
        return pinned

    def _release(self, held: _Held) -> None:
        self._ring_buffer.release(held.slot)
        self.size -= held.slot.touched

    def _land(self, held: _Held) -> bool:
        arriving = held.arriving
        if arriving is not None and not arriving.is_written and all(map(Tensor.item, arriving.landed)):
            self._ring_buffer.write(held.slot, arriving.buffers)
            arriving.is_written = True
        return arriving is None or arriving.is_written

    def _confirm(self, held: _Held) -> None:
        if held.arriving is not None:
            self._land(held)
        if held.losses:
            held.loss += sum(loss.item() for loss in held.losses)
            held.finite_loss = math.isfinite(held.loss)
        if held.finite_loss is not None:
            self._index.add_loss(held.global_step, held.loss, held.rate)
        if held.finite_loss is False and self._first_nonfinite is None:
            self._first_nonfinite = held
        held.end = None
        held.losses = ()
        held.arriving = None
        self._index.confirm(held.slot.row, held.finite_loss)
        self._healthy.append(held)
