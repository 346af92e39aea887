"""Under DDP the ranks hold the same weights, so the first rank of a machine keeps them for the others.

They use no collective. The snapshots of local rank 0 carry a checksum of each large tensor. Another rank reads those
from its ring buffer, and leaves out of its own snapshot what matches. It copies for itself whatever does not.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from torch import Tensor

from ..._bundle.byte_ranges import parts_of
from ..._bundle.manifest import FrozenInfo, SnapshotInfo
from ..._util.memfd import close_in_forks
from ..ring_buffer.index import INDEX_NAME, Entry, RingBufferIndex
from ..ring_buffer.split_snapshots import SplitSnapshot
from .frozen import is_worth_sharing
from .state import is_named

LEAST_WEIGHTS = 2**22  # bytes; every rank can afford its own copy of fewer

_TIME_TO_FIND = 5  # seconds; the ranks open their ring buffers just after a barrier
_POLL_SECONDS = 0.02
_MOST_MISSES = 2  # waits in vain for local rank 0, after which a rank copies everything for itself
_MISSES_DROPPED_PER_SNAPSHOT = 0.25


class NoSplit(Enum):
    """Why a snapshot cannot leave its large tensors to local rank 0."""

    NOT_YET = auto()  # local rank 0's snapshot of that step may still come
    NEVER = auto()  # its tensors differ, or it did not come in time


def checksum_name(name: str) -> str:
    return f"checksum of {name}"


def lendable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that ranks can share. One with no name of its own may be numbered differently on each."""
    return {name: each for name, each in tensors.items() if is_named(name) and is_worth_sharing(each)}


class LocalRankZero:
    """Another rank's view of local rank 0: its index, its ring buffer, and the tensors that cannot be borrowed."""

    def __init__(self, index: RingBufferIndex, ring_buffer: int) -> None:
        self._index = index
        self._ring_buffer = ring_buffer
        self._differing: set[str] = set()
        self._misses = 0.0
        close_in_forks(self.close)

    @classmethod
    def find(cls, job: str) -> "LocalRankZero | None":
        """Wait briefly for the process on this machine that offers its ring buffer to this job."""
        deadline = time.monotonic() + _TIME_TO_FIND
        while time.monotonic() < deadline:
            for process, path in _indices_here():
                with suppress(OSError, ValueError), ExitStack() as undo:
                    index = RingBufferIndex(os.open(path, os.O_RDWR))
                    undo.callback(index.close)
                    ring_buffer = index.lent_by(process, job)
                    if ring_buffer is not None:
                        local_rank_zero = cls(index, os.open(f"/proc/{process}/fd/{ring_buffer}", os.O_RDONLY))
                        undo.pop_all()
                        return local_rank_zero
            time.sleep(_POLL_SECONDS)
        return None

    def among(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that this rank need not copy, because local rank 0 should have the same."""
        if self._misses >= _MOST_MISSES:
            return {}
        return {name: each for name, each in lendable(tensors).items() if name not in self._differing}

    def split_snapshot(self, info: SnapshotInfo, checksums: Mapping[str, bytes]) -> SplitSnapshot | NoSplit:
        """Link a snapshot to local rank 0's of the same step. A tensor that differs is never borrowed again."""
        held = [(entry, entry.info()) for entry in self._entries()]
        wanted = replace(info.step, rank=0)
        for entry, theirs in reversed(held):
            if not isinstance(theirs, SnapshotInfo) or replace(theirs.step, rank=0) != wanted:
                continue
            parts = {name: data for name, _, data in parts_of(entry.data())}
            differing = {name for name, own in checksums.items() if b"".join(parts.get(checksum_name(name), ())) != own}
            self._misses = 0
            if differing:
                self._differing |= differing
                return NoSplit.NEVER
            frozen = [each for each, kind in held if theirs.frozen and isinstance(kind, FrozenInfo)]
            descriptors = f"/proc/{os.getpid()}/fd"
            return SplitSnapshot(
                info=replace(info, finite=theirs.finite),
                names=list(checksums),
                entries=[entry, *frozen],
                files=(f"{descriptors}/{self._index.file}", f"{descriptors}/{self._ring_buffer}"),
            )
        return NoSplit.NOT_YET

    def still_has(self, snapshot: SnapshotInfo | SplitSnapshot) -> bool:
        """Whether local rank 0 still holds whatever this snapshot has left to it."""
        if not isinstance(snapshot, SplitSnapshot):
            return True
        assert self._index.file is not None
        return all(entry.is_listed(self._index.file) for entry in snapshot.entries)

    def give_up_waiting(self, *, for_good: bool) -> None:
        self._misses += _MOST_MISSES + 1 if for_good else 1

    def reduce_misses(self) -> None:
        """Call at each snapshot, so that borrowing is tried again after a few."""
        self._misses = max(self._misses - _MISSES_DROPPED_PER_SNAPSHOT, 0)

    def close(self) -> None:
        if self._index.file is not None:
            self._index.close()
            os.close(self._ring_buffer)

    def _entries(self) -> list[Entry]:
        lent = [replace(entry, file=self._ring_buffer) for entry in self._index.lent_entries()]
        return [entry for entry in lent if entry.is_whole]


def _indices_here() -> Iterator[tuple[int, Path]]:
    """Yield the process id and the path of each ring buffer index that a process of the same Python has open.

    Launchers wrap ranks in too many ways for their parent process to identify them.
    """
    python = os.readlink("/proc/self/exe")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "exe") != python:
                continue
            for path in (process / "fd").iterdir():
                with suppress(OSError):
                    if INDEX_NAME in os.readlink(path):
                        yield int(process.name), path
