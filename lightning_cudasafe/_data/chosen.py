"""Load chosen records as a loader would, without touching that loader or its place."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader


class _Chosen:
    """A sampler of the given draws. An iterator with workers starts its sampler twice, so this is no generator."""

    def __init__(self, draws: Iterable[object]) -> None:
        self._draws = draws
        self.drawn = deque[list[int]]()

    def __iter__(self) -> Iterator[object]:
        for keys in self._draws:
            self.drawn.append(as_list(keys))
            yield keys


def batches_of(loader: DataLoader[Any], draws: Iterable[object], **changes: object) -> Iterator[tuple[list[int], Any]]:
    """Yield the indices and the batch of each draw, from a copy of the loader with its workers and collate function."""
    sampler = _Chosen(draws)
    own = copy.copy(loader)
    vars(own).update(pin_memory=False, persistent_workers=False, in_order=True, _iterator=None, **changes)
    vars(own)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    for batch in own:
        yield sampler.drawn.popleft(), batch


def is_our_copy(loader: object) -> bool:
    return any(isinstance(vars(loader).get(name), _Chosen) for name in ("batch_sampler", "sampler"))


def in_groups(indices: Iterable[int], size: int) -> Iterator[list[int]]:
    """Yield groups of `size` indices.

    The last is filled up, since a collate function or a step may rely on the size.
    """
    left = iter(indices)
    while group := list(islice(left, size)):
        yield list(islice(cycle(group), size))


def is_batched(loader: DataLoader[Any]) -> bool:
    """Return whether the loader draws lists of indices."""
    return loader.batch_sampler is not None or bool(np.ndim(next(iter(loader.sampler))))


def as_list(keys: Any) -> list[int]:
    if type(keys) is list and keys and type(keys[0]) is int:
        return keys
    return [int(each) for each in keys] if np.ndim(keys) else [int(keys)]
