"""What a sampler has drawn, without the skipped records. Each function takes one pass's draws, batch by batch."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, cycle, islice

import numpy as np
from torch import Tensor

_REMEMBERED = 256  # batches, so that a long run of skipped records does not put all its weight on a few others
_PATIENCE = 1000  # batches more than there are skipped records; a sampler may have no end


def substituted(draws: Iterator[object], skipped: Collection[int]) -> Iterator[object]:
    """Replace each skipped record by another of its batch, so by one that the sampler drew. This is for training.

    A batch that has no other takes them from an earlier batch, or at the start from the first one that has any.
    The choice depends only on this pass's draws, so a resumed pass makes it again. A list that has grown by a record
    changes nothing before that record's first use.
    """
    recent: deque[list[int]] = deque(maxlen=_REMEMBERED)
    waiting = []
    for drawn in draws:
        kept = _kept(drawn, skipped)
        if kept:
            recent.append(kept)
        waiting.append(drawn)
        if len(waiting) > len(skipped) + _PATIENCE:
            break
        if recent:
            for each in waiting:
                yield _filled(each, skipped, recent[-1])
            waiting.clear()
        if not kept:
            recent.rotate()
    if waiting:
        raise ValueError("The skip list holds every record that a sampler drew, so none is left to take their places.")


def left_out(draws: Iterable[object], skipped: Collection[int]) -> Iterator[object]:
    """Drop the skipped records, for evaluation. Batches get smaller, and one that would be empty is not given."""
    for drawn in draws:
        kept = _kept(drawn, skipped)
        if len(kept) == len(_indices(drawn)):
            yield drawn
        elif kept:
            yield _like(drawn, kept)


def left_out_in_step(draws: Iterable[list[int]], skipped: Collection[int]) -> Iterator[list[int]]:
    """Drop the skipped records on one of several ranks.

    For each batch that would be empty another is split, so that all ranks make as many steps.
    """
    held: list[int] = []
    missing = 0
    for drawn in draws:
        if kept := _kept(drawn, skipped):
            if held:
                yield held
            held = kept
        else:
            missing += 1
        while missing and len(held) > 1:
            yield [held.pop(0)]
            missing -= 1
    if held:
        yield held


def rebatched(draws: Iterable[object], size: int) -> Iterator[list[int]]:
    """Yield the same records in batches of `size`, of which only the last may be short."""
    indices = chain.from_iterable(map(_indices, draws))
    while batch := list(islice(indices, size)):
        yield batch


def _kept(drawn: object, skipped: Collection[int]) -> list[int]:
    return [index for index in _indices(drawn) if index not in skipped]


def _filled(drawn: object, skipped: Collection[int], substitutes: list[int]) -> object:
    indices = _indices(drawn)
    if not any(index in skipped for index in indices):
        return drawn
    others = cycle(substitutes)
    return _like(drawn, [next(others) if index in skipped else index for index in indices])


def _indices(drawn: object) -> list[int]:
    """Return a draw as a list of indices. A loader without a batch size draws one index at a time."""
    plain = drawn.tolist() if isinstance(drawn, (np.ndarray, Tensor)) else drawn
    indices = []
    for each in plain if isinstance(plain, (list, tuple, range)) else [plain]:
        index = each.tolist() if isinstance(each, (np.generic, np.ndarray, Tensor)) else each
        if type(index) is not int:
            raise ValueError(
                f"Records cannot be skipped, because the sampler gives other keys than indices: {drawn!r:.80}"
            )
        indices.append(index)
    return indices


def _like(drawn: object, indices: list[int]) -> object:
    """Return the indices in the same form as `drawn`, which is what the dataset expects from this sampler."""
    if isinstance(drawn, np.ndarray):
        return np.array(indices if drawn.ndim else indices[0], drawn.dtype)
    if isinstance(drawn, Tensor):
        return drawn.new_tensor(indices if drawn.ndim else indices[0])
    if isinstance(drawn, (list, range)):
        return indices
    return tuple(indices) if isinstance(drawn, tuple) else indices[0]
