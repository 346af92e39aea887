"""After a crash, read records that the run had not reached. A fault that many of them cause is no bad record's."""

import random
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from .._bundle.containers import copied
from .._bundle.pickling import take_apart
from .datasets import indices_of

_MOST_RECORDS = 256
_SECONDS = 2
_ROOM = 128 * 2**20


def take_census(loader: DataLoader[Any], drawn: Collection[int], collate_travels: bool) -> dict[str, Any]:
    """The items, or each as a batch of its own if a replay could not collate them."""
    pool, dataset, deadline = indices_of(loader), loader.dataset, time.monotonic() + _SECONDS
    stride, draw = -(-len(pool) // _MOST_RECORDS), random.Random(0)  # an even stride would miss classes that take turns
    spread = [draw.choice(pool[at : at + stride]) for at in range(0, len(pool), stride)]
    read, room = {}, _ROOM
    # Any first part of this order covers the whole dataset, which may be sorted.
    for _, index in sorted(enumerate(spread), key=lambda pair: f"{pair[0]:08b}"[::-1]):
        if index not in drawn and time.monotonic() < deadline and room > 0:
            with suppress(Exception):
                if loader.batch_sampler is None:
                    item = loader.collate_fn(dataset[[index]])
                else:
                    item = dataset[index] if collate_travels else loader.collate_fn([copied(dataset[index])])
                room -= take_apart(item, {}).nbytes
                read[index] = item
    return {"indices": list(read), "items" if collate_travels else "alone": list(read.values())}
