"""After a crash, look at records that the run had not reached. A value that many of them hold is no bad record's."""

import copy
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from .._bundle.containers import walk
from .datasets import indices_of

Census = dict[str, list[int]]  # by a field of the batch or a column of one, the largest integer in each record

_MOST_RECORDS = 256
_MOST_COLUMNS = 128
_SECONDS = 2


def take_census(loader: DataLoader[Any], drawn: Collection[int]) -> Census:
    pool, dataset, deadline = indices_of(loader), loader.dataset, time.monotonic() + _SECONDS
    spread = pool[:: -(-len(pool) // _MOST_RECORDS)]
    largest: Census = defaultdict(list)
    # Any first part of this order covers the whole dataset, which may be sorted.
    for _, index in sorted(enumerate(spread), key=lambda pair: f"{pair[0]:08b}"[::-1]):
        if index not in drawn and time.monotonic() < deadline:
            with suppress(Exception):
                items = dataset[[index]] if loader.batch_sampler is None else [copy.deepcopy(dataset[index])]
                for path, part in walk(loader.collate_fn(items)):
                    if isinstance(part, Tensor) and part.numel() and not part.is_floating_point():
                        largest[path].append(int(part.max()))
                        if part.dim() > 1 and 1 < part.shape[-1] <= _MOST_COLUMNS:
                            for column, value in enumerate(part.flatten(0, -2).amax(0).tolist()):
                                largest[column_of(path, column)].append(int(value))
    return dict(largest)


def column_of(path: str, column: int | None) -> str:
    return path if column is None else f"{path}[..., {column}]"
