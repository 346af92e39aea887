"""The ring buffer that operands are copied into. It is shared memory, so it outlives an abort. Standard library only.

Each copy's place is marked first. A copy that was queued behind the fault never lands, and so its marks remain.
"""

import linecache
import mmap
import os
import pickle
import struct
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import NamedTuple

from .._bundle.witnesses import Witness, WitnessedTensor, WitnessLog
from .._report.model import Source
from .._util.memfd import memory_file

ALIGNMENT = 16
LARGEST_ENTRY = 2**19 + 2**16  # bytes
PENDING, WITHDRAWN = range(2)

_SEGMENTS = 8
_SEGMENT = 2**20
_MOST_QUEUES = 32
_MOST_EARLIER = 8  # calls, which show what other fields index the same table
_HEADER = struct.Struct("qq")  # of a segment: its serial number, and where its entries end
_ENTRY = struct.Struct("6i8x")  # its size, its state, its note's start and end, and its last operand's start and end
_STATE = struct.Struct("i")
_COUNT = struct.Struct("q")
_PASSED_OVER = _SEGMENTS * _SEGMENT  # the offset of the count of calls that got no entry
_SIZE = _PASSED_OVER + mmap.PAGESIZE
_MARK = bytes.fromhex("f3d9b7e5c1ab9d87")  # no valid operand of two bytes or more begins or ends so
_MARK_SIZE = len(_MARK)


class Note(NamedTuple):
    """What is known of a call besides its operands' values. It is pickled as a plain tuple, which is quicker."""

    op: str
    # A tensor is a tuple of its shape, strides and dtype. An operand adds its stored shape, is_reduced, start and size.
    arguments: dict[str, object]
    file: str | None
    line: int
    module: str | None
    step: tuple[str, int] | None  # the recorder's run id, and the step's serial
    queue: tuple[int | None, int, int]  # its device, its stream and its thread
    passed_over: int  # how many calls before this one got no entry
    backward_of: str | None
    raised: str | None


_Memory = mmap.mmap | bytes  # the ring, or a copy of it
_Call = tuple[int, Note]  # where its entry begins, and its note


class Ring:
    """The shared memory, in segments that are used in turn. It is never freed, because a copy may land late."""

    def __init__(self) -> None:
        self.file = memory_file("cudasafe-witness")
        if self.file is not None:
            os.ftruncate(self.file, _SIZE)
        self.memory = mmap.mmap(-1 if self.file is None else self.file, _SIZE)
        self.passed_over = 0
        self._lock = threading.Lock()
        self._serial = 0
        self._start = 0  # of the segment in use
        self._end = _HEADER.size
        self._entries: list[list[int]] = [[] for _ in range(_SEGMENTS)]

    def reserve(self, note: bytes, data_size: int, last_start: int, last_size: int) -> tuple[int, int] | None:
        """Add an entry and mark the place of its last operand.

        Returns where the entry and its data begin, or None if the device is too far behind to free a segment.
        """
        size = _ENTRY.size + data_size + len(note)
        size += -size % ALIGNMENT
        memory = self.memory
        with self._lock:
            if self._end + size > self._start + _SEGMENT and not self._take_next_segment():
                return None
            entry = self._end
            data = entry + _ENTRY.size
            first = data + last_start
            last = data + last_start + last_size
            if last_size < 2 * _MARK_SIZE:
                memory[first : first + _MARK_SIZE] = _MARK
            else:
                memory[first : first + _MARK_SIZE] = memory[last - _MARK_SIZE : last] = _MARK
            note_start = data + data_size
            memory[note_start : note_start + len(note)] = note
            _ENTRY.pack_into(memory, entry, size, PENDING, note_start, note_start + len(note), first, last)
            self._entries[self._serial % _SEGMENTS].append(entry)
            self._end += size
            _HEADER.pack_into(memory, self._start, self._serial, self._end)
        return entry, data

    def withdraw(self, entry: int) -> None:
        """Cancel the entry of a call whose kernel was never launched."""
        _STATE.pack_into(self.memory, entry + _STATE.size, WITHDRAWN)

    def pass_over(self) -> None:
        """Count a call that got no entry."""
        self.passed_over += 1
        _COUNT.pack_into(self.memory, _PASSED_OVER, self.passed_over)

    def _take_next_segment(self) -> bool:
        """Move on to the next segment, and return whether it was free.

        Its copies must have landed, and so must a later one. Otherwise one of them could be the fault's.
        """
        number = (self._serial + 1) % _SEGMENTS
        if own := self._entries[number]:
            later = self._entries[(number + 1) % _SEGMENTS]
            if not all(_is_finished(self.memory, entry) for entry in (*later[-1:], *reversed(own))):
                return False
        self._entries[number] = []
        self._serial += 1
        self._start = number * _SEGMENT
        self._end = self._start + _HEADER.size
        _HEADER.pack_into(self.memory, self._start, self._serial, self._end)
        return True


def read_file(file: int, run_id: str) -> WitnessLog:
    """Read the ring of another process."""
    return read(os.pread(file, _SIZE, 0), run_id)


def read(memory: _Memory, run_id: str) -> WitnessLog:
    """Return the last copy that landed from each device, stream and thread.

    The device survived the ops before those. If a step made such a call more than once, the latest are returned too.
    """
    latest: dict[object, _Call] = {}
    landed = []
    seen_up_to = 0
    for entry in _entries_in(memory):
        _, state, start, end, first, last = _ENTRY.unpack_from(memory, entry)
        if state == PENDING and _has_landed(memory, first, last):
            note = Note(*pickle.loads(memory[start:end]))
            key = *note.queue, note.raised is None
            latest.pop(key, None)  # so that they stay in the order of their calls
            latest[key] = entry, note
            landed.append((entry, note))
            seen_up_to = note.passed_over
    witnesses = [_witness(memory, entry, note, run_id) for entry, note in latest.values()]
    repeated = _repeated(landed, latest.values())[-_MOST_EARLIER:]
    earlier = [_witness(memory, entry, note, run_id) for entry, note in repeated]
    (passed_over,) = _COUNT.unpack_from(memory, _PASSED_OVER)
    return WitnessLog(witnesses[-_MOST_QUEUES:], passed_over - seen_up_to, earlier)


def _repeated(landed: list[_Call], lasts: Collection[_Call]) -> list[_Call]:
    """Return the other calls of the same op and module as one of `lasts`, from the steps that made more than one."""
    places = {(note.op, note.module) for _, note in lasts}
    alike = [(entry, note) for entry, note in landed if (note.op, note.module) in places]
    in_step = Counter((note.op, note.module, note.step) for _, note in alike)
    others = [call for call in alike if call not in lasts]
    return [(entry, note) for entry, note in others if in_step[note.op, note.module, note.step] > 1]


def _entries_in(memory: _Memory) -> Iterator[int]:
    """Yield where each entry begins, oldest first."""
    starts = range(0, _PASSED_OVER, _SEGMENT)
    for start in sorted(starts, key=lambda start: _HEADER.unpack_from(memory, start)):
        entry = start + _HEADER.size
        while entry < _HEADER.unpack_from(memory, start)[1]:
            yield entry
            entry += _ENTRY.unpack_from(memory, entry)[0]


def _is_finished(memory: _Memory, entry: int) -> bool:
    _, state, _, _, first, last = _ENTRY.unpack_from(memory, entry)
    return state == WITHDRAWN or _has_landed(memory, first, last)


def _has_landed(memory: _Memory, first: int, last: int) -> bool:
    """Whether the copy has overwritten the marks. Both ends count: a copy on another stream can be cut part way."""
    if _MARK.startswith(memory[first : min(first + _MARK_SIZE, last)]):
        return False
    return last - first < 2 * _MARK_SIZE or memory[last - _MARK_SIZE : last] != _MARK


def _witness(memory: _Memory, entry: int, note: Note, run_id: str) -> Witness:
    def plain(value: object) -> object:
        if type(value) is list:
            return list(map(plain, value))
        if type(value) is not tuple:
            return value
        shape, stride, dtype, *stored = value
        if not stored:
            return asdict(WitnessedTensor(list(shape), list(stride), dtype))
        stored_shape, is_reduced, start, size = stored
        start += entry + _ENTRY.size
        data = memory[start : start + size].hex()
        return asdict(WitnessedTensor(list(shape), list(stride), dtype, list(stored_shape), is_reduced, data))

    source = Source(note.file, note.line, linecache.getline(note.file, note.line).strip()) if note.file else None
    step_run_id, step_serial = note.step or (None, None)
    serial = step_serial if step_run_id == run_id else None
    arguments = {name: plain(value) for name, value in note.arguments.items()}
    return Witness(note.op, arguments, source, note.module, serial, note.backward_of, note.raised)
