"""One pass over some records of a loader, for those that fail a check. Only their indices and bad values are kept."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from .._report.model import Value
from .._util.errors import headline
from .chosen import as_list, batches_of, is_batched
from .datasets import indices_of
from .field_check import FieldCheck
from .refusal import CannotScan

_READINGS = 8  # the most, of a suspect on its own
_CHANCE = 0.01  # that a pass lists a sound record of a random dataset


@dataclass
class Swept:
    """What one pass found."""

    bad: dict[int, list[Value]] = field(default_factory=dict)
    records: int = 0  # how many had the field
    unexplained: set[int] = field(default_factory=set)  # those whose batch failed, though none of them does alone
    error: str | None = None  # the error that ended the pass early


def sweep(
    loader: DataLoader[Any], check: FieldCheck, draws: Iterable[object], advance: Callable[[int], object] = bool
) -> Swept:
    """Check the drawn records.

    A record is listed only if it fails on its own, because a collate function may sort, pad or mix.
    """
    swept = Swept()
    suspects = list[list[int]]()
    try:
        for indices, batch in batches_of(loader, draws):
            advance(len(indices))
            fields = check.fields(batch)
            if not fields:
                if swept.records:
                    continue
                break
            swept.records += len(indices)
            check.require_same_range(batch)
            masks = [mask for mask in map(check.offending, fields) if mask is not None]
            if not masks:
                continue
            if loader.collate_fn is default_collate and all(mask.shape[:1] == (len(indices),) for mask in masks):
                rows = {row for mask in masks for row in mask.nonzero()[:, 0].unique().tolist()}
                suspects += [[indices[row]] for row in sorted(rows)]
            else:
                suspects.append(indices)
    except CannotScan:
        raise
    except Exception as error:  # the dataset's, and what has been found still counts
        swept.error = headline(error)
    try:
        _read_alone(loader, check, suspects, swept)
    except Exception as error:
        swept.error = headline(error)
    swept.unexplained = set().union(*(each for each in suspects if swept.bad.keys().isdisjoint(each)))
    return swept


def _read_alone(loader: DataLoader[Any], check: FieldCheck, suspects: list[list[int]], swept: Swept) -> None:
    """Add to `swept.bad` the records of these groups that fail when they are read by themselves.

    If some group has none at first, the field is random. A crop may then miss a record's bad pixel, and a sound record
    may be mixed with a bad one by chance. So they are read more often, and must fail too often for chance.
    """
    failures = Counter[int]()
    bad = swept.bad
    needed = 1
    if_random = _too_many_for_chance(len(suspects), swept.records)
    for _ in range(_READINGS):
        if not suspects:
            break
        for indices, batch in batches_of(loader, _alone(loader, suspects)):
            if values := check.bad_values(check.fields(batch)):
                failures[indices[0]] += 1
                bad[indices[0]] = values
        if not all(any(failures[index] for index in group) for group in suspects):
            needed = if_random
        suspects = [group for group in suspects if all(failures[index] < needed for index in group)]
    for index in [index for index in bad if failures[index] < needed]:
        del bad[index]


def _too_many_for_chance(suspects: int, records: int) -> int:
    """Return how many readings must fail, if any record is bad by chance as often as the pass has found one."""
    in_a_reading = 2 * suspects / max(records, 1)  # it draws the record twice
    for count in range(2, _READINGS):
        if suspects * math.comb(_READINGS, count) * in_a_reading**count < _CHANCE:
            return count
    return _READINGS


def every_record(loader: DataLoader[Any]) -> Iterator[object]:
    """Yield the loader's own draws, which its collate function may rely on, and then the records that they miss."""
    dataset: Any = loader.dataset
    seen = bytearray(len(dataset))
    drawn = 0
    size = None
    for keys in loader._index_sampler:
        indices = as_list(keys)
        for index in indices:
            seen[index] = True
        drawn += len(indices)
        size = (loader.batch_size or 1) if type(keys) is list or np.ndim(keys) else None
        yield keys
        if drawn >= len(seen):  # a sampler may never end
            break
    if False not in seen:
        return
    left = (index for index in indices_of(loader) if not seen[index])
    while keys := list(islice(left, size or 1)):
        yield keys if size or loader.batch_sampler is not None else keys[0]


def _alone(loader: DataLoader[Any], suspects: list[list[int]]) -> Iterator[object]:
    """Draw each suspect by itself, but twice in its batch, since a collate function may need a pair."""
    is_list = is_batched(loader)
    return ([index, index] if is_list else index for index in sorted(set().union(*suspects)))
