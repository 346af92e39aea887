"""Hold records, in their final file format, in reused slots of shared memory."""

import mmap
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..._bundle.byte_ranges import ByteRange
from ..._util.memfd import close_in_forks, give_back, memory_file
from ..._util.memory import Buffer
from ..memory_budget import address_space
from .index import STAMP, RingBufferIndex

_MAX_BUFFERS = 1024  # IOV_MAX
_MADV_POPULATE_WRITE = 23


@dataclass(slots=True)
class Slot:
    """The part of a ring buffer that holds one record."""

    offset: int
    capacity: int
    length: int = 0
    touched: int = 0  # the file is sparse, so only this much of the capacity costs memory
    is_backed: bool = False  # an earlier record has touched all that this one needs
    row: int = 0  # in the index
    trailer: bytes = b""

    def info(self) -> Any:
        return pickle.loads(self.trailer)

    def correct(self, info: object) -> None:
        """Replace the slot's description before the slot is written. The new pickle must be as long as the old."""
        note = pickle.dumps(info)
        assert len(note) + STAMP.size == len(self.trailer)
        self.trailer = note + self.trailer[len(note) :]


class RingBuffer:
    """Hands out slots of one sparse file in memory, and uses released ones again."""

    def __init__(self, index: RingBufferIndex) -> None:
        self._index = index
        in_memory = memory_file("cudasafe")
        self.is_in_memory = in_memory is not None
        self._file = tempfile.TemporaryFile() if in_memory is None else open(in_memory, "r+b", 0)  # noqa: SIM115
        self._descriptor = self._file.fileno()
        self._mapping: Any = None  # one for all slots, because each holds a file descriptor
        self._may_map = self.is_in_memory and address_space() is None  # under `ulimit -v`, that space is the job's
        self._end = self.size = 0  # of the file, and of the memory behind it
        self._owner: int | None = os.getpid()  # who frees its memory on closing
        self._free: list[Slot] = []
        self._emptied: defaultdict[int, list[Slot]] = defaultdict(list)  # by capacity

    def reserve(self, length: int, info: object) -> Slot:
        """Return a slot for a record, a used one if possible: writing to fresh memory is several times slower."""
        note = pickle.dumps(info)
        size = length + len(note) + STAMP.size
        while self._free and not self._index.is_being_read:
            slot = self._free.pop()
            if slot.capacity >= size:
                break
            self._empty(slot)
        else:
            slot = self._new_slot(size)
        slot.length = length
        slot.is_backed = size <= slot.touched
        if not slot.is_backed:
            self.size -= slot.touched
            slot.touched = size + -size % mmap.PAGESIZE
            self.size += slot.touched
        slot.row, stamp = self._index.add(self._descriptor, slot.offset, length, len(note))
        slot.trailer = note + stamp
        return slot

    def release(self, slot: Slot) -> None:
        self._index.remove(slot.row)
        self._free.append(slot)

    def discard(self, slot: Slot) -> None:
        """Release a slot that no later record will need."""
        self._index.remove(slot.row)
        if not self._index.is_being_read:
            self._empty(slot)

    def trim(self) -> None:
        """Give back the memory of the slots that are waiting to be used again."""
        while self._free and not self._index.is_being_read:
            self._empty(self._free.pop())

    def write(self, slot: Slot, buffers: Iterable[Buffer]) -> None:
        """Write a record into its slot.

        The mapping is twice as fast as a system call. It is used only for pages that already exist, because running
        out of memory in it would be a SIGBUS.
        """
        if not self.is_in_memory:
            self._file.seek(slot.offset)
            self._file.writelines(buffers)
        elif self._mapping is None:
            self._write_each(slot, buffers)
        elif slot.is_backed:
            self._mapping.seek(slot.offset)
            sum(map(self._mapping.write, buffers))  # the loop stays in C
            self._mapping.write(slot.trailer)
        else:
            self._write_each(slot, buffers)
            with suppress(OSError):  # before Linux 5.14, the next write takes a fault for each page instead
                self._mapping.madvise(_MADV_POPULATE_WRITE, slot.offset, slot.touched)

    def write_at_once(self, slot: Slot, buffers: Sequence[Buffer]) -> None:
        """Write in one system call, so that a thread need not wait for the GIL again. The file must be in memory."""
        self._write_at(slot.offset, [*buffers, slot.trailer])

    def read(self, slot: Slot) -> ByteRange:
        def pread(size: int, offset: int) -> bytes:  # Windows has none
            self._file.seek(offset)
            return self._file.read(size)

        return ByteRange(pread, slot.offset, slot.length)

    def lend(self, job: str) -> None:
        """Let other ranks read this ring buffer from now on, even after this rank has closed it."""
        self._index.lend(self._descriptor, job)
        self._owner = None
        close_in_forks(self.close)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
        if self.is_in_memory and not (self._file.closed or self._index.is_being_read) and os.getpid() == self._owner:
            self._file.truncate(0)  # forked loader workers have it open too, and would keep its memory
        with suppress(OSError):  # a full disk, as it flushes what is no longer needed
            self._file.close()

    def _write_each(self, slot: Slot, buffers: Iterable[Buffer]) -> None:
        offset = slot.offset
        for buffer in buffers:
            offset = self._write_at(offset, [buffer])
        self._write_at(offset, [slot.trailer])

    def _write_at(self, offset: int, buffers: list[Buffer]) -> int:
        left = [memoryview(buffer) for buffer in buffers if len(buffer)]
        while left:
            written = os.pwritev(self._descriptor, left[:_MAX_BUFFERS], offset)
            offset += written
            while left and written >= len(left[0]):
                written -= len(left.pop(0))
            if written:
                left[0] = left[0][written:]
        return offset

    def _new_slot(self, size: int) -> Slot:
        capacity = max(mmap.ALLOCATIONGRANULARITY, 1 << size.bit_length())
        if self._emptied[capacity]:
            return self._emptied[capacity].pop()
        self._end += capacity
        if self._mapping is not None:
            self._mapping.resize(self._end)
        elif self._may_map:
            self._file.truncate(self._end)
            self._mapping = mmap.mmap(self._descriptor, self._end)
            self._mapping.madvise(mmap.MADV_DONTDUMP)
        return Slot(self._end - capacity, capacity)

    def _empty(self, slot: Slot) -> None:
        if self.is_in_memory and give_back(self._descriptor, slot.offset, slot.touched):
            self.size = self.size - slot.touched
            slot.touched = 0
        self._emptied[slot.capacity].append(slot)
