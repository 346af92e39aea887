"""Try the census's records in a batch's place. If a table is a little too small, some sound record must fail first."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

from .._replay.trial import Outcome
from .._replay.trouble import Obstacle, Trouble
from .._trace.failure import Failure
from .samples import Items
from .trials import Stopped

_COMMON, _FEWEST = 0.05, 3  # a share and a count of the records
_PLAINLY_COMMON, _PLAINLY_MANY = 0.1, 5  # with these, the rest need not be tried
_ENOUGH_SOUND_RECORDS, _ENOUGH_SOUND_TRIALS = 64, 16  # nor after either of these, if none has failed
_MOST_TRIALS = 64


def is_near_miss(failure: Failure) -> bool:
    """An index further out is junk, however many records hold it."""
    value, size = failure.value, failure.size
    return bool(size and isinstance(value, int) and size <= value < 2 * size)


class Prevalence:
    """Owns the count of the census's records that fail, and of the trials spent on it."""

    def __init__(self, census: Items, batch_size: int, failure: Failure, run: Callable[[Any, str], Outcome]) -> None:
        self._census, self._failure, self._run = census, failure, run
        self._batch_size = batch_size if census.items else 1
        self._trials = self._sound = self._failing = 0

    def if_common(self, fields: Collection[str]) -> tuple[int, int] | None:
        """How many records fail, and of how many. `fields` are those that the bad index was copied from, if any."""
        everyone = range(self._census.size)
        suspects = [record for record in everyone if not fields or self._holds_an_index_like_it(record, fields)]
        if not _is_common(len(suspects), len(everyone)):
            return None
        seen = 0
        with suppress(Stopped):
            for record, fails in self._verdicts(suspects, are_holders=bool(fields)):
                self._failing, self._sound, seen = self._failing + fails, self._sound + (not fails), record + 1
                if self._failing >= max(_PLAINLY_MANY, _PLAINLY_COMMON * seen):
                    break
            else:
                seen = len(everyone)
        if fields and not self._sound and not _is_common(self._failing, seen):  # no trial has spoken for any of them
            return len(suspects), len(everyone)
        return (self._failing, seen) if _is_common(self._failing, seen) else None

    def _holds_an_index_like_it(self, record: int, fields: Collection[str]) -> bool:
        own, size = self._census.fields(record), self._failure.size or 0
        values = (own[name].long() for name in fields if name in own)
        return any(((each >= size) & (each < 2 * size)).any() for each in values)

    def _verdicts(self, records: list[int], are_holders: bool) -> Iterator[tuple[int, bool]]:
        """In order, halving each group that does not pass."""
        groups = [records[at : at + self._batch_size] for at in range(0, len(records), self._batch_size)]
        while groups:
            outcome = self._try(group := groups.pop(0))
            if outcome.passed:
                yield from ((record, False) for record in group)
            elif len(group) > 1:
                groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
            else:
                is_alike = outcome.failure and outcome.fails_like(self._failure) and is_near_miss(outcome.failure)
                yield group[0], are_holders or bool(is_alike)

    def _try(self, group: list[int]) -> Outcome:
        """They are repeated to fill the batch, whose size the step may rely on."""
        seem_sound = self._sound >= _ENOUGH_SOUND_RECORDS or (self._sound and self._trials >= _ENOUGH_SOUND_TRIALS)
        if self._trials == _MOST_TRIALS or (seem_sound and not self._failing):
            raise Stopped
        self._trials += 1
        items, filled = self._census.items, islice(cycle(group), self._batch_size)
        batch = self._census.collated([items[record] for record in filled]) if items else self._census.alone[group[0]]
        if batch is None:
            return Outcome(trouble=Trouble(Obstacle.OTHER, "the items could not be collated"))
        return self._run(batch, "trying records that the run had not reached")


def _is_common(count: int, among: int) -> bool:
    return count >= max(_FEWEST, _COMMON * among)
