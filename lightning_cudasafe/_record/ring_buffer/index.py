"""A table in shared memory that tells the crash writer what the ring buffers hold. Standard library only."""

import math
import mmap
import os
import pickle
import struct
import zlib
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from ..._bundle.byte_ranges import ByteRange
from ..._bundle.manifest import CAUGHT
from ..._report.model import Value, as_value
from ..._util.memfd import memory_file

PHASES = ("between steps", "transfer", "forward", "backward", "optimizer")
BETWEEN_STEPS, TRANSFER, FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))
LOOP_EVENTS = (
    "train_epoch_start",
    "train_epoch_end",
    "train_end",
    "validation_start",
    "validation_end",
    "test_end",
    "predict_end",
    CAUGHT,
)
STAMP = struct.Struct("q")
INDEX_NAME = "cudasafe-index"

_BASE = len(LOOP_EVENTS) + 1
_ROWS = 2**15  # more than the steps that are kept and those that a launch queue holds; only used rows cost memory
_WIDTH = 8  # words in a row. Row 0 is the header.
_TABLE = _ROWS * _WIDTH * STAMP.size
_LOSSES = 2000  # the latest, in a ring behind the table
_LOSS = 3  # doubles: the global step before a step, its loss, and the learning rate
_SIZE = _TABLE + _LOSSES * _LOSS * struct.calcsize("d")
_PHASE, _NOTICE, _CRASH_WRITER, _LOSS_COUNT, _LENDER, _LENT_RING_BUFFER, _JOB = range(7)
_STAMP, _FILE, _OFFSET, _LENGTH, _NOTE, _STATE, _THEN = range(7)
_WATCHING, _READING, _DONE = range(3)
_UNCONFIRMED = 0
_CONFIRMED = {None: 1, True: 2, False: 3}  # by whether the step's loss was finite


def loop_events_in(digits: int) -> list[str]:
    return [*loop_events_in(digits // _BASE), LOOP_EVENTS[digits % _BASE - 1]] if digits else []


@dataclass(frozen=True)
class Entry:
    """A record in a ring buffer: its data, then its pickled description, then its stamp."""

    stamp: int
    file: int
    offset: int
    length: int
    note: int
    state: int
    then: int
    row: int

    @property
    def is_whole(self) -> bool:
        """Whether the record was written to its end. Its stamp is the last part of the write."""
        return os.pread(self.file, STAMP.size, self.offset + self.length + self.note) == STAMP.pack(self.stamp)

    def is_listed(self, index_file: int) -> bool:
        """Whether the index still lists the record. While it does, the slot cannot have been used again."""
        return os.pread(index_file, STAMP.size, self.row * STAMP.size) == STAMP.pack(self.stamp)

    @property
    def confirmed(self) -> bool:
        return self.state != _UNCONFIRMED

    @property
    def finite_loss(self) -> bool | None:
        return next((finite for finite, state in _CONFIRMED.items() if state == self.state), None)

    def info(self) -> Any:
        return pickle.loads(os.pread(self.file, self.note, self.offset + self.length))

    def data(self) -> ByteRange:
        return ByteRange(partial(os.pread, self.file), self.offset, self.length)


class RingBufferIndex:
    """One row for each record, and the latest losses. Without `memfd` it is private, and there is no crash writer."""

    def __init__(self, file: int | None = None) -> None:
        if file is None and (file := memory_file(INDEX_NAME)) is not None:
            os.ftruncate(file, _SIZE)
        self.file = file
        self._memory = mmap.mmap(-1 if file is None else file, _SIZE)
        self._words = memoryview(self._memory).cast("q")
        self._losses = memoryview(self._memory)[_TABLE:].cast("d")
        self._free = list(range(_TABLE // STAMP.size - _WIDTH, 0, -_WIDTH))
        self._stamps = int.from_bytes(os.urandom(7))  # unlike whatever a reused slot held before

    @property
    def phase(self) -> str:
        return PHASES[self._words[_PHASE]]

    def enter(self, phase: int) -> None:
        self._words[_PHASE] = phase

    @property
    def is_being_read(self) -> bool:
        """Whether the crash writer is reading. Threads that have not crashed run on, and must not reuse slots."""
        return self._words[_CRASH_WRITER] == _READING

    @property
    def crash_writer_took_over(self) -> bool:
        return self._words[_CRASH_WRITER] != _WATCHING

    def add(self, file: int, offset: int, length: int, note: int) -> tuple[int, bytes]:
        """List a record. Returns its row, and the stamp that must be written behind its note."""
        row = self._free.pop()
        words = self._words
        self._stamps += 1
        words[row + _FILE] = file
        words[row + _OFFSET] = offset
        words[row + _LENGTH] = length
        words[row + _NOTE] = note
        words[row + _STATE] = _UNCONFIRMED
        words[row + _THEN] = 0
        words[row + _STAMP] = self._stamps
        return row, STAMP.pack(self._stamps)

    def confirm(self, row: int, finite_loss: bool | None) -> None:
        self._words[row + _STATE] = _CONFIRMED[finite_loss]

    def add_loop_event(self, row: int, loop_event: str) -> None:
        """Append a loop event to a row. Each is one digit of a number, and a word holds nineteen of them."""
        if (digits := self._words[row + _THEN]) < _BASE**18:
            self._words[row + _THEN] = digits * _BASE + LOOP_EVENTS.index(loop_event) + 1

    def loop_events(self, row: int) -> list[str]:
        return loop_events_in(self._words[row + _THEN])

    def add_loss(self, global_step: int, loss: float, rate: float) -> None:
        count = self._words[_LOSS_COUNT]
        at = count % _LOSSES * _LOSS
        self._losses[at] = global_step
        self._losses[at + 1] = loss
        self._losses[at + 2] = rate
        self._words[_LOSS_COUNT] = count + 1

    def history(self) -> list[tuple[int, Value, float | None]]:
        """Return the global step, the loss and the learning rate of recent steps, oldest first."""
        count = self._words[_LOSS_COUNT]
        places = (at % _LOSSES * _LOSS for at in range(max(count - _LOSSES, 0), count))
        rows = (self._losses[at : at + _LOSS] for at in places)
        return [(int(step), as_value(loss), rate if math.isfinite(rate) else None) for step, loss, rate in rows]

    def remove(self, row: int) -> None:
        self._words[row + _STAMP] = 0
        self._free.append(row)

    def post(self, notice: object) -> None:
        """Leave one object for the crash writer, in place of the last."""
        if self.file is not None:
            end = os.fstat(self.file).st_size
            os.pwrite(self.file, pickle.dumps(notice), end)
            self._words[_NOTICE] = end

    def notice(self) -> Any:
        assert self.file is not None
        return pickle.loads(os.pread(self.file, os.fstat(self.file).st_size, self._words[_NOTICE]))

    def begin_reading(self) -> list[Entry]:
        """Stop the reuse of slots, and return the records, oldest first."""
        self._words[_CRASH_WRITER] = _READING
        return self._entries()

    def lend(self, ring_buffer: int, job: str) -> None:
        self._words[_LENT_RING_BUFFER] = ring_buffer
        self._words[_JOB] = zlib.crc32(job.encode())
        self._words[_LENDER] = os.getpid()

    def lent_by(self, process: int, job: str) -> int | None:
        """Return the descriptor of the ring buffer that a process has lent, or None.

        The lender's children have the index open too, so the process id is compared.
        """
        is_local_rank_zero = (self._words[_LENDER], self._words[_JOB]) == (process, zlib.crc32(job.encode()))
        return self._words[_LENT_RING_BUFFER] if is_local_rank_zero else None

    def lent_entries(self) -> list[Entry]:
        return self._entries(self._words[_LENT_RING_BUFFER])

    def _entries(self, file: int | None = None) -> list[Entry]:
        end = _TABLE // STAMP.size
        stamped = compress(range(_WIDTH, end, _WIDTH), self._words[_WIDTH:end:_WIDTH].tolist())
        rows = ([*self._words[row : row + _THEN + 1], row] for row in stamped)
        return [Entry(*row) for row in sorted(rows) if row[_STAMP] and file in (None, row[_FILE])]

    def end_reading(self) -> None:
        self._words[_CRASH_WRITER] = _DONE

    def close(self) -> None:
        self._words.release()
        self._losses.release()
        self._memory.close()
        if self.file is not None:
            os.close(self.file)
            self.file = None
