"""Take anchors often enough to replay from and rarely enough to cost under 1% of the time."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.manifest import AnchorRecord
from .._bundle.pickling import Pickled
from .._report.model import Step
from .._report.wording import listed
from .device import Device, Staging
from .spool import Slot, Spool
from .state import StatePickler

_TIME_PER_COST = 100
_COPY_BYTES_PER_SECOND = 10e9  # a low guess for PCIe: the device's share of the cost is not measured
_HISTORY = 32  # steps; a fault can be set up this long before it shows, without making anything non-finite
_SPARE_COPIES = 2  # staging, and the anchor being written while the old ones are still held
_DEGRADED = {
    "no_optimizer_state": "anchors will hold no optimizer state",
    "no_weights": "anchors will hold the model's structure but not its weights",
}


@dataclass
class _Pending:
    record: AnchorRecord
    header: bytes
    pieces: dict[str, list[Tensor]]
    dtypes: dict[str, torch.dtype]
    structure: bytes
    mark: Any


class Anchors:
    def __init__(
        self,
        pickler: StatePickler,
        device: Device,
        budget: int,
        every: int | None,
        warn: Callable[[str], None],
        spool: Spool,
    ) -> None:
        self._device, self._budget, self._every, self._warn = device, budget, every, warn
        self._pickler, self._spool, self._staging = pickler, spool, Staging()
        self._held: list[tuple[AnchorRecord, Slot]] = []
        self._pending: _Pending | None = None
        self._contents = pickler.fullest
        self._always_nonfinite: set[str] | None = None  # masks and the like
        self._last_serial, self._due = 0, 0.0
        self._has_trained = False
        self.oldest = self.newest_finite = 0

    def poll(self) -> None:
        """Commit only behind the mark: a copy queued after a fault leaves plausible stale bytes."""
        if self._pending is not None and self._device.has_reached(self._pending.mark):
            began = time.monotonic()
            self._commit(self._pending)
            self._pending = None
            self._due += (time.monotonic() - began) * _TIME_PER_COST

    def consider(self, serial: int, step: Step, *, at_boundary: bool) -> None:
        # The sanity check's anchor is in eval mode and precedes on_train_start, so training gets its own.
        first = serial == 0 or (step.stage == "train" and not self._has_trained)
        due = time.monotonic() >= self._due if self._every is None else serial - self._last_serial >= self._every
        if first or (due and at_boundary and self._pending is None):
            self._has_trained |= step.stage == "train"
            self._take(serial, step)
            if first:
                self._device.wait()
            self.poll()

    def contents(self) -> list[tuple[AnchorRecord, Iterable[bytes]]]:
        return [(record, self._spool.read(slot)) for record, slot in self._held]

    def close(self) -> None:
        self._spool.close()

    def _take(self, serial: int, step: Step) -> None:
        began = time.monotonic()
        pickled = self._pickle()
        if self._device.is_host:
            pieces = {name: [tensorfile.flat_bytes(tensor).cpu()] for name, tensor in pickled.tensors.items()}
        else:
            pieces = self._staging.copy(pickled.tensors)
        self._pending = _Pending(
            AnchorRecord(serial, step, self._contents, True, pickled.placeholders),
            tensorfile.header(pickled.tensors, pickled.structure),
            pieces,
            {name: tensor.dtype for name, tensor in pickled.tensors.items()},
            pickled.structure,
            self._device.mark(),
        )
        now = time.monotonic()
        self._last_serial = serial
        self._due = now + (now - began + pickled.nbytes / _COPY_BYTES_PER_SECOND) * _TIME_PER_COST

    def _pickle(self) -> Pickled:
        """The fullest anchor that can be made and fits. Once degraded, anchors stay so."""
        before = self._contents
        pickled = self._pickle_or_lose_module()
        if self._room_for(pickled.nbytes) < 1 and (bulk := self._pickler.leave_out_bulk(self._budget // 16)):
            self._warn(f"To stay within its memory budget, anchors will not hold the module's {listed(bulk)}.")
            pickled = self._pickle_or_lose_module()
        for fuller, lesser in (("full", "no_optimizer_state"), ("no_optimizer_state", "no_weights")):
            if self._contents == fuller and self._room_for(pickled.nbytes) < 1:
                self._contents = lesser
                pickled = self._pickler.pickle(lesser)
        if self._room_for(pickled.nbytes) < 1 and self._held:
            raise MemoryError(f"an anchor has grown to {pickled.nbytes >> 20} MiB, past the memory budget")
        if self._contents != before and self._contents in _DEGRADED:
            self._warn(f"To stay within its memory budget, {_DEGRADED[self._contents]}. Raise `memory_budget`.")
        return pickled

    def _pickle_or_lose_module(self) -> Pickled:
        try:
            pickled = self._pickler.pickle(self._contents)
            if not pickled.lost_modules:
                return pickled
            reason = f"{pickled.lost_modules[0]} refuses to be pickled"
        except Exception as error:  # pickling runs the user's code
            if self._device.is_dead(patience=0):
                raise
            reason = f"{type(error).__name__}: {error}"
        self._warn(
            f"The model cannot be saved ({reason}). A bundle will hold the batches and weights, "
            "and replaying it will need a freshly built model: replay(path, model=...)."
        )
        self._contents = "no_module"
        return self._pickler.pickle(self._contents)

    def _room_for(self, size: int) -> int:
        return self._budget // size - _SPARE_COPIES

    def _commit(self, pending: _Pending) -> None:
        nonfinite = {
            name
            for name, pieces in pending.pieces.items()
            if not name.startswith("tensor ") and not all(_is_finite(piece, pending.dtypes[name]) for piece in pieces)
        }
        if self._always_nonfinite is None:
            self._always_nonfinite = nonfinite
        data = [piece.numpy().data for pieces in pending.pieces.values() for piece in pieces]
        buffers: list[tensorfile.Buffer] = [pending.header, *data, pending.structure]
        record = replace(pending.record, finite=nonfinite <= self._always_nonfinite)
        slot = self._spool.reserve(sum(map(len, buffers)), record)
        self._spool.write(slot, buffers)
        self._held.append((record, slot))
        self._prune(max(self._room_for(slot.length), 1))

    def _prune(self, room: int) -> None:
        newest = self._held[-1][0].serial
        finite = [record.serial for record, _ in self._held if record.finite]
        base = max((serial for serial in finite if newest - serial >= _HISTORY), default=finite[0])
        next_base = next((serial for serial in finite if serial > base), base)
        keep = list(dict.fromkeys([finite[-1], base, newest, next_base]))[:room]
        for record, slot in self._held:
            if record.serial not in keep:
                self._spool.release(slot)
        self._held = [(record, slot) for record, slot in self._held if record.serial in keep]
        self.oldest, self.newest_finite = min(keep), finite[-1]


def _is_finite(data: Tensor, dtype: torch.dtype) -> bool:
    if not dtype.is_floating_point or dtype.itemsize == 1 or not len(data):
        return True
    return all(bool(extreme.isfinite()) for extreme in data.view(dtype).aminmax())
