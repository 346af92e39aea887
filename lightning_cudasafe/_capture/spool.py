"""Hold records, in their final file format, in reused slots of shared memory."""

import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._bundle.tensorfile import Buffer
from .ledger import STAMP, Ledger

_MAX_BUFFERS = 1024  # IOV_MAX
_CHUNK = 16 * 2**20


@dataclass
class Slot:
    offset: int
    capacity: int
    length: int = 0
    touched: int = 0  # the file is sparse, so only this much of the capacity costs memory
    row: int = 0  # in the ledger
    trailer: bytes = b""


class Spool:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Unlike /dev/shm, a memfd is not limited by a container's small mount.
        self._in_memory = hasattr(os, "memfd_create")
        self._file = open(os.memfd_create("cudasafe"), "r+b", 0) if self._in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self._end = 0
        self._free: list[Slot] = []

    def reserve(self, length: int, record: object) -> Slot:
        """Writing to used memory is several times faster than to fresh memory."""
        note = pickle.dumps(record)
        size = length + len(note) + STAMP.size
        while self._free and not self._ledger.is_being_read:
            slot = self._free.pop()
            if slot.capacity >= size:
                break
            self._give_back(slot)
        else:
            slot = Slot(self._end, max(mmap.ALLOCATIONGRANULARITY, 1 << size.bit_length()))
            self._end += slot.capacity
        slot.length, slot.touched = length, max(slot.touched, size)
        slot.row, stamp = self._ledger.add(self.fileno(), slot.offset, length, len(note))
        slot.trailer = note + stamp
        return slot

    def confirm(self, slot: Slot, finite_loss: bool | None) -> None:
        self._ledger.confirm(slot.row, finite_loss)

    def release(self, slot: Slot) -> None:
        self._ledger.remove(slot.row)
        self._free.append(slot)

    def write(self, slot: Slot, buffers: Sequence[Buffer]) -> None:
        if not self._in_memory:
            self._file.seek(slot.offset)
            self._file.writelines(buffers)
            return
        # One call for many buffers: a thread that took the GIL back for each would starve.
        left, offset = [memoryview(buffer) for buffer in (*buffers, slot.trailer) if len(buffer)], slot.offset
        while left:
            written = os.pwritev(self._file.fileno(), left[:_MAX_BUFFERS], offset)
            offset += written
            while left and written >= len(left[0]):
                written -= len(left.pop(0))
            if written:
                left[0] = left[0][written:]

    def read(self, slot: Slot) -> Iterator[bytes]:
        for start in range(0, slot.length, _CHUNK):
            self._file.seek(slot.offset + start)
            yield self._file.read(min(_CHUNK, slot.length - start))

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def _give_back(self, slot: Slot) -> None:
        if self._in_memory:
            with mmap.mmap(self._file.fileno(), slot.touched, offset=slot.offset) as pages:
                pages.madvise(mmap.MADV_REMOVE)
