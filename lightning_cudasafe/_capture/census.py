"""After a crash, read other records of the dataset, so that a replay can count those that have the same fault."""

import random
import time
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from .._bundle.containers import copied
from .._bundle.pickling import take_apart
from .datasets import indices_of

_ROOM = 128 * 2**20


@dataclass(frozen=True)
class Extent:
    """How much of a dataset is read."""

    records: int
    seconds: float


SAMPLE = Extent(records=256, seconds=2)
WHOLE = Extent(records=2**15, seconds=3)  # for a job that would skip records by itself

# By a loader's id, the records that it skips in this run. They never reach the model, so they are not counted.
skipped_by_loader: dict[int, Collection[int]] = {}


def take_census(
    loader: DataLoader[Any], left_out: Collection[int], collate_travels: bool, extent: Extent
) -> dict[str, Any]:
    """The items, or each as a batch of its own if a replay could not collate them.

    Its `total` is the number of records that the loader can give.
    """
    deadline = time.monotonic() + extent.seconds
    pool = indices_of(loader)
    listed = skipped_by_loader.get(id(loader), ())
    skipped = {index for index in listed if bisect_left(pool, index) < bisect_right(pool, index)}
    read = {}
    room = _ROOM
    for index in _spread(pool, extent.records):
        if time.monotonic() > deadline or room <= 0:
            break
        if index not in left_out and index not in skipped:
            with suppress(Exception):
                item = _item(loader, index, collate_travels)
                room -= take_apart(item, {}).nbytes
                read[index] = item
    form = "items" if collate_travels else "alone"
    return {"indices": list(read), form: list(read.values()), "total": len(pool) - len(skipped)}


def _spread(pool: Sequence[int], most: int) -> list[int]:
    """Any first part of this order covers the whole dataset, which may be sorted."""
    stride = -(-len(pool) // most)
    draw = random.Random(0)  # an even stride would miss classes that take turns
    chosen = [draw.choice(pool[at : at + stride]) for at in range(0, len(pool), stride)]
    digits = len(chosen).bit_length()
    return [chosen[at] for at in sorted(range(len(chosen)), key=lambda at: f"{at:0{digits}b}"[::-1])]


def _item(loader: DataLoader[Any], index: int, collate_travels: bool) -> Any:
    if loader.batch_sampler is None:
        return loader.collate_fn(loader.dataset[[index]])
    item = loader.dataset[index]
    return item if collate_travels else loader.collate_fn([copied(item)])
