"""Accuse samples by experiment: swap in healthy ones, at the same shapes and random states."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from .._diagnose.edits import fits, others_than, substitute
from .._diagnose.failure import Failure
from .._diagnose.layout import Layout
from .._replay.trial import Trial
from .bench import Bench, OutOfTime, Share
from .search import all_causes

_MOST_TRIALS = 150
_MOST_FIELDS = 12
_LARGEST_GROUP = 2  # more samples than this that fail only together say something of the batch, not of any one


@dataclass(frozen=True)
class Proof:
    """`result` is one of:

    "confirmed"   replacing the samples cures the step, and replacing the others does not
    "batch"       healthy samples cure the step, but no few samples are the cause
    "innocent"    the step fails with healthy samples too
    "unknown"     the trials could not tell
    """

    result: str
    samples: Sequence[int] = ()
    has_healthy_batch: bool = False


@dataclass(frozen=True)
class _Donors:
    layout: Layout
    samples: list[int]


class Prover:
    def __init__(self, bench: Bench, trial: Trial, failure: Failure, share: Share, layout: Layout) -> None:
        self._bench, self._trial, self._failure = bench, trial, failure
        self._share, self._layout = share, layout
        self._everyone = list(range(layout.size))
        self._donors = _Donors(layout, [])
        self._results: dict[tuple[object, ...], str] = {}

    def prove(self, suspected: Sequence[int], *, certain: bool) -> Proof:
        """With `certain`, each suspected sample is known to hold a bad value."""
        results = []
        for donors in self._possible_donors(suspected):
            self._donors = donors
            own = donors.samples if donors.layout is self._layout else []
            candidates = others_than(own, self._layout.size)
            results.append(self._replace(candidates))
            if results[-1] == "cured":
                return self._search(candidates, suspected, certain)
        return Proof("innocent" if results and set(results) == {"same"} else "unknown")

    def curing_fields(self, samples: Sequence[int], fields: Sequence[str]) -> list[str]:
        """The fields whose replacement alone is a cure."""
        return [path for path in fields[:_MOST_FIELDS] if self._replace(samples, only=path) == "cured"]

    def _possible_donors(self, suspected: Sequence[int]) -> Iterator[_Donors]:
        for healthy in [donor for donor in self._share.healthy if fits(self._layout, donor)][:2]:
            yield _Donors(healthy, list(range(healthy.size)))
        everyone, half = self._everyone, self._layout.size // 2
        groups = [others_than(suspected, len(everyone)), everyone[:half], everyone[half:], everyone[:1], everyone[-1:]]
        for group in dict.fromkeys(map(tuple, [*groups, everyone[half : half + 1]])):
            if 0 < len(group) < len(everyone):
                yield _Donors(self._layout, list(group))

    def _search(self, candidates: list[int], suspected: Sequence[int], certain: bool) -> Proof:
        def fails(kept: Sequence[int]) -> bool:
            return self._replace([sample for sample in candidates if sample not in kept]) == "same"

        has_healthy_batch = self._donors.layout is not self._layout or bool(self._share.healthy)
        known = [sample for sample in candidates if certain and sample in suspected]
        causes = all_causes([sample for sample in candidates if sample not in known], fails, suspected)
        guilty = sorted([*known, *(sample for cause in causes for sample in cause)])
        if not guilty or any(len(cause) > _LARGEST_GROUP for cause in causes):
            return Proof("batch", has_healthy_batch=has_healthy_batch)
        others = others_than(guilty, self._layout.size)
        is_proved = self._replace(guilty) == "cured" and self._replace(others) == "same"
        return Proof("confirmed" if is_proved else "unknown", guilty, has_healthy_batch)

    def _replace(self, samples: Collection[int], only: str | None = None) -> str:
        """What replacing these samples gives: "cured", the "same" failure, or some "other" trouble."""
        if not samples:
            return "same"
        donors = self._donors
        name = (id(donors.layout), tuple(donors.samples), frozenset(samples), only)
        if name not in self._results:
            if len(self._results) >= _MOST_TRIALS:
                raise OutOfTime
            batch = substitute(self._layout, donors.layout, self._swaps(samples), only)
            trial = replace(self._trial, batches={self._share.record.serial: batch})
            outcome = self._bench.run(trial, "swapping in healthy samples")
            is_same = outcome.failure is not None and outcome.failure.is_same(self._failure)
            self._results[name] = "cured" if outcome.passed else "same" if is_same else "other"
        return self._results[name]

    def _swaps(self, samples: Collection[int]) -> dict[int, int]:
        """Each sample always gets the same donor, so that trials differ only in who is replaced."""
        pool = self._donors.samples
        if self._donors.layout is self._layout:
            by_sample = dict(zip(others_than(pool, self._layout.size), cycle(pool)))
            by_sample |= dict(zip(pool, [*pool[1:], pool[0]], strict=True))
        else:
            by_sample = dict(zip(self._everyone, cycle(pool)))
        return {sample: by_sample[sample] for sample in samples}
