"""Take snapshots often enough to replay from, and rarely enough to cost half a percent of the time.

A snapshot counts only once the device has got past it. The last finite one is kept, and one that is at least `_HISTORY`
steps older.
"""

import math
import sys
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from ..memory_budget import MemoryBudget
from ..ring_buffer.slots import RingBuffer, Slot
from ..ring_buffer.split_snapshots import SplitSnapshot, with_snapshots_joined
from .commit import Commit
from .degrading import DegradingPickler
from .frozen import FrozenWeights, checksum, untrained
from .schedule import schedule
from .shared_weights import LEAST_WEIGHTS, LocalRankZero, NoSplit, checksum_name, lendable
from .state import is_finite, is_named, named_state

_COPY_BYTES_PER_SECOND = 10e9  # a low guess for PCIe: the device's share of the cost is not measured
_CHECK_BYTES_PER_SECOND = 100e9  # and for the device's memory
_HOST_BYTES_PER_SECOND = 2e9
_SECONDS_PER_TENSOR = 1e-4  # to pickle it and what holds it
_LEAST_SECONDS = 5e-3
_FROZEN_DISCOUNT = 0.9  # of the cost of copying: a frozen weight is only checked
_ROUNDING = 4  # the factor by which an estimate grows towards the measured time
_WAIT_FOR_LOCAL_RANK_ZERO = 30  # seconds, besides its copying
_POLL_SECONDS = 0.01
_FIRST_BYTES_PER_SECOND = 0.2e9  # into memory that is not yet pinned
_HISTORY = 32  # steps; a fault can be set up this long before it shows, without making anything non-finite


@dataclass
class _Pending:
    """A snapshot whose copies are still in the devices' queues, or being written."""

    info: SnapshotInfo
    header: bytes
    pieces: dict[str, list[Tensor]]
    checksums: dict[str, list[Tensor]]  # of the frozen weights that it shares
    borrowed: dict[str, list[Tensor]]  # checksums of the tensors that it leaves to local rank 0
    dtypes: dict[str, torch.dtype]
    structure: bytes
    marks: list[tuple[Device, Any]]
    deadline: float  # until when to wait for local rank 0's snapshot
    commit: Commit | None = None


class _Held(NamedTuple):
    """A snapshot that lies in the ring buffer."""

    info: SnapshotInfo
    slot: Slot


class Snapshots:
    """Takes one rank's snapshots, and keeps the most useful ones in a ring buffer, within the memory budget.

    A snapshot is pickled and its copies are queued (`_take`). Once the devices have made them, it is checked and
    written (`_poll`). Then older snapshots may be dropped (`_hold`).
    """

    def __init__(
        self, loop: LoopState, budget: MemoryBudget, every: int | None, ring_buffer: RingBuffer, setup: Setup
    ) -> None:
        self._device = Device(loop.device)
        self._budget = budget
        self._schedule = schedule(every, setup.world_size)
        self._loop = loop
        self._ring_buffer = ring_buffer
        self._staging = Staging()
        self._frozen = FrozenWeights(ring_buffer)
        self._held: list[_Held] = []
        self._pending: _Pending | None = None
        self._degrading = DegradingPickler(loop, budget)
        self._always_nonfinite: set[str] | None = None  # masks and the like
        self._has_trained = False
        self._is_demanded = False
        self._is_local_rank_zero = False
        self._local_rank_zero: LocalRankZero | None = None  # set on the ranks that leave their weights to it
        self._pickling_times = deque([0.0], maxlen=2)
        self._functions = 0
        self.quiet_until = -math.inf  # before this time, a step needs no attention
        self.oldest = 0  # this and the next are serials of snapshots that are held
        self.newest_finite = 0
        if setup.job and setup.ranks.get("num_devices", 1) > 1 and loop.sharded is None:
            self._join_ranks(setup.job, is_local_rank_zero=setup.ranks.get("local_rank") == 0)

    def demand(self) -> None:
        """Ask for a snapshot at the next step, because the loop has a new step function."""
        self._is_demanded = True
        self._functions += 1
        self.quiet_until = -math.inf

    def needs_attention(self, serial: int, stage: str) -> bool:
        """Whether to call `consider`. It is asked once in each step after `quiet_until`."""
        self._schedule.begin_step(stage)
        return self._is_first(serial, stage) or self._schedule.is_due(serial) or self._pending is not None

    def consider(self, serial: int, step: Step, *, at_boundary: bool) -> None:
        """Go on with the pending snapshot, and take a new one if it is due."""
        is_first = self._is_first(serial, step.stage)
        self._is_demanded = False
        is_due = at_boundary and self._schedule.is_due(serial)
        self._poll(is_last_chance=is_due or is_first, waits=is_first)
        if is_first:
            self._has_trained |= step.stage == "train"
            self._take_first(serial, step)
        elif at_boundary and self._schedule.is_due(serial):  # polling may have changed the schedule
            if self._pending is None:
                self._take(serial, step, is_first=False)
            else:
                self._schedule.missed()
            self._poll()
        is_idle = self._has_trained and self._pending is None
        self.quiet_until = self._schedule.quiet_until if is_idle else -math.inf

    @property
    def size(self) -> int:
        return self._ring_buffer.size + self._staging.size

    def contents(self) -> BundleParts:
        """Return the frozen weights and the snapshots for a bundle, without waiting for one that is being written."""
        slots = [each.slot for each in self._held]
        commit = self._pending.commit if self._pending else None
        if commit and commit.is_written:
            slots.append(commit.slot)
        parts = [(slot.info(), self._ring_buffer.read(slot)) for slot in slots]
        return [*self._frozen.contents(), *with_snapshots_joined(parts)]

    def close(self) -> None:
        if self._pending and self._pending.commit:
            self._pending.commit.wait()
        self._ring_buffer.close()
        if self._local_rank_zero:
            self._local_rank_zero.close()

    def give_up_device_objects(self) -> object:
        """Hand over the pinned memory and the events, which must not be freed if the device has died."""
        pinned = (self._staging, self._pending)
        self._staging = Staging()
        self._pending = None
        return pinned

    def _is_first(self, serial: int, stage: str) -> bool:
        """Whether this step needs a snapshot whatever the schedule says.

        The sanity check's snapshot is in eval mode and precedes on_train_start, so training gets its own.
        """
        return serial == 0 or self._is_demanded or (not self._has_trained and stage == "train")

    def _join_ranks(self, job: str, *, is_local_rank_zero: bool) -> None:
        """Arrange that local rank 0 keeps the weights for all ranks of this machine, if they are large."""
        weights = sum(each.nbytes for _, each in named_state(self._loop.module) if is_dense(each))
        if weights < LEAST_WEIGHTS or sys.platform != "linux":
            return
        if is_local_rank_zero:
            self._ring_buffer.lend(job)
        else:
            self._local_rank_zero = LocalRankZero.find(job)
        self._is_local_rank_zero = is_local_rank_zero
        if is_local_rank_zero or self._local_rank_zero:
            self._budget.favour_local_rank_zero(is_local_rank_zero=is_local_rank_zero)

    def _take_first(self, serial: int, step: Step) -> None:
        """Take a snapshot and wait for it, since a crash in this very step needs it.

        If local rank 0's tensors turn out to differ, it is taken again with copies of those.
        """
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
        """Move the pending snapshot on as far as it can go."""
        pending = self._pending
        if pending is None:
            return
        began = time.monotonic()
        if pending.commit is None:
            pending.commit = self._commit_if_ready(pending, is_last_chance, waits)
            if pending.commit is None:
                return
        if pending.commit.is_over or waits:
            self._pending = None
            self._hold(pending.commit.result())
        self._schedule.charge(time.monotonic() - began)

    def _commit_if_ready(self, pending: _Pending, is_last_chance: bool, waits: bool) -> Commit | None:
        """Begin to write the snapshot. Returns None if it is too early, or if the snapshot had to be dropped."""
        # A copy that was queued after a fault leaves plausible stale bytes, so each device must have passed its mark.
        if not all(device.has_reached(mark) for device, mark in pending.marks):
            return None
        split = None
        if pending.borrowed:
            answer = self._ask_local_rank_zero(pending, is_last_chance, waits)
            if isinstance(answer, NoSplit):
                if answer is NoSplit.NEVER:
                    self._pending = None
                return None
            split = answer
        if not self._frozen.match(_as_bytes(pending.checksums)):
            self._pending = None
            if split is None:  # a split one cannot be retaken, as local rank 0 has no snapshot at another step
                self._schedule.hurry()
            return None
        return self._begin_commit(pending, split, waits)

    def _ask_local_rank_zero(self, pending: _Pending, is_last_chance: bool, waits: bool) -> SplitSnapshot | NoSplit:
        """Look for local rank 0's snapshot of the same step, and give up at the deadline or the last chance."""
        assert self._local_rank_zero
        checksums = _as_bytes(pending.borrowed)
        while True:
            answer = self._local_rank_zero.split_snapshot(pending.info, checksums)
            if answer is not NoSplit.NOT_YET:
                return answer
            if is_last_chance or time.monotonic() > pending.deadline:
                self._local_rank_zero.give_up_waiting(for_good=not is_last_chance)
                return NoSplit.NEVER
            if not waits:
                return NoSplit.NOT_YET
            time.sleep(_POLL_SECONDS)

    def _take(self, serial: int, step: Step, is_first: bool) -> None:
        """Pickle the state, make room for it, and queue the copies of its tensors. It then is the pending snapshot."""
        began = time.monotonic()
        own_time = time.thread_time()
        self._budget.look()
        if self._is_short_of_memory():  # the job may need it only for a while, so snapshots wait and do not degrade
            self._make_room(0)
            self._schedule.postpone(serial)
            return

        def fits(candidate: Pickled) -> bool:
            return self._fits(self._without_borrowed(candidate), is_first)

        whole = self._degrading.pickle(fits, must_fit=bool(self._held))
        pickled = self._without_borrowed(whole)
        pickling = time.monotonic() - began
        self._pickling_times.append(time.thread_time() - own_time)
        if self._held and self._ring_buffer.size + pickled.nbytes > self._budget.snapshots:  # it may have shrunk
            self._make_room(pickled.nbytes - _size(self._frozen.among(pickled.tensors)))
        if is_first:
            weights = self._to_share(pickled, is_first)
            if not self._frozen.holds(weights):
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
        pieces = self._queue_copies(own | {name: sums[name] for name in shared | borrowed})
        if borrowed and self._device.is_host:  # the step changes these while the snapshot waits for local rank 0's
            pieces |= {name: [part.clone() for part in pieces[name]] for name in own}

        patience = _WAIT_FOR_LOCAL_RANK_ZERO + _size(borrowed) / _FIRST_BYTES_PER_SECOND if is_first else math.inf
        devices = devices_of(whole.tensors.values()) or [self._device]
        info = SnapshotInfo(
            serial,
            step,
            self._degrading.contents,
            finite=True,  # until the commit has checked it
            placeholders=pickled.placeholders,
            frozen=bool(shared),
            functions=self._functions,
            mid_update=getattr(self._loop, "is_mid_update", False),  # only a loop without hooks has to say
        )
        self._pending = _Pending(
            info=info,
            header=tensorfile.header(own, pickled.structure),
            pieces={name: pieces[name] for name in own},
            checksums={name: pieces[name] for name in shared},
            borrowed={name: pieces[name] for name in borrowed},
            dtypes={name: tensor.dtype for name, tensor in own.items()},
            structure=pickled.structure,
            marks=[(device, device.mark()) for device in devices],
            deadline=began + patience,
        )
        measured = time.monotonic() - began
        if not self._device.is_host:
            measured += _size(own) / _COPY_BYTES_PER_SECOND + _size(shared) / _CHECK_BYTES_PER_SECOND
        self._schedule.taken(serial, measured, self._estimate(whole.tensors))

    def _is_short_of_memory(self) -> bool:
        """Whether the job's own needs have left no room for a snapshot as large as the last."""
        if not (self._budget.is_squeezed and self._held):
            return False
        return self._room_for(self._held[-1].slot.length, self._frozen.size) < 1

    def _queue_copies(self, tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        if self._device.is_host:
            return {name: [flat_bytes(tensor).cpu()] for name, tensor in tensors.items()}
        return self._staging.copy(tensors)

    def _estimate(self, tensors: dict[str, Tensor]) -> float:
        """Estimate the seconds that a snapshot costs the rank that has most to do.

        Ranks must agree on it, so the time that pickling took counts only where it is far more, and then roughly.
        """
        frozen = _size(untrained(tensors, self._loop.optimizers))
        speed = _HOST_BYTES_PER_SECOND if self._device.is_host else _COPY_BYTES_PER_SECOND
        copying = (_size(tensors) - frozen * _FROZEN_DISCOUNT) / speed
        estimate = _LEAST_SECONDS + len(tensors) * _SECONDS_PER_TENSOR + copying
        while estimate * _ROUNDING < min(self._pickling_times):  # twice running, so not by a garbage collection
            estimate *= _ROUNDING
        return estimate

    def _without_borrowed(self, pickled: Pickled) -> Pickled:
        borrowed = self._local_rank_zero.among(pickled.tensors) if self._local_rank_zero else {}
        return replace(pickled, tensors={name: each for name, each in pickled.tensors.items() if name not in borrowed})

    def _make_room(self, size: int) -> None:
        """Drop snapshots until one more of this size fits. The one that a replay needs most stays."""
        largest = max(size, *(each.slot.length for each in self._held))
        room = max(self._room_for(largest, self._frozen.size), 1)
        if len(self._held) > room:
            self._prune(room)
            self._ring_buffer.trim()

    def _to_share(self, pickled: Pickled, is_first: bool) -> dict[str, Tensor]:
        """Return the weights to treat as frozen. Only a snapshot that waits for the device anyway can add to them."""
        if is_first:
            return untrained(pickled.tensors, self._loop.optimizers)
        return self._frozen.among(pickled.tensors)

    def _share_anew(self, weights: dict[str, Tensor]) -> None:
        """Make a new copy of the frozen weights, and drop the snapshots that are held.

        At most the sanity check's snapshots are lost, and those have ceased to describe the module.
        """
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
        """Return how many snapshots of `size` bytes can be held beside `frozen` bytes of frozen weights."""
        spare = 1 if self._device.is_host else 2  # the snapshot being written while the old ones are held, and staging
        return (self._budget.snapshots - frozen) // size - spare

    def _begin_commit(self, pending: _Pending, split: SplitSnapshot | None, waits: bool) -> Commit:
        def describe(finite: bool) -> SnapshotInfo | SplitSnapshot:
            if split is None:
                return replace(pending.info, finite=finite)
            return replace(split, info=replace(split.info, finite=finite and split.info.finite))

        def check() -> SnapshotInfo | SplitSnapshot:
            nonfinite = {
                name
                for name, pieces in pending.pieces.items()
                if is_named(name) and not all(is_finite(piece, pending.dtypes[name]) for piece in pieces)
            }
            if self._always_nonfinite is None:
                self._always_nonfinite = nonfinite | self._frozen.nonfinite
            return describe(nonfinite <= self._always_nonfinite)

        data = [host_bytes(piece) for pieces in pending.pieces.values() for piece in pieces]
        buffers: list[Buffer] = [pending.header, *data, pending.structure]
        may_defer = not (waits or self._device.is_host)  # on the host, the pieces are the live weights
        return Commit(self._ring_buffer, buffers, describe(True), check, may_defer=may_defer)

    def _hold(self, slot: Slot) -> None:
        """Keep a snapshot that has been written, and drop those that have lost their weights or do not fit."""
        note: SnapshotInfo | SplitSnapshot = slot.info()
        info = note.info if isinstance(note, SplitSnapshot) else note
        self._held.append(_Held(info, slot))
        if self._local_rank_zero:
            self._local_rank_zero.reduce_misses()
            usable = [each.info.serial for each in self._held if self._local_rank_zero.still_has(each.slot.info())]
            self._keep(usable or [info.serial])
        self._prune(max(self._room_for(slot.length, self._frozen.size), 1))

    def _prune(self, room: int) -> None:
        """Keep at most `room` snapshots. `base` is the one that lets a replay go `_HISTORY` steps back."""
        newest = self._held[-1].info.serial
        finite = [info.serial for info, _ in self._held if info.finite] or [newest]  # local rank 0's may be gone
        base = max((serial for serial in finite if newest - serial >= _HISTORY), default=finite[0])
        next_base = next((serial for serial in finite if serial > base), base)
        resumable = [info.serial for info, _ in self._held if info.finite and not info.mid_update]
        most_useful_first = dict.fromkeys([finite[-1], base, newest, *resumable[-1:], next_base])
        keep = list(most_useful_first)[:room]
        self._keep(keep)
        self.oldest = min(keep)
        self.newest_finite = finite[-1]

    def _keep(self, serials: list[int]) -> None:
        for info, slot in self._held:
            if info.serial not in serials:
                self._ring_buffer.release(slot)
        self._held = [each for each in self._held if each.info.serial in serials]
        if not any(info.frozen for info, _ in self._held):
            self._frozen.drop()


def _as_bytes(checksums: dict[str, list[Tensor]]) -> dict[str, bytes]:
    return {name: b"".join(map(host_bytes, pieces)) for name, pieces in checksums.items()}


def _size(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
