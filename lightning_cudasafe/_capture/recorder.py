"""Record each step's batch and random states, and keep those that a diagnosis could need."""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.containers import walk
from .._bundle.manifest import Cause, StepRecord
from .._bundle.pickling import take_apart
from .._bundle.tensorfile import Buffer
from . import rng
from .device import Device, Staging, pinned
from .spool import Slot, Spool

_MOST_STEPS = 2000
_HEALTHY_STEPS = 3  # kept while the budget allows, as controls and donors, even if older than every anchor
_STEPS_BEFORE_NONFINITE = 8  # the batch that ruined the weights comes just before the first bad loss
_LARGE_LEAF = 2**20
_LOSS_SLOTS = 4096  # more losses than a launch queue holds


@dataclass
class _Held:
    record: StepRecord
    slot: Slot
    end: Any = None  # the device reaches this mark once the step is over
    losses: list[Tensor] = field(default_factory=list)
    finite_loss: bool | None = None
    arriving: "_Arriving | None" = None


@dataclass
class _Arriving:
    """A batch that the loader gave on the device, on its way to the host."""

    buffers: list[Buffer]
    landed: Tensor
    is_written: bool = False


class Recorder:
    def __init__(self, device: Device, budget: int, spool: Spool) -> None:
        self._device, self._budget, self._spool = device, budget, spool
        self._healthy: dict[int, _Held] = {}
        self._suspects: deque[_Held] = deque()
        self._bytes = 0
        self._first_nonfinite: int | None = None
        self._losses = None if device.is_host else pinned(_LOSS_SLOTS, torch.float32)
        self._loss_count = 0
        self._states: dict[str, Any] = {}
        self._writer = ThreadPoolExecutor(1, "cudasafe")
        self._writing: Future[None] | None = None
        self._in_use: list[Buffer] = []

    @property
    def first_nonfinite(self) -> StepRecord | None:
        held = None if self._first_nonfinite is None else self._healthy.get(self._first_nonfinite)
        return None if held is None else held.record

    def poll(self, *, is_idle: bool = False) -> None:
        """Call between steps. Raises the device's error if it has died. `is_idle`: it has just been waited for."""
        self.finish_writing()
        if self._suspects and self._suspects[-1].end is None:
            self._suspects[-1].end = self._device.mark()
        while self._suspects and (is_idle or self._device.has_reached(self._suspects[0].end)):
            self._confirm(self._suspects.popleft())
        if self._suspects and self._suspects[-1].arriving is not None:
            all(map(self._land, self._suspects))  # the sentinel can save only what is in the spool
        self._in_use = []  # only now: freeing a pinned batch on a dead device aborts the process

    def record(self, record: StepRecord, batch: Any, settings: bytes, *, stays_unchanged: bool) -> int:
        """Returns the record's size. `stays_unchanged` promises that the step will not write to host tensors."""
        self._states = rng.get_states(self._device.place)
        held = self._hold(record, batch, settings, stays_unchanged)
        self._suspects.append(held)
        return held.slot.length

    def amend(self, record: StepRecord, batch: Any, settings: bytes) -> None:
        """Replace the latest step's record, while the step is under way."""
        if record.fetches == 1:  # fetching may have drawn random numbers, which a replay will not
            self._states = rng.get_states(self._device.place)
        old, new = self._suspects[-1], self._hold(record, batch, settings, stays_unchanged=False)
        self._spool.release(old.slot)
        self._bytes -= old.slot.touched
        old.record, old.slot, old.arriving = new.record, new.slot, new.arriving

    def _hold(self, record: StepRecord, batch: Any, settings: bytes, stays_unchanged: bool) -> _Held:
        names = {id(part): path for path, part in walk(batch) if isinstance(part, Tensor)}
        contents = {"batch": batch, "rng": self._states, "settings": settings}
        pickled = take_apart(contents, names)
        header = tensorfile.header(pickled.tensors, pickled.structure)
        held = _Held(record, self._spool.reserve(len(header) + pickled.nbytes, record))
        if all(tensor.is_cpu for tensor in pickled.tensors.values()):
            buffers: list[Buffer] = [header, *map(tensorfile.host_bytes, pickled.tensors.values()), pickled.structure]
            self._write(held.slot, buffers, in_background=stays_unchanged)
        else:
            pieces = [piece.numpy().data for copies in Staging().copy(pickled.tensors).values() for piece in copies]
            landed = pinned(1, torch.uint8).copy_(self._one(), non_blocking=True)
            held.arriving = _Arriving([header, *pieces, pickled.structure], landed)
        self._bytes += held.slot.touched
        return held

    def note_loss(self, loss: Tensor) -> None:
        if not self._suspects or loss.numel() != 1:
            return
        held = self._suspects[-1]
        if loss.is_cpu:
            held.finite_loss = held.finite_loss is not False and math.isfinite(loss.item())
        elif self._losses is not None:
            self._loss_count += 1
            slot = self._losses[self._loss_count % _LOSS_SLOTS]
            held.losses.append(slot.copy_(loss.detach().reshape(()).float(), non_blocking=True))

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

    def contents(self, cause: Cause) -> list[tuple[StepRecord, Iterable[bytes]]]:
        """For sealing. Makes no device call."""
        self.finish_writing()
        if cause.kind == "nonfinite_loss" and (last := self._first_nonfinite) is not None:
            return [
                (
                    replace(held.record, suspect=serial == last, finite_loss=held.finite_loss),
                    self._spool.read(held.slot),
                )
                for serial, held in self._healthy.items()
                if serial <= last
            ]
        while not cause.device_died and len(self._suspects) > 1:  # the probe has seen the device finish them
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
        arriving = held.arriving
        if arriving is not None and not arriving.is_written and arriving.landed.item():
            self._spool.write(held.slot, arriving.buffers)
            arriving.is_written = True
        return arriving is None or arriving.is_written

    def _confirm(self, held: _Held) -> None:
        self._land(held)
        if held.losses:
            held.finite_loss = all(math.isfinite(loss.item()) for loss in held.losses)
        if held.finite_loss is False and self._first_nonfinite is None:
            self._first_nonfinite = held.record.serial
        held.end, held.losses, held.arriving = None, [], None
        self._spool.confirm(held.slot, held.finite_loss)
        self._healthy[held.record.serial] = held

    def _may_have_poisoned(self, serial: int) -> bool:
        return self._first_nonfinite is not None and 0 <= self._first_nonfinite - serial <= _STEPS_BEFORE_NONFINITE
