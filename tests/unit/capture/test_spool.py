"""Records in a spool, as their writer reads them and as the sentinel does through the ledger."""

import os
import sys

import pytest

from lightning_cudasafe._capture.spool.index import BACKWARD, SpoolIndex
from lightning_cudasafe._capture.spool.slots import Spool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs memfd")


@pytest.fixture
def ledger():
    yield (ledger := SpoolIndex())
    ledger.close()


@pytest.fixture
def spool(ledger):
    yield (spool := Spool(ledger))
    spool.close()


@pytest.fixture
def reader(ledger):
    """The same table, as the sentinel opens it."""
    yield (reader := SpoolIndex(os.dup(ledger.file)))
    reader.close()


def put(spool, data, record=None):
    spool.write(slot := spool.reserve(len(data), record), [data[:3], b"", data[3:]])
    return slot


def test_records_come_back_from_fresh_and_reused_slots(spool):
    kept, first = put(spool, b"k" * 10_000, "kept"), put(spool, b"a longer record")
    offset = first.offset
    spool.release(first)
    second = put(spool, b"short", "second")
    assert second.offset == offset
    assert (b"".join(spool.read(second)), second.record()) == (b"short", "second")
    assert (b"".join(spool.read(kept)), kept.record()) == (b"k" * 10_000, "kept")


def test_one_write_takes_more_buffers_than_the_system_call_does(spool):
    buffers = [b"%d," % number for number in range(3000)]
    spool.write_at_once(slot := spool.reserve(sum(map(len, buffers)), None), buffers)
    assert b"".join(spool.read(slot)) == b"".join(buffers)


def test_a_discarded_record_gives_its_memory_back(spool):
    slot = put(spool, b"x" * 2**20)
    assert os.fstat(spool.fileno()).st_blocks * 512 >= 2**20
    spool.discard(slot)
    assert os.fstat(spool.fileno()).st_blocks == 0


def test_the_reader_sees_live_records_oldest_first(spool, reader):
    gone, _ = put(spool, b"gone"), put(spool, b"older", 1)
    spool.release(gone)
    put(spool, b"newer", 2)  # in the first row
    seen = [(b"".join(entry.data()), entry.record(), entry.is_whole) for entry in reader.begin_reading()]
    assert seen == [(b"older", 1, True), (b"newer", 2, True)]


def test_an_unwritten_record_is_not_whole_though_its_slot_holds_one_like_it(spool, reader):
    spool.release(put(spool, b"same"))
    spool.reserve(4, None)
    assert [entry.is_whole for entry in reader.begin_reading()] == [False]


@pytest.mark.parametrize("free", [Spool.release, Spool.discard])
def test_a_slot_is_left_alone_while_it_is_being_read(free, spool, reader):
    slot = put(spool, b"evidence")
    (entry,) = reader.begin_reading()
    free(spool, slot)
    put(spool, b"new data")
    assert (b"".join(entry.data()), entry.is_whole) == (b"evidence", True)


def test_confirmations_tell_a_finite_loss_from_none(spool, ledger, reader):
    for finite in (True, False, None):
        ledger.confirm(put(spool, b"step").row, finite)
    put(spool, b"step")
    seen = [(entry.confirmed, entry.finite_loss) for entry in reader.begin_reading()]
    assert seen == [(True, True), (True, False), (True, None), (False, None)]


def test_the_reader_gets_the_phase_and_the_last_notice(ledger, reader):
    assert reader.phase == "between steps"
    ledger.enter(BACKWARD)
    ledger.post("a first and longer notice")
    ledger.post({"last": 1})
    assert (reader.phase, reader.notice()) == ("backward", {"last": 1})


def test_the_writer_learns_that_the_sentinel_took_over(ledger, reader):
    assert (ledger.is_being_read, ledger.sentinel_took_over) == (False, False)
    reader.begin_reading()
    assert (ledger.is_being_read, ledger.sentinel_took_over) == (True, True)
    reader.end_reading()
    assert (ledger.is_being_read, ledger.sentinel_took_over) == (False, True)
