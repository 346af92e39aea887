"""Which samples of one step a failure needs. Healthy ones are swapped in, which keeps every shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import Any

from ..._diagnose.edits import fits, others_than, substitute
from ..._diagnose.failure import Failure
from ..._diagnose.layout import Layout
from ..._replay.trial import Outcome, Trial
from ..bench import Share
from ..search import all_causes
from ..shape import find_too_long
from .lab import Lab

_LARGEST_GROUP = 4  # more samples than this that fail only together say something of the batch, not of any one

Causes = list[tuple[Failure, list[int]]]


def repeats(outcome: Outcome, failure: Failure) -> bool:
    found = outcome.failure
    return found is not None and found.is_same(failure) and found.serial == failure.serial


class SampleSearch:
    def __init__(self, lab: Lab, trial: Trial, failure: Failure, share: Share, layout: Layout) -> None:
        self._lab, self._trial, self._failure = lab, trial, failure
        self._share, self._layout = share, layout

    def causes(self, likely: Sequence[int], *, of_any_failure: bool) -> Causes:
        """Disjoint groups, each of which fails among healthy samples. Without them, their failure is gone."""
        for donor, pool in self._donors(likely):
            if (found := self._search(donor, pool, likely, of_any_failure)) is not None:
                accused = sum(len(group) for _, group in found)
                too_many = any(len(group) > _LARGEST_GROUP for _, group in found)
                return [] if too_many or (donor is self._layout and self._is_most(accused)) else found
        return []

    def too_long(self) -> Causes:
        """Swapping keeps shapes, so it cannot cure a sequence that is longer than a table."""
        bench, serial, excess = self._lab.bench, self._share.record.serial, self._failure.excess
        # Only steps that have passed can say which lengths are fine.
        share = next(each for each in bench.shares(serial, healthy_before=serial) if each.root == self._share.root)
        found = excess and find_too_long(bench, self._trial, share, self._layout, excess)
        samples = (found and found.samples) or []
        return [] if self._is_most(len(samples)) else [(self._failure, [sample]) for sample in samples]

    def _is_most(self, accused: int) -> bool:
        """Then, unless another batch shows otherwise, the model does not fit the data."""
        return accused > max(self._layout.size / 2, 2)

    def _donors(self, likely: Sequence[int]) -> Iterator[tuple[Layout, list[int]]]:
        """Earlier batches may hold bad samples too, or have other shapes. Then the batch must lend its own."""
        layout, everyone = self._layout, list(range(self._layout.size))
        stands_alone = layout.size == 1 and self._share.root == "batch"
        for healthy in self._share.healthy:
            if fits(layout, healthy) or stands_alone:
                yield healthy, list(range(healthy.size))
        half = layout.size // 2
        groups = [others_than(likely, layout.size), everyone[:half], everyone[half:], *([s] for s in everyone[:4])]
        for group in dict.fromkeys(map(tuple, groups)):
            if 0 < len(group) < layout.size:
                yield layout, list(group)

    def _search(self, donor: Layout, pool: list[int], likely: Sequence[int], of_any_failure: bool) -> Causes | None:
        """None if these donors do not cure the step."""
        candidates = others_than(pool if donor is self._layout else [], self._layout.size)
        donors = dict(zip(candidates, cycle(pool)))

        @cache
        def keeping(kept: frozenset[int]) -> Outcome:
            if len(kept) == len(candidates):
                return Outcome(failure=self._failure)
            batch = self._swapped(donor, {sample: donors[sample] for sample in candidates if sample not in kept})
            trial = replace(self._trial, batches={self._share.record.serial: batch})
            return self._lab.run(trial, "searching the samples", len(kept), "sample")

        def groups_for(failure: Failure, among: list[int]) -> list[list[int]]:
            return all_causes(among, lambda kept: repeats(keeping(frozenset(kept)), failure), likely)

        if not keeping(frozenset()).passed:
            return None
        found: Causes = []
        left = candidates
        while (failure := keeping(frozenset(left)).failure) is not None and (of_any_failure or not found):
            groups = groups_for(failure, left)
            found += [(failure, group) for group in groups]
            left = [sample for sample in left if not any(sample in group for group in groups)]
        return None if keeping(frozenset(left)).trouble else found

    def _swapped(self, donor: Layout, swaps: dict[int, int]) -> Any:
        return substitute(self._layout, donor, swaps) if fits(self._layout, donor) else donor.batch
