"""Test samples by experiment: swap in healthy ones, at the same random states."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from .._ops.edits import others_than
from .._ops.failure import Failure
from .._replay.trial import Outcome, Trial
from .samples import UNCOLLATED, Items, Samples
from .search import all_causes
from .trials import Trials

_MOST_FIELDS = 12
_PEERS_ALONE = 3
_TRIED_AS_REPLACEMENTS = 6  # single samples of the batch itself, where no healthy batch serves

Seats = Mapping[int, tuple[Samples, int]]  # by place in the batch: whose sample is put there, and which one


@dataclass(frozen=True)
class Proof:
    """Replacing these samples ends the failure, and replacing the others does not."""

    causes: list[list[int]]  # each is enough for the failure, and needs all of its samples
    then: tuple[Trial, Outcome] | None = None  # with the samples replaced, if the step then fails in another way

    @property
    def samples(self) -> list[int]:
        return sorted(sample for cause in self.causes for sample in cause)


class Prover:
    """Owns the replacements that are in use, and the outcome of each swap, so that none is run twice."""

    def __init__(
        self, trials: Trials, trial: Trial, failure: Failure, serial: int, own: Samples, healthy: Sequence[Samples]
    ) -> None:
        """`own` are the samples of step `serial`."""
        self._trials = trials
        self._trial = trial
        self._failure = failure
        self._serial = serial
        self.samples = own
        self._healthy = [replacement for replacement in healthy if own.accepts(replacement)]
        self._everyone = list(range(own.size))
        self._replacement = own
        self._pool: list[int] = []
        self._outcomes: dict[object, Outcome] = {}

    def prove(self, suspected: Sequence[int], *, certain: bool) -> Proof | None:
        """Find the samples whose replacement cures the step, or return None if there are none.

        With `certain`, each suspected sample is known to hold a bad value.
        """
        for self._replacement, self._pool in self._possible_replacements(suspected):  # noqa: B020
            candidates = others_than(self._pool if self._replacement is self.samples else [], self.samples.size)
            if self._replace(candidates).passed:
                return self._search(candidates, suspected, certain)
            if self._recurs(candidates) and self._replacement is not self.samples:
                break  # some of its own rows would pass, and prove nothing
        return None

    def fails_by_itself(self, sample: int) -> bool:
        """Whether the sample fails in another place and alone. One that came last or added to a total does not."""
        others = others_than([sample], self.samples.size)
        if not others:
            return True
        if self.alone(sample).passed:
            return len(others) > 1 and self._clashes_with_any(sample, others)
        if self.fails_among_replacements({others[0]: (self.samples, sample)}):
            return True
        failing = [self.alone(each).fails_like(self._failure) for each in (sample, *others[:_PEERS_ALONE])]
        return isinstance(self.samples, Items) and failing[0] and not any(failing[1:])

    def _clashes_with_any(self, sample: int, others: Sequence[int]) -> bool:
        """Whether the sample fails beside any other, as an outlier does that sets the batch's minimum.

        Copies of such a sample pass, whereas copies of a large one would add up to a total.
        """

        def among_copies(kept: int) -> Outcome:
            seats = {seat: (self.samples, sample) for seat in others if seat != kept}
            return self._run(self.samples.with_replacements(seats), "trying a sample among copies of itself")

        peers = others[:_PEERS_ALONE]
        return among_copies(sample).passed and all(among_copies(peer).fails_like(self._failure) for peer in peers)

    def alone(self, sample: int) -> Outcome:
        """Try the sample in a batch of its own. A step may refuse a batch of one for other reasons."""
        if sample not in self._outcomes:
            self._outcomes[sample] = self._run(self.samples.by_itself(sample), "trying a sample by itself")
        return self._outcomes[sample]

    def curing_fields(self, samples: Sequence[int], fields: Sequence[str]) -> list[str]:
        """Return the fields whose replacement alone is a cure, or else those whose replacement ends this failure."""
        if not self._pool:
            self._replacement, self._pool = next(self._possible_replacements(samples), (self.samples, self._everyone))
        outcomes = {path: self._replace(samples, only=path) for path in fields[:_MOST_FIELDS]}
        changed = [path for path, each in outcomes.items() if each.failure and not each.fails_like(self._failure)]
        return [path for path, outcome in outcomes.items() if outcome.passed] or changed

    def fails_among_replacements(self, seats: Seats) -> bool:
        return self._seated({**self._replacements_for(self._everyone), **seats}).fails_like(self._failure)

    def _possible_replacements(self, suspected: Sequence[int]) -> Iterator[tuple[Samples, list[int]]]:
        """Yield pools of samples that may be sound: those of healthy batches first, and then some of this batch."""
        ours = set(self.samples.indices or ())
        for replacement in self._healthy[:2]:  # in an earlier epoch, the guilty record itself may have passed
            shared = [at for at, index in enumerate(replacement.indices or ()) if index in ours]
            if pool := others_than(shared, replacement.size):
                yield replacement, pool
        everyone = self._everyone
        half = self.samples.size // 2
        spare = others_than(suspected, len(everyone)) or everyone
        singles = [[sample] for sample in spare[:: math.ceil(len(spare) / _TRIED_AS_REPLACEMENTS)]]
        for group in dict.fromkeys(map(tuple, [spare, everyone[:half], everyone[half:], *singles])):
            if 0 < len(group) < len(everyone):
                yield self.samples, list(group)

    def _search(self, candidates: list[int], suspected: Sequence[int], certain: bool) -> Proof | None:
        def fails(kept: Sequence[int]) -> bool:
            return self._recurs([sample for sample in candidates if sample not in kept])

        known = [sample for sample in candidates if certain and sample in suspected]
        causes = all_causes([sample for sample in candidates if sample not in known], fails, suspected)
        proof = Proof([*([sample] for sample in known), *causes])
        guilty = proof.samples
        if not guilty:
            return None
        without = self._replace(guilty)
        # The replacements cure the whole step, so another failure in it comes from the samples that are left.
        has_another = without.failure and without.failure.serial == self._serial == self._failure.serial
        has_ended = without.passed or (has_another and not self._recurs(guilty))
        if not (has_ended and self._recurs(others_than(guilty, self.samples.size))):
            return None
        if has_another:
            cured = self.samples.with_replacements(self._replacements_for(guilty))
            return replace(proof, then=(self._trial.with_batch(self._serial, cured), without))
        return proof

    def _recurs(self, replaced: Collection[int]) -> bool:
        return not replaced or self._replace(replaced).fails_like(self._failure)

    def _replace(self, samples: Collection[int], only: str | None = None) -> Outcome:
        return self._seated(self._replacements_for(samples), only)

    def _seated(self, seats: Seats, only: str | None = None) -> Outcome:
        name = frozenset(seats.items()), only
        if name not in self._outcomes:
            self._outcomes[name] = self._run(self.samples.with_replacements(seats, only), "swapping in healthy samples")
        return self._outcomes[name]

    def _run(self, batch: object, purpose: str) -> Outcome:
        if batch is None:
            return UNCOLLATED
        return self._trials.run(self._trial.with_batch(self._serial, batch), purpose)

    def _replacements_for(self, samples: Collection[int]) -> Seats:
        """Give each sample its replacement. That is always the same, so trials differ only in who is replaced."""
        pool = self._pool
        replacement = self._replacement
        if replacement is self.samples:
            by_sample = dict(zip(others_than(pool, replacement.size), cycle(pool)))
            by_sample |= dict(zip(pool, [*pool[1:], pool[0]], strict=True))
        else:
            by_sample = dict(zip(self._everyone, cycle(pool)))
        return {sample: (replacement, by_sample[sample]) for sample in samples}
