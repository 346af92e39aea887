"""Records in a ring buffer, as their writer reads them and as the crash writer does through the ledger."""

import os
import sys

import pytest

from lightning_cudasafe._record.ring_buffer.index import BACKWARD, RingBufferIndex
from lightning_cudasafe._record.ring_buffer.slots import RingBuffer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs memfd")


@pytest.fixture
def ledger():
    yield (ledger := RingBufferIndex())
    ledger.close()


@pytest.fixture
def ring_buffer(ledger):
    yield (ring_buffer := RingBuffer(ledger))
    ring_buffer.close()


@pytest.fixture
def reader(ledger):
    """The same table, as the crash writer opens it."""
    yield (reader := RingBufferIndex(os.dup(ledger.file)))
    reader.close()


def put(ring_buffer, data, info=None):
    ring_buffer.write(slot := ring_buffer.reserve(len(data), info), [data[:3], b"", data[3:]])
    return slot


def test_records_come_back_from_fresh_and_reused_slots(ring_buffer):
    kept, first = put(ring_buffer, b"k" * 10_000, "kept"), put(ring_buffer, b"a longer record")
    offset = first.offset
    ring_buffer.release(first)
    second = put(ring_buffer, b"short", "second")
    assert second.offset == offset
    assert (b"".join(ring_buffer.read(second)), second.info()) == (b"short", "second")
    assert (b"".join(ring_buffer.read(kept)), kept.info()) == (b"k" * 10_000, "kept")


def test_one_write_takes_more_buffers_than_the_system_call_does(ring_buffer):
    buffers = [b"%d," % number for number in range(3000)]
    ring_buffer.write_at_once(slot := ring_buffer.reserve(sum(map(len, buffers)), None), buffers)
    assert b"".join(ring_buffer.read(slot)) == b"".join(buffers)


def test_a_discarded_record_gives_its_memory_back(ring_buffer):
    slot = put(ring_buffer, b"x" * 2**20)
    assert os.fstat(ring_buffer.fileno()).st_blocks * 512 >= 2**20
    ring_buffer.discard(slot)
    assert os.fstat(ring_buffer.fileno()).st_blocks == 0


def test_the_reader_sees_live_records_oldest_first(ring_buffer, reader):
    gone, _ = put(ring_buffer, b"gone"), put(ring_buffer, b"older", 1)
    ring_buffer.release(gone)
    put(ring_buffer, b"newer", 2)  # in the first row
    seen = [(b"".join(entry.data()), entry.info(), entry.is_whole) for entry in reader.begin_reading()]
    assert seen == [(b"older", 1, True), (b"newer", 2, True)]


def test_an_unwritten_record_is_not_whole_though_its_slot_holds_one_like_it(ring_buffer, reader):
    ring_buffer.release(put(ring_buffer, b"same"))
    ring_buffer.reserve(4, None)
    assert [entry.is_whole for entry in reader.begin_reading()] == [False]


@pytest.mark.parametrize("free", [RingBuffer.release, RingBuffer.discard])
def test_a_slot_is_left_alone_while_it_is_being_read(free, ring_buffer, reader):
    slot = put(ring_buffer, b"evidence")
    (entry,) = reader.begin_reading()
    free(ring_buffer, slot)
    put(ring_buffer, b"new data")
    assert (b"".join(entry.data()), entry.is_whole) == (b"evidence", True)


def test_confirmations_tell_a_finite_loss_from_none(ring_buffer, ledger, reader):
    for finite in (True, False, None):
        ledger.confirm(put(ring_buffer, b"step").row, finite)
    put(ring_buffer, b"step")
    seen = [(entry.confirmed, entry.finite_loss) for entry in reader.begin_reading()]
    assert seen == [(True, True), (True, False), (True, None), (False, None)]


def test_the_reader_gets_the_phase_and_the_last_notice(ledger, reader):
    assert reader.phase == "between steps"
    ledger.enter(BACKWARD)
    ledger.post("a first and longer notice")
    ledger.post({"last": 1})
    assert (reader.phase, reader.notice()) == ("backward", {"last": 1})


def test_the_writer_learns_that_the_crash_writer_took_over(ledger, reader):
    assert (ledger.is_being_read, ledger.crash_writer_took_over) == (False, False)
    reader.begin_reading()
    assert (ledger.is_being_read, ledger.crash_writer_took_over) == (True, True)
    reader.end_reading()
    assert (ledger.is_being_read, ledger.crash_writer_took_over) == (False, True)
