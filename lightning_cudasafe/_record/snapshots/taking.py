"""Take snapshots often enough to replay from, and rarely enough to cost half a percent of the time."""

import math
import sys
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._bundle import tensorfile
from ..._bundle.manifest import Setup, SnapshotInfo
from ..._bundle.pending import BundleParts
from ..._bundle.pickling import Pickled
from ..._report.model import Step
from ..._util.device import Device, Staging, devices_of
from ..._util.memory import Buffer, flat_bytes, host_bytes, is_dense
from ..loop import LoopState
from ..memory_budget import Budget
from ..ring_buffer.slots import RingBuffer, Slot
from ..ring_buffer.split_snapshots import SplitSnapshot, settled
from .commit import Commit
from .degrading import DegradingPickler
from .frozen import FrozenWeights, checksum, untrained
from .schedule import schedule
from .shared_weights import LEAST_WEIGHTS, LocalRankZero, checksum_name, lendable
from .state import is_finite, named_state

_COPY_BYTES_PER_SECOND = 10e9  # a low guess for PCIe: the device's share of the cost is not measured
_CHECK_BYTES_PER_SECOND = 100e9  # and for the device's memory
_HOST_BYTES_PER_SECOND = 2e9
_SECONDS_PER_TENSOR = 1e-4  # to pickle it and what holds it
_LEAST_SECONDS = 5e-3
_ROUGHLY = 4  # times
_WAIT_FOR_LOCAL_RANK_ZERO = 30  # seconds, besides its copying
_FIRST_BYTES_PER_SECOND = 0.2e9  # into memory that is not yet pinned
_HISTORY = 32  # steps; a fault can be set up this long before it shows, without making anything non-finite


@dataclass
class _Pending:
    """A snapshot whose copies are still in the devices' queues, or being written."""

    info: SnapshotInfo
    header: bytes
    pieces: dict[str, list[Tensor]]
    checksums: dict[str, list[Tensor]]  # of the frozen weights that it shares
    borrowed: dict[str, list[Tensor]]  # and of those that it leaves to local rank 0
    dtypes: dict[str, torch.dtype]
    structure: bytes
    marks: list[tuple[Device, Any]]
    patience: float  # until when to wait for local rank 0's
    commit: Commit | None = None


class Snapshots:
    """Owns the snapshots' ring buffer, the staging memory, the frozen weights, and the view of local rank 0."""

    def __init__(
        self, loop: LoopState, budget: Budget, every: int | None, ring_buffer: RingBuffer, setup: Setup
    ) -> None:
        self._device = Device(loop.device)
        self._budget = budget
        self._schedule = schedule(every, setup.world_size)
        self._loop = loop
        self._ring_buffer = ring_buffer
        self._staging = Staging()
        self._frozen = FrozenWeights(ring_buffer)
        self._held: list[tuple[SnapshotInfo, Slot]] = []
        self._pending: _Pending | None = None
        self._degrading = DegradingPickler(loop, budget)
        self._always_nonfinite: set[str] | None = None  # masks and the like
        self._has_trained = self._is_local_rank_zero = self._is_demanded = False
        self._local_rank_zero: LocalRankZero | None = None
        self._pickling_times = deque([0.0], maxlen=2)
        self.oldest = self.newest_finite = self._functions = 0
        if setup.job and setup.ranks.get("num_devices", 1) > 1 and loop.sharded is None:
            self._join_ranks(setup.job, is_local_rank_zero=setup.ranks.get("local_rank") == 0)

    def demand(self) -> None:
        """The loop has a new step function."""
        self._is_demanded, self._functions = True, self._functions + 1

    def needs_attention(self, serial: int, stage: str) -> bool:
        """Whether to call `consider`. It is asked once in each step."""
        self._schedule.begin_step(stage)
        return self._is_first(serial, stage) or self._schedule.is_due(serial) or self._pending is not None

    def consider(self, serial: int, step: Step, *, at_boundary: bool) -> None:
        is_first = self._is_first(serial, step.stage)
        self._is_demanded = False
        is_due = at_boundary and self._schedule.is_due(serial)
        self._poll(is_last_chance=is_due or is_first, waits=is_first)
        if is_first:
            self._has_trained |= step.stage == "train"
            self._take_first(serial, step)
        elif at_boundary and self._schedule.is_due(serial):
            self._take(serial, step, is_first=False) if self._pending is None else self._schedule.missed()
            self._poll()

    @property
    def size(self) -> int:
        return self._ring_buffer.size + self._staging.size

    def contents(self) -> BundleParts:
        """Does not wait for one that is being written."""
        commit = self._pending and self._pending.commit
        slots = [slot for _, slot in self._held] + ([commit.slot] if commit and commit.is_written else [])
        return [*self._frozen.contents(), *settled([(slot.info(), self._ring_buffer.read(slot)) for slot in slots])]

    def close(self) -> None:
        if self._pending and self._pending.commit:
            self._pending.commit.wait()
        self._ring_buffer.close()
        if self._local_rank_zero:
            self._local_rank_zero.close()

    def give_up_device_objects(self) -> object:
        pinned = (self._staging, self._pending)
        self._staging = Staging()
        self._pending = None
        return pinned

    def _is_first(self, serial: int, stage: str) -> bool:
        """The sanity check's snapshot is in eval mode and precedes on_train_start, so training gets its own."""
        return serial == 0 or self._is_demanded or (not self._has_trained and stage == "train")

    def _join_ranks(self, job: str, *, is_local_rank_zero: bool) -> None:
        weights = sum(each.nbytes for _, each in named_state(self._loop.module) if is_dense(each))
        if weights < LEAST_WEIGHTS or sys.platform != "linux":
            return
        if is_local_rank_zero:
            self._ring_buffer.lend(job)
        self._is_local_rank_zero = is_local_rank_zero
        self._local_rank_zero = None if is_local_rank_zero else LocalRankZero.find(job)
        if is_local_rank_zero or self._local_rank_zero:
            self._budget.favour_local_rank_zero(is_local_rank_zero=is_local_rank_zero)

    def _take_first(self, serial: int, step: Step) -> None:
        """A crash in this very step needs it, so this waits. If local rank 0's differs, more is copied."""
        while True:
            self._take(serial, step, is_first=True)
            if (pending := self._pending) is None:
                return
            for device, _ in pending.marks:
                device.wait()
            self._poll(waits=True)
            if pending.commit or not pending.borrowed:
                return

    def _poll(self, *, is_last_chance: bool = False, waits: bool = False) -> None:
        """Commit only behind the mark: a copy queued after a fault leaves plausible stale bytes."""
        if (pending := self._pending) is None:
            return
        began = time.monotonic()
        if pending.commit is None:
            if not all(device.has_reached(mark) for device, mark in pending.marks):
                return
            split_snapshot = self._split_snapshot(pending, is_last_chance, waits)
            if split_snapshot is True:
                return
            if split_snapshot is False or not self._frozen.match(_as_bytes(pending.checksums)):
                self._pending = None
                return (
                    self._schedule.hurry() if split_snapshot is None else None
                )  # local rank 0 has none at any other step
            pending.commit = self._begin_commit(pending, split_snapshot, waits)
        if pending.commit.is_over or waits:
            self._pending = None
            self._hold(*pending.commit.result())
        self._schedule.charge(time.monotonic() - began)

    def _split_snapshot(self, pending: _Pending, is_last_chance: bool, waits: bool) -> SplitSnapshot | bool | None:
        """As `LocalRankZero.split_snapshot`, or None if it needs none."""
        if not (pending.borrowed and self._local_rank_zero):
            return None
        checksums = _as_bytes(pending.borrowed)
        while (split_snapshot := self._local_rank_zero.split_snapshot(pending.info, checksums)) is True:
            if is_last_chance or time.monotonic() > pending.patience:
                self._local_rank_zero.give_up_waiting(for_good=not is_last_chance)
                return False
            if not waits:
                break
            time.sleep(0.01)
        return split_snapshot

    def _take(self, serial: int, step: Step, is_first: bool) -> None:
        began = time.monotonic()
        own_time = time.thread_time()
        self._budget.look()
        if self._budget.is_squeezed and self._held and self._room_for(self._held[-1][1].length, self._frozen.size) < 1:
            self._make_room(0)  # the job may need the memory only for a while, so snapshots wait and do not degrade
            return self._schedule.postpone(serial)
        whole = self._degrading.pickle(
            lambda each: self._fits(self._unborrowed(each), is_first), must_fit=bool(self._held)
        )
        pickled = self._unborrowed(whole)
        pickling = time.monotonic() - began
        self._pickling_times.append(time.thread_time() - own_time)
        if (
            self._ring_buffer.size + pickled.nbytes > self._budget.snapshots and self._held
        ):  # the budget may have shrunk
            self._make_room(pickled.nbytes - _size(self._frozen.among(pickled.tensors)))
        if is_first and not self._frozen.holds(weights := self._to_share(pickled, is_first)):
            self._share_anew(weights)
            began = time.monotonic() - pickling  # later snapshots will not have that to do
        if not self._fits_shared(pickled, is_first=False):  # the copy is largely of weights that have since changed
            self._frozen.stop_sharing()
        shared = self._frozen.among(pickled.tensors)
        borrowed = {name: tensor for name, tensor in whole.tensors.items() if name not in pickled.tensors}
        lent = lendable(whole.tensors) if self._is_local_rank_zero else {}
        sums = {name: checksum(weight) for name, weight in (shared | borrowed | lent).items()}
        own = {name: tensor for name, tensor in pickled.tensors.items() if name not in shared}
        own = tensorfile.file_order({checksum_name(name): sums[name] for name in lent} | own)
        to_copy = own | {name: sums[name] for name in shared | borrowed}
        if self._device.is_host:
            pieces = {name: [flat_bytes(tensor).cpu()] for name, tensor in to_copy.items()}
        else:
            pieces = self._staging.copy(to_copy)
        info = SnapshotInfo(serial, step, self._degrading.contents, True, pickled.placeholders)
        is_mid_update = getattr(self._loop, "is_mid_update", False)  # only a loop without hooks has to say
        self._pending = _Pending(
            replace(info, frozen=bool(shared), functions=self._functions, mid_update=is_mid_update),
            tensorfile.header(own, pickled.structure),
            {name: pieces[name] for name in own},
            {name: pieces[name] for name in shared},
            {name: pieces[name] for name in borrowed},
            {name: tensor.dtype for name, tensor in own.items()},
            pickled.structure,
            [(device, device.mark()) for device in devices_of(whole.tensors.values()) or [self._device]],
            began + _WAIT_FOR_LOCAL_RANK_ZERO + _size(borrowed) / _FIRST_BYTES_PER_SECOND if is_first else math.inf,
        )
        if borrowed and self._device.is_host:  # it may wait for local rank 0's, while the step changes these
            self._pending.pieces = {name: [part.clone() for part in pieces[name]] for name in own}
        on_device = _size(own) / _COPY_BYTES_PER_SECOND + _size(shared) / _CHECK_BYTES_PER_SECOND
        measured = time.monotonic() - began + (0 if self._device.is_host else on_device)
        self._schedule.taken(serial, measured, self._estimate(whole.tensors))

    def _estimate(self, tensors: dict[str, Tensor]) -> float:
        """Of the seconds that a snapshot costs whichever rank has most to do. Ranks must agree on it, so the time that
        pickling took counts only where it is far more, and then roughly."""
        frozen = _size(untrained(tensors, self._loop.optimizers))
        speed = _HOST_BYTES_PER_SECOND if self._device.is_host else _COPY_BYTES_PER_SECOND
        copying = (_size(tensors) - frozen * 0.9) / speed  # a frozen weight is only checked
        estimate = _LEAST_SECONDS + len(tensors) * _SECONDS_PER_TENSOR + copying
        while estimate * _ROUGHLY < min(self._pickling_times):  # twice running, so not by a garbage collection
            estimate *= _ROUGHLY
        return estimate

    def _unborrowed(self, pickled: Pickled) -> Pickled:
        borrowed = self._local_rank_zero.among(pickled.tensors) if self._local_rank_zero else {}
        return replace(pickled, tensors={name: each for name, each in pickled.tensors.items() if name not in borrowed})

    def _make_room(self, size: int) -> None:
        """For one more snapshot. The one that a replay needs most stays."""
        largest = max(size, *(slot.length for _, slot in self._held))
        if len(self._held) > (room := max(self._room_for(largest, self._frozen.size), 1)):
            self._prune(room)
            self._ring_buffer.trim()

    def _to_share(self, pickled: Pickled, is_first: bool) -> dict[str, Tensor]:
        """Only a snapshot that waits for the device anyway can add to the frozen weights."""
        if is_first:
            return untrained(pickled.tensors, self._loop.optimizers)
        return self._frozen.among(pickled.tensors)

    def _share_anew(self, weights: dict[str, Tensor]) -> None:
        """At most the sanity check's snapshots are lost, which no longer describe the module."""
        self._device.wait()  # if a start hook has killed it, they stay
        self._keep([])
        self._always_nonfinite = None
        self._frozen.copy(weights)

    def _fits(self, pickled: Pickled, is_first: bool) -> bool:
        return self._room_for(pickled.nbytes, 0) >= 1 or self._fits_shared(pickled, is_first)

    def _fits_shared(self, pickled: Pickled, is_first: bool) -> bool:
        shared = _size(self._to_share(pickled, is_first))
        return self._room_for(pickled.nbytes - shared, max(shared, self._frozen.size)) >= 1

    def _room_for(self, size: int, frozen: int) -> int:
        spare = 1 if self._device.is_host else 2  # the snapshot being written while the old ones are held, and staging
        return (self._budget.snapshots - frozen) // size - spare

    def _begin_commit(self, pending: _Pending, split_snapshot: SplitSnapshot | None, waits: bool) -> Commit:
        def find_nonfinite() -> set[str]:
            named = {name: pieces for name, pieces in pending.pieces.items() if not name.startswith("tensor ")}
            return {name for name in named if not all(is_finite(piece, pending.dtypes[name]) for piece in named[name])}

        def describe(finite: bool) -> SnapshotInfo | SplitSnapshot:
            if split_snapshot is None:
                return replace(pending.info, finite=finite)
            return replace(
                split_snapshot, info=replace(split_snapshot.info, finite=finite and split_snapshot.info.finite)
            )

        def check() -> SnapshotInfo | SplitSnapshot:
            nonfinite = find_nonfinite()
            if self._always_nonfinite is None:
                self._always_nonfinite = nonfinite | self._frozen.nonfinite
            return describe(nonfinite <= self._always_nonfinite)

        data = [host_bytes(piece) for pieces in pending.pieces.values() for piece in pieces]
        buffers: list[Buffer] = [pending.header, *data, pending.structure]
        # On the host its pieces are the live weights.
        return Commit(self._ring_buffer, buffers, describe(True), check, may_defer=not (waits or self._device.is_host))

    def _hold(self, note: SnapshotInfo | SplitSnapshot, slot: Slot) -> None:
        self._held.append((note.info if isinstance(note, SplitSnapshot) else note, slot))
        if local_rank_zero := self._local_rank_zero:
            local_rank_zero.forgive()
            notes = [(info.serial, each.info()) for info, each in self._held]
            self._keep(
                [
                    serial
                    for serial, each in notes
                    if not isinstance(each, SplitSnapshot) or local_rank_zero.still_has(each)
                ]
                or [notes[-1][0]]
            )
        self._prune(max(self._room_for(slot.length, self._frozen.size), 1))

    def _prune(self, room: int) -> None:
        newest = self._held[-1][0].serial
        finite = [info.serial for info, _ in self._held if info.finite] or [newest]  # local rank 0's may be gone
        base = max((serial for serial in finite if newest - serial >= _HISTORY), default=finite[0])
        next_base = next((serial for serial in finite if serial > base), base)
        resumable = [info.serial for info, _ in self._held if info.finite and not info.mid_update]
        keep = list(dict.fromkeys([finite[-1], base, newest, *resumable[-1:], next_base]))[:room]
        self._keep(keep)
        self.oldest = min(keep)
        self.newest_finite = finite[-1]

    def _keep(self, serials: list[int]) -> None:
        for info, slot in self._held:
            if info.serial not in serials:
                self._ring_buffer.release(slot)
        self._held = [(info, slot) for info, slot in self._held if info.serial in serials]
        if not any(info.frozen for info, _ in self._held):
            self._frozen.drop()


def _as_bytes(checksums: dict[str, list[Tensor]]) -> dict[str, bytes]:
    return {name: b"".join(map(host_bytes, pieces)) for name, pieces in checksums.items()}


def _size(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
