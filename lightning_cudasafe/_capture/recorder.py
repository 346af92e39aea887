"""Record each step's batch and random states, and keep those that a diagnosis could need."""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.containers import walk
from .._bundle.manifest import StepRecord
from .._bundle.pickling import take_apart
from .._bundle.tensorfile import Buffer
from . import rng
from .device import Device, Staging, pinned
from .spool import Slot, Spool

_MOST_STEPS = 2000
_HEALTHY_STEPS = 3  # kept while the budget allows, as controls and donors, even if older than every anchor
_STEPS_BEFORE_NONFINITE = 8  # the batch that ruined the weights comes just before the first bad loss
_LARGE_LEAF = 2**20
_LOSS_SLOTS = 4096  # more steps than a launch queue holds


@dataclass
class _Held:
    record: StepRecord
    slot: Slot
    end: Any = None  # the device reaches this mark once the step is over
    loss: Tensor | None = None
    finite_loss: bool | None = None
    arriving: "_Arriving | None" = None


@dataclass
class _Arriving:
    """A batch that the loader gave on the device, on its way to the host."""

    buffers: list[Buffer]
    landed: Tensor


class Recorder:
    def __init__(self, device: Device, budget: int) -> None:
        self._device, self._budget = device, budget
        self._spool = Spool()
        self._healthy: dict[int, _Held] = {}
        self._suspects: deque[_Held] = deque()
        self._bytes = 0
        self._first_nonfinite: int | None = None
        self._losses = None if device.is_host else pinned(_LOSS_SLOTS, torch.float32)
        self._writer = ThreadPoolExecutor(1, "cudasafe")
        self._writing: Future[None] | None = None
        self._in_use: list[Buffer] = []

    def poll(self) -> None:
        """Call between steps. Raises the device's error if it has died."""
        self.finish_writing()
        if self._suspects and self._suspects[-1].end is None:
            self._suspects[-1].end = self._device.mark()
        while self._suspects and self._device.has_reached(self._suspects[0].end):
            self._confirm(self._suspects.popleft())
        self._in_use = []  # only now: freeing a pinned batch on a dead device aborts the process

    def record(self, record: StepRecord, batch: Any, settings: bytes, *, stays_unchanged: bool) -> int:
        """Returns the record's size. `stays_unchanged` promises that the step will not write to host tensors."""
        names = {id(part): path for path, part in walk(batch) if isinstance(part, Tensor)}
        contents = {"batch": batch, "rng": rng.get_states(self._device.place), "settings": settings}
        pickled = take_apart(contents, names)
        header = tensorfile.header(pickled.tensors, pickled.structure)
        held = _Held(record, self._spool.reserve(len(header) + pickled.nbytes))
        if all(tensor.is_cpu for tensor in pickled.tensors.values()):
            buffers: list[Buffer] = [header, *map(tensorfile.host_bytes, pickled.tensors.values()), pickled.structure]
            self._write(held.slot, buffers, in_background=stays_unchanged)
        else:
            pieces = [piece.numpy().data for copies in Staging().copy(pickled.tensors).values() for piece in copies]
            landed = pinned(1, torch.uint8).copy_(self._one(), non_blocking=True)
            held.arriving = _Arriving([header, *pieces, pickled.structure], landed)
        self._suspects.append(held)
        self._bytes += held.slot.touched
        return held.slot.length

    def note_loss(self, loss: Tensor) -> None:
        if not self._suspects or loss.numel() != 1:
            return
        held = self._suspects[-1]
        if loss.is_cpu:
            held.finite_loss = held.finite_loss is not False and math.isfinite(loss.item())
        elif self._losses is not None:
            slot = self._losses[held.record.serial % _LOSS_SLOTS]
            held.loss = slot.copy_(loss.detach().reshape(()).float(), non_blocking=True)

    def finish_writing(self) -> None:
        """Call before the next fetch, which may reuse the batch's memory."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def evict(self, oldest_anchor: int, newest_finite_anchor: int) -> None:
        if self._first_nonfinite is not None and self._first_nonfinite < newest_finite_anchor:
            self._first_nonfinite = None  # the weights survived it
        leaving, freed, left = [], 0, len(self._healthy)
        for serial, held in self._healthy.items():
            crowded = self._bytes - freed > self._budget or left > _MOST_STEPS
            if left == 1 or not (crowded or (serial < oldest_anchor and left > _HEALTHY_STEPS)):
                break
            if serial != next(reversed(self._healthy)) and not self._may_have_poisoned(serial):
                leaving.append(serial)
                freed, left = freed + held.slot.touched, left - 1
        for serial in leaving:
            self._spool.release(self._healthy.pop(serial).slot)
        self._bytes -= freed

    def contents(self, *, device_died: bool) -> list[tuple[StepRecord, Iterable[bytes]]]:
        """For sealing. Makes no device call."""
        self.finish_writing()
        while not device_died and len(self._suspects) > 1:  # the probe has seen the device finish them
            self._confirm(self._suspects.popleft())
        # A batch whose copy never landed came after the fault.
        suspects = [held for held in self._suspects if self._land(held)]
        return [
            (replace(held.record, suspect=suspect, finite_loss=held.finite_loss), self._spool.read(held.slot))
            for suspect, group in ((False, self._healthy.values()), (True, suspects))
            for held in group
        ]

    def close(self) -> None:
        self._writer.shutdown()
        self._spool.close()

    def _write(self, slot: Slot, buffers: list[Buffer], in_background: bool) -> None:
        if in_background and any(len(buffer) >= _LARGE_LEAF for buffer in buffers):
            self._in_use = [buffer if len(buffer) >= _LARGE_LEAF else bytes(buffer) for buffer in buffers]
            self._writing = self._writer.submit(self._spool.write, slot, self._in_use)
        else:
            self._spool.write(slot, buffers)

    def _one(self) -> Tensor:
        return torch.ones(1, dtype=torch.uint8, device=self._device.place)

    def _land(self, held: _Held) -> bool:
        if held.arriving is not None and not held.arriving.landed.item():
            return False
        if held.arriving is not None:
            self._spool.write(held.slot, held.arriving.buffers)
        return True

    def _confirm(self, held: _Held) -> None:
        self._land(held)
        if held.loss is not None:
            held.finite_loss = math.isfinite(held.loss.item())
        if held.finite_loss is False and self._first_nonfinite is None:
            self._first_nonfinite = held.record.serial
        held.end = held.loss = held.arriving = None
        self._healthy[held.record.serial] = held

    def _may_have_poisoned(self, serial: int) -> bool:
        return self._first_nonfinite is not None and 0 <= self._first_nonfinite - serial <= _STEPS_BEFORE_NONFINITE
