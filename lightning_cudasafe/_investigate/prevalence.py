"""Try the census's records in a batch's place. If a table is a little too small, some sound record must fail first."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import cycle, islice
from typing import Any

from .._replay.trial import Outcome
from .._replay.trouble import Obstacle, Trouble
from .._trace.failure import Failure
from .finding import Finding
from .samples import Items
from .trials import Stopped

_COMMON, _FEWEST = 0.05, 3  # a share and a count of the records
_PLAINLY_COMMON, _PLAINLY_MANY = 0.1, 5  # with these, the rest need not be tried
_ENOUGH_RECORDS, _ENOUGH_TRIALS = 64, 16  # nor after either of these, if none has failed
_MOST_TRIALS = 64


def is_near_miss(failure: Failure) -> bool:
    """An index further out is junk, however many records hold it."""
    value, size = failure.value, failure.size
    return bool(size and isinstance(value, int) and size <= value < 2 * size)


class _Result(Enum):
    """Of one record."""

    SOUND = auto()
    FAILING = auto()
    UNKNOWN = auto()  # its trial could not run, or failed in another way


class Prevalence:
    """Owns the results of the census's records, and the count of the trials spent on them."""

    def __init__(self, census: Items, batch_size: int, failure: Failure, run: Callable[[Any, str], Outcome]) -> None:
        self._census, self._failure, self._run = census, failure, run
        self._batch_size = batch_size if census.items else 1
        self._trials, self._results = 0, Counter[_Result]()

    def revised(self, finding: Finding, fields: Collection[str]) -> Finding:
        """`fields` are those that the bad index was copied from, if any."""
        size, results = self._census.size, self._results
        holds = [self._holds_an_index_like_it(record, fields) for record in range(size)]
        suspects = [record for record in range(size) if holds[record] is not False]
        if not _is_common(len(suspects), size):
            return finding
        seen = self._count(suspects, holds)
        failing, index = results[_Result.FAILING], f"an index of {self._failure.size} or more"
        if _is_common(failing, seen):
            explanation = (
                f"{failing} of {seen} records that the run had not reached also give {index}: "
                "the model does not fit the data, and no one sample is at fault."
            )
            return Finding("model", explanation, lead=finding.lead)
        if not results[_Result.SOUND] and _is_common(holders := holds.count(True), size):
            explanation = (
                f"Nobody is accused: {holders} of {size} records that the run had not reached hold {index} in the same "
                "field, and trials of them gave no answer. The model may not fit the data."
            )
            return Finding(None, explanation, lead=finding.lead)
        if finding.confirmed and _is_common(failing + results[_Result.UNKNOWN], seen):
            doubt = "But other records could not be tried, so the model may be at fault."
            return replace(finding, confirmed=None, explanation=f"{finding.explanation} {doubt}")
        return finding

    def _holds_an_index_like_it(self, record: int, fields: Collection[str]) -> bool | None:
        """None if only a trial can tell."""
        own, size = self._census.fields(record) if fields else {}, self._failure.size or 0
        values = [own[name].long() for name in fields if name in own]
        return any(((each >= size) & (each < 2 * size)).any() for each in values) if own else None

    def _count(self, suspects: list[int], holds: list[bool | None]) -> int:
        """Returns how many of the census's records the results speak for."""
        seen = 0
        try:
            for record, outcome in self._outcomes(suspects):
                self._results[self._result_of(outcome, bool(holds[record]))] += 1
                seen = record + 1
                if self._results[_Result.FAILING] >= max(_PLAINLY_MANY, _PLAINLY_COMMON * seen):
                    break
        except Stopped:
            self._results[_Result.UNKNOWN] += len(suspects) - self._results.total()
            return self._census.size
        return self._census.size if self._results.total() == len(suspects) else seen

    def _result_of(self, outcome: Outcome, is_holder: bool) -> _Result:
        if outcome.failure is None or not outcome.fails_like(self._failure):
            return _Result.SOUND if outcome.passed else _Result.UNKNOWN
        return _Result.FAILING if is_holder or is_near_miss(outcome.failure) else _Result.SOUND

    def _outcomes(self, records: list[int]) -> Iterator[tuple[int, Outcome]]:
        """In order, halving each group that does not pass."""
        groups = [records[at : at + self._batch_size] for at in range(0, len(records), self._batch_size)]
        while groups and not self._has_tried_enough():
            outcome = self._try(group := groups.pop(0))
            if outcome.passed or len(group) == 1:
                yield from ((record, outcome) for record in group)
            else:
                groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]

    def _has_tried_enough(self) -> bool:
        done = self._results.total()
        is_enough = done >= _ENOUGH_RECORDS or (done >= _FEWEST and self._trials >= _ENOUGH_TRIALS)
        return self._trials == _MOST_TRIALS or (is_enough and not self._results[_Result.FAILING])

    def _try(self, group: list[int]) -> Outcome:
        """They are repeated to fill the batch, whose size the step may rely on."""
        self._trials += 1
        items, filled = self._census.items, islice(cycle(group), self._batch_size)
        batch = self._census.collated([items[record] for record in filled]) if items else self._census.alone[group[0]]
        if batch is None:
            return Outcome(trouble=Trouble(Obstacle.OTHER, "the items could not be collated"))
        return self._run(batch, "trying records that the run had not reached")


def _is_common(count: int, among: int) -> bool:
    return count >= max(_FEWEST, _COMMON * among)
