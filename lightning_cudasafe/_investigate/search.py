"""Find the items that make a test fail. Pure functions."""

from collections.abc import Callable, Sequence

Fails = Callable[[Sequence[int]], bool]


def minimise(items: Sequence[int], fails: Fails) -> list[int]:
    """A subset that fails, from which no item can be dropped. `items` must fail, and the empty set must not."""

    def needed(kept: list[int], candidates: list[int]) -> list[int]:
        if len(candidates) == 1:
            return candidates
        left, right = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        for half in (left, right):
            if fails(kept + half):
                return needed(kept, half)
        from_left = needed(kept + right, left)
        return from_left + needed(kept + from_left, right)

    return sorted(needed([], list(items)))


def all_causes(items: Sequence[int], fails: Fails, likely: Sequence[int] = ()) -> list[list[int]]:
    """Disjoint minimal failing subsets, such that the other items pass. The `likely` ones are searched first."""
    causes, left = [], list(items)
    while left and fails(left):
        hinted = [item for item in left if item in likely]
        causes.append(minimise(hinted if hinted and fails(hinted) else left, fails))
        left = [item for item in left if item not in causes[-1]]
    return causes
