"""Find the items that make a test fail. Pure functions."""

from collections.abc import Callable, Sequence
from functools import cache

Fails = Callable[[Sequence[int]], bool]


def minimise(items: Sequence[int], fails: Fails) -> list[int]:
    """Return a failing subset from which no item can be dropped. `items` must fail, and the empty set must not.

    No subset is tested twice. The result holds even if adding an item can cure a failure.
    """
    ask = cache(lambda subset: bool(subset) and fails(sorted(subset)))

    def test(subset: Sequence[int]) -> bool:
        return bool(ask(frozenset(subset)))

    lone = _lone_cause(list(items), test)
    kept = lone if len(items) == 1 or test(lone) else _needed([], list(items), test)
    while True:
        spare = next((item for item in kept if test([other for other in kept if other != item])), None)
        if spare is None:
            return sorted(kept)
        kept.remove(spare)


def _lone_cause(candidates: list[int], fails: Fails) -> list[int]:
    """Search by halves as if one item were the cause, as it mostly is. If a half passes, the other is not tested."""
    while len(candidates) > 1:
        left, right = _halves(candidates)
        candidates = left if fails(left) else right
    return candidates


def _needed(kept: list[int], candidates: list[int], fails: Fails) -> list[int]:
    """Return the candidates that must join `kept` for a failure, given that all of them are enough."""
    if len(candidates) == 1:
        return candidates
    left, right = _halves(candidates)
    for half in (left, right):
        if fails(kept + half):
            return _needed(kept, half, fails)
    from_left = _needed(kept + right, left, fails)
    return from_left + _needed(kept + from_left, right, fails)


def _halves(items: list[int]) -> tuple[list[int], list[int]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def all_causes(items: Sequence[int], fails: Fails, likely: Sequence[int] = ()) -> list[list[int]]:
    """Return disjoint minimal failing subsets, such that the other items pass. `likely` items are searched first."""
    causes = []
    left = list(items)
    while left and fails(left):
        hinted = [item for item in left if item in likely]
        causes.append(minimise(hinted if hinted and fails(hinted) else left, fails))
        left = [item for item in left if item not in causes[-1]]
    return causes
