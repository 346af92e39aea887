"""After a crash, read other records of the dataset, so that those with the same fault can be counted."""

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypedDict

from torch.utils.data import BatchSampler, DataLoader

from .._bundle.containers import copied
from .._bundle.pickling import take_apart
from .._util.bugs import is_users
from .chosen import as_list
from .datasets import indices_of
from .places import samplers_of

_ROOM = 128 * 2**20  # bytes of items
_SECONDS_FOR_THE_SAMPLER = 1
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class ReadLimit:
    """How much of a dataset is read."""

    records: int
    seconds: float


class ReadItems(TypedDict, total=False):
    """What was read for some indices after a crash, as a bundle stores it. Each list is in their order."""

    items: list[object]
    records: list[dict[str, Any]]  # the fields of each Record
    sources: list[str]
    again: list[object]  # a second reading
    more: list[list[object]]  # further readings, if the second one differed
    alone: list[object]  # each item as a batch of its own, if a replay could not collate them


class DatasetSample(ReadItems, total=False):
    """Other records of the dataset. It has either `items` or `alone`, and nothing else of its base."""

    indices: list[int]
    total: int  # how many records the loader can give


SAMPLE = ReadLimit(records=256, seconds=2)
WHOLE = ReadLimit(records=2**15, seconds=3)  # for a job that would skip records by itself

# By a loader's id, the records that it skips in this run. They never reach the model, so they are not counted.
skipped_by_loader: dict[int, Collection[int]] = {}


def records_of(loader: DataLoader[Any], left_out: Collection[int]) -> tuple[Iterator[int], int]:
    """Return the indices that the loader can give except `left_out`, and their number including `left_out`.

    The dataset may be sorted, so however few of the indices are taken, they are spread over all of it. They are
    computed one by one, which takes no memory.
    """
    pool = indices_of(loader)
    listed = skipped_by_loader.get(id(loader), ())
    skipped = {index for index in listed if bisect_left(pool, index) < bisect_right(pool, index)}
    stride = round(len(pool) * _GOLDEN_RATIO)
    while math.gcd(stride, len(pool)) > 1:  # or some places would never be reached
        stride += 1
    spread = (pool[at * stride % len(pool)] for at in range(len(pool)))
    return (index for index in spread if index not in left_out and index not in skipped), len(pool) - len(skipped)


def records_to_count(loader: DataLoader[Any], left_out: Collection[int]) -> tuple[Iterator[int], int]:
    """Return the same as `records_of`, but without the records that a sampler of the user's is not seen to draw.

    Such a sampler may hold some back, as for the classes of a later task, and only a pass over it can tell which.
    """
    order, total = records_of(loader, left_out)
    if not any(_is_users(sampler) for _, sampler in list(samplers_of(loader))[1:]):
        return order, total
    sampler: Any = loader.sampler if type(loader.batch_sampler) is BatchSampler else loader._index_sampler
    dataset: Any = loader.dataset
    is_drawn = bytearray(len(dataset))
    deadline = time.monotonic() + _SECONDS_FOR_THE_SAMPLER
    with suppress(Exception):  # it may not start again
        for keys in islice(sampler, len(is_drawn)):
            for index in as_list(keys):
                is_drawn[index] = True
            if time.monotonic() > deadline:
                break
    return (index for index in order if is_drawn[index]), total


def _is_users(sampler: object) -> bool:
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return code is not None and is_users(code.co_filename)


def read_items(
    loader: DataLoader[Any], indices: Iterable[int], is_collate_portable: bool, limit: ReadLimit
) -> DatasetSample:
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
    if is_collate_portable:
        return {"indices": list(read), "items": list(read.values())}
    return {"indices": list(read), "alone": list(read.values())}


def _item(loader: DataLoader[Any], index: int, is_collate_portable: bool) -> object:
    if loader.batch_sampler is None:
        return loader.collate_fn(loader.dataset[[index]])
    item = loader.dataset[index]
    return item if is_collate_portable else loader.collate_fn([copied(item)])
