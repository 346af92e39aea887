"""Test samples by experiment: swap in healthy ones, at the same shapes and random states."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import cycle

from .._replay.trial import Outcome, Trial
from .._trace.edits import fits, others_than, substitute
from .._trace.failure import Failure
from .._trace.layout import Layout
from .batches import LoaderBatch
from .search import all_causes
from .trials import Trials

_MOST_FIELDS = 12
_LARGEST_GROUP = 2  # more samples than this that fail only together say something of the batch, not of any one


class Shown(Enum):
    """What the swaps have shown."""

    SAMPLES = auto()  # replacing the samples ends this failure, and replacing the others does not
    BATCH = auto()  # healthy samples cure the step, but no few samples are the cause
    INNOCENT = auto()  # the step fails with healthy samples too
    NOTHING = auto()


@dataclass(frozen=True)
class Proof:
    """The result for one loader's batch."""

    shown: Shown
    samples: Sequence[int] = ()
    has_healthy_batch: bool = False
    then: tuple[Trial, Outcome] | None = None  # with the samples replaced, if the step then fails in another way


class Prover:
    """Owns the donors that are in use, and the outcome of each swap, so that none is run twice."""

    def __init__(self, trials: Trials, trial: Trial, failure: Failure, batch: LoaderBatch, layout: Layout) -> None:
        self._trials, self._trial, self._failure = trials, trial, failure
        self._batch, self._layout = batch, layout
        self._everyone = list(range(layout.size))
        self._donor, self._pool = layout, self._everyone[:0]
        self._outcomes: dict[tuple[object, ...], Outcome] = {}

    def prove(self, suspected: Sequence[int], *, certain: bool) -> Proof:
        """With `certain`, each suspected sample is known to hold a bad value."""
        recurs = []
        for self._donor, self._pool in self._possible_donors(suspected):  # noqa: B020
            candidates = others_than(self._pool if self._donor is self._layout else [], self._layout.size)
            if self._replace(candidates).passed:
                return self._search(candidates, suspected, certain)
            recurs.append(self._recurs(candidates))
        return Proof(Shown.INNOCENT if recurs and all(recurs) else Shown.NOTHING)

    def curing_fields(self, samples: Sequence[int], fields: Sequence[str]) -> list[str]:
        """The fields whose replacement alone is a cure."""
        return [path for path in fields[:_MOST_FIELDS] if self._replace(samples, only=path).passed]

    def _possible_donors(self, suspected: Sequence[int]) -> Iterator[tuple[Layout, list[int]]]:
        stands_alone = self._layout.size == 1 and self._batch.root == "batch"  # then its shapes are its own
        for healthy in [donor for donor in self._batch.healthy if stands_alone or fits(self._layout, donor)][:2]:
            yield healthy, list(range(healthy.size))
        everyone, half = self._everyone, self._layout.size // 2
        groups = [others_than(suspected, len(everyone)), everyone[:half], everyone[half:], everyone[:1], everyone[-1:]]
        for group in dict.fromkeys(map(tuple, [*groups, everyone[half : half + 1]])):
            if 0 < len(group) < len(everyone):
                yield self._layout, list(group)

    def _search(self, candidates: list[int], suspected: Sequence[int], certain: bool) -> Proof:
        def fails(kept: Sequence[int]) -> bool:
            return self._recurs([sample for sample in candidates if sample not in kept])

        has_healthy_batch = self._donor is not self._layout or bool(self._batch.healthy)
        known = [sample for sample in candidates if certain and sample in suspected]
        causes = all_causes([sample for sample in candidates if sample not in known], fails, suspected)
        guilty = sorted([*known, *(sample for cause in causes for sample in cause)])
        if not guilty or any(len(cause) > _LARGEST_GROUP for cause in causes):
            return Proof(Shown.BATCH, has_healthy_batch=has_healthy_batch)
        without = self._replace(guilty)
        # The donors cure the whole step, so another failure in it comes from the samples that are left.
        has_another = without.failure and without.failure.serial == self._batch.record.serial == self._failure.serial
        has_ended = without.passed or (has_another and not self._recurs(guilty))
        if not (has_ended and self._recurs(others_than(guilty, self._layout.size))):
            return Proof(Shown.NOTHING, guilty, has_healthy_batch)
        return Proof(
            Shown.SAMPLES, guilty, has_healthy_batch, (self._swapped(guilty), without) if has_another else None
        )

    def _recurs(self, replaced: Collection[int]) -> bool:
        failure = self._replace(replaced).failure if replaced else self._failure
        return failure is not None and failure.is_same(self._failure)

    def _replace(self, samples: Collection[int], only: str | None = None) -> Outcome:
        name = (id(self._donor), tuple(self._pool), frozenset(samples), only)
        if name not in self._outcomes:
            self._outcomes[name] = self._trials.run(self._swapped(samples, only), "swapping in healthy samples")
        return self._outcomes[name]

    def _swapped(self, samples: Collection[int], only: str | None = None) -> Trial:
        """Each sample always gets the same donor, so that trials differ only in who is replaced."""
        pool, donor = self._pool, self._donor
        if donor is self._layout:
            by_sample = dict(zip(others_than(pool, donor.size), cycle(pool)))
            by_sample |= dict(zip(pool, [*pool[1:], pool[0]], strict=True))
        else:
            by_sample = dict(zip(self._everyone, cycle(pool)))
        swaps = {sample: by_sample[sample] for sample in samples}
        batch = substitute(self._layout, donor, swaps, only) if fits(self._layout, donor) else donor.batch
        return replace(self._trial, batches={self._batch.record.serial: batch})
