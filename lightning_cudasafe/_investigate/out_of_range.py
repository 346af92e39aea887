"""Find the records that hold an index out of range in the field that a bad one was copied from, without a trial."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from .._trace.failure import Failure
from .._trace.layout import leaves_of
from .batches import LoaderBatch
from .samples import Items

_HEALTHY_STEPS = 4
_AT_ONCE = 64  # records


def is_near_miss(failure: Failure) -> bool:
    return isinstance(failure.value, int) and is_just_past(failure.value, failure.size)


def is_just_past(index: int, size: int | None) -> bool:
    """An index further out is junk, however many records hold it."""
    return size is not None and size <= index < 2 * size


class OutOfRange:
    """Reads one field of records. A value out of range makes a record a suspect only, since the step may mask it."""

    def __init__(self, batch: LoaderBatch, names: Collection[str], failure: Failure, size: int) -> None:
        """`names` are what a batch or an item may call the field, and `size` is that of what it indexes."""
        self._batch, self._names, self._size = batch, names, size
        self._harmless: set[Any] = set()
        healthy = [self._values(leaves_of(peer.batch, batch.root)) for peer in batch.healthy[:_HEALTHY_STEPS]]
        # Padding would make a suspect of every record. An index just past the end may be another column's.
        padding = {value for values in healthy for value in values or () if not is_just_past(value, size)}
        self._harmless = (padding | {failure.ignored}) - {failure.value}

    def values_in(self, items: Items, record: int) -> set[int] | None:
        """None if the record does not show the field."""
        if items.items is None:
            return self._values(items.fields(record))
        return self._values_together(items, [record])

    def by_record(self, items: Items, records: list[int], deadline: float) -> dict[int, set[int] | None]:
        """As `values_in`, for as many of `records` as there is time for."""
        found: dict[int, set[int] | None] = {}
        keeps_values = self._batch.feed.default_collate and items.items is not None
        for start in range(0, len(records), _AT_ONCE):
            if found and time.monotonic() > deadline:
                break
            group = records[start : start + _AT_ONCE]
            if keeps_values and self._values_together(items, group) == set():
                found |= {record: set() for record in group}
            else:
                found |= {record: self.values_in(items, record) for record in group}
        return found

    def _values_together(self, items: Items, records: list[int]) -> set[int] | None:
        assert items.items is not None
        batch = items.collated([items.items[record] for record in records])
        return None if batch is None else self._values(leaves_of(batch, self._batch.root))

    def _values(self, leaves: Mapping[str, Tensor]) -> set[int] | None:
        fields = [leaves[name].long() for name in self._names if name in leaves]
        if not fields:
            return None
        outside = [field[(field < 0) | (field >= self._size)] for field in fields]
        return {value for each in outside for value in each.unique().tolist()} - self._harmless
