"""After a crash, read other records of the dataset, so that those with the same fault can be counted."""

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from .._bundle.containers import copied
from .._bundle.pickling import take_apart
from .datasets import indices_of

_ROOM = 128 * 2**20  # bytes of items
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class ReadLimit:
    """How much of a dataset is read."""

    records: int
    seconds: float


SAMPLE = ReadLimit(records=256, seconds=2)
WHOLE = ReadLimit(records=2**15, seconds=3)  # for a job that would skip records by itself

# By a loader's id, the records that it skips in this run. They never reach the model, so they are not counted.
skipped_by_loader: dict[int, Collection[int]] = {}


def records_of(loader: DataLoader[Any], left_out: Collection[int]) -> tuple[Iterator[int], int]:
    """Return the indices that the loader can give except `left_out`, and their number including `left_out`.

    Any first part of their order is spread over the whole dataset, which may be sorted. The order takes no memory.
    """
    pool = indices_of(loader)
    listed = skipped_by_loader.get(id(loader), ())
    skipped = {index for index in listed if bisect_left(pool, index) < bisect_right(pool, index)}
    stride = round(len(pool) * _GOLDEN_RATIO)
    while math.gcd(stride, len(pool)) > 1:  # or some places would never be reached
        stride += 1
    spread = (pool[at * stride % len(pool)] for at in range(len(pool)))
    return (index for index in spread if index not in left_out and index not in skipped), len(pool) - len(skipped)


def read_items(
    loader: DataLoader[Any], indices: Iterable[int], is_collate_portable: bool, limit: ReadLimit
) -> dict[str, Any]:
    """Read records within the limit: as items, or each as a batch of its own if a replay could not collate them."""
    deadline = time.monotonic() + limit.seconds
    read = {}
    room = _ROOM
    for index in islice(indices, limit.records):
        if time.monotonic() > deadline or room <= 0:
            break
        with suppress(Exception):
            item = _item(loader, index, is_collate_portable)
            room -= take_apart(item, {}).nbytes
            read[index] = item
    return {"indices": list(read), "items" if is_collate_portable else "alone": list(read.values())}


def _item(loader: DataLoader[Any], index: int, is_collate_portable: bool) -> Any:
    if loader.batch_sampler is None:
        return loader.collate_fn(loader.dataset[[index]])
    item = loader.dataset[index]
    return item if is_collate_portable else loader.collate_fn([copied(item)])
