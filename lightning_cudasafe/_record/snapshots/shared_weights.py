"""Under DDP the ranks hold the same weights, so the first rank of a machine keeps them for the others.

They use no collective. The snapshots of local rank 0 carry a checksum of each large tensor. Another rank reads those
from its ring buffer, and leaves out of its own snapshot what matches. It copies for itself whatever does not.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ..._bundle.byte_ranges import parts_of
from ..._bundle.manifest import FrozenInfo, SnapshotInfo
from ..._util.memfd import close_in_forks
from ..ring_buffer.index import INDEX_NAME, Entry, RingBufferIndex
from ..ring_buffer.split_snapshots import SplitSnapshot
from .frozen import is_worth_sharing

LEAST_WEIGHTS = 2**22  # bytes; every rank can afford its own copy of fewer

_TIME_TO_FIND = 5  # seconds; the ranks open their ring buffers just after a barrier
_MOST_MISSES = 2
_FORGIVEN = 0.25


def checksum_name(name: str) -> str:
    return f"checksum of {name}"


def lendable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor with no name of its own may have another on each rank."""
    return {name: each for name, each in tensors.items() if not name.startswith("tensor ") and is_worth_sharing(each)}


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
        deadline = time.monotonic() + _TIME_TO_FIND
        while time.monotonic() < deadline:
            for process, path in _indices_here():
                with suppress(OSError, ValueError), ExitStack() as undo:
                    undo.callback((index := RingBufferIndex(os.open(path, os.O_RDWR))).close)
                    if (ring_buffer := index.lent_by(process, job)) is not None:
                        local_rank_zero = cls(index, os.open(f"/proc/{process}/fd/{ring_buffer}", os.O_RDONLY))
                        undo.pop_all()
                        return local_rank_zero
            time.sleep(0.02)
        return None

    def among(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those to leave to it."""
        is_reliable = self._misses < _MOST_MISSES
        return {name: each for name, each in lendable(tensors).items() if is_reliable and name not in self._differing}

    def split_snapshot(self, info: SnapshotInfo, checksums: Mapping[str, bytes]) -> SplitSnapshot | bool:
        """True if its snapshot of that step may yet come. False if that differs, in tensors that then stay our own."""
        held = [(entry, entry.info()) for entry in self._entries()]
        wanted = replace(info.step, rank=0)
        for entry, theirs in reversed(held):
            if isinstance(theirs, SnapshotInfo) and replace(theirs.step, rank=0) == wanted:
                parts = {name: data for name, _, data in parts_of(entry.data())}
                differing = {
                    name for name, own in checksums.items() if b"".join(parts.get(checksum_name(name), ())) != own
                }
                self._differing |= differing
                self._misses = 0
                frozen = [each for each, kind in held if theirs.frozen and isinstance(kind, FrozenInfo)]
                index, ring_buffer = (
                    f"/proc/{os.getpid()}/fd/{file}" for file in (self._index.file, self._ring_buffer)
                )
                info = replace(info, finite=theirs.finite)
                return not differing and SplitSnapshot(info, list(checksums), [entry, *frozen], (index, ring_buffer))
        return True

    def still_has(self, split_snapshot: SplitSnapshot) -> bool:
        assert self._index.file is not None
        return all(entry.is_listed(self._index.file) for entry in split_snapshot.entries)

    def give_up_waiting(self, *, for_good: bool) -> None:
        self._misses += _MOST_MISSES + 1 if for_good else 1

    def forgive(self) -> None:
        """At each snapshot, so that borrowing is tried again after a few."""
        self._misses = max(self._misses - _FORGIVEN, 0)

    def close(self) -> None:
        if self._index.file is not None:
            self._index.close()
            os.close(self._ring_buffer)

    def _entries(self) -> list[Entry]:
        lent = [replace(entry, file=self._ring_buffer) for entry in self._index.lent_entries()]
        return [entry for entry in lent if entry.is_whole]


def _indices_here() -> Iterator[tuple[int, Path]]:
    """Of this user's processes that run the same Python. Launchers wrap ranks too variously to go by parentage."""
    python = os.readlink("/proc/self/exe")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for path in (process / "fd").iterdir() if os.readlink(process / "exe") == python else ():
                with suppress(OSError):
                    if INDEX_NAME in os.readlink(path):
                        yield int(process.name), path
