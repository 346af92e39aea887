"""Count the records that break the same rule, by trying the census's records in a batch's place.

If a table is a little too small, some sound record must fail first. Only the count tells that from a typo.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from .._bundle.manifest import Setup
from .._replay.trial import Outcome
from .._replay.trouble import Obstacle, Trouble
from .._report.model import Prevalence, Trigger, Value
from .._report.skip_limit import MOST_WITH_ONE_VALUE, is_too_large, most_skipped
from .._trace.failure import Failure
from .batches import LoaderBatch
from .finding import Count, Finding
from .out_of_range import OutOfRange, is_just_past, is_near_miss
from .samples import Items
from .trials import Stopped, Trials

# Whether the fault is so common that no sample is accused:
_COMMON, _FEWEST = 0.05, 3  # a share and a count of the records
_PLAINLY_COMMON, _PLAINLY_MANY = 0.1, 5  # with these, the rest need not be tried
_ENOUGH_RECORDS, _ENOUGH_TRIALS = 64, 16  # nor after either of these, if none has failed
_PLENTY_OF_RECORDS = 128  # nor after these, whatever they gave

_MOST_TRIALS = 64
_SECONDS = 30  # after which the count goes on only to learn whether the fault is common
_SHARE_OF_TIME = 0.25  # for a trial that only adds to the count, and must not cost the diagnosis its end
_QUICK = 1  # seconds; after a trial that takes no longer, the next may have twice as many records
_TRIED_FOR_A_VALUE = 3  # records; if all fail, others with the same value in the same field need no trial
_TRIALS_FOR_A_FIELD = 8  # even past the limit, since each settles all the records that have one value

Run = Callable[[Any, str, float], Outcome]


def with_count(
    finding: Finding, trials: Trials, batch: LoaderBatch, failure: Failure, field: OutOfRange | None, run: Run
) -> Finding:
    """`field` is the one that the bad index was copied from, if there is one."""
    setup = trials.manifest.setup
    is_named = finding.dataset_indices is not None
    is_worth_it = is_near_miss(failure) or (is_named and (field is not None or setup.experiment is not None))
    saved = trials.batches.census(batch.feed.loader) if is_worth_it and batch.feed.indices else None
    if saved is None:
        return finding
    census = Items(saved, trials.batches.collate(batch.feed.loader), saved["indices"], batch.batch, batch.root)
    counting = _Counting(census, batch, failure, field, run, setup, _own_triggers(finding, batch, failure, field))
    counting.run()
    count = counting.result(saved.get("total", batch.feed.length))  # older bundles have no total
    return replace(counting.revised(finding), count=count)


def _own_triggers(finding: Finding, batch: LoaderBatch, failure: Failure, field: OutOfRange | None) -> list[Trigger]:
    triggers = []
    for accused, index in zip(finding.accused, finding.dataset_indices or (), strict=False):
        held = (
            field.values_in(batch.items, accused.item) if field and batch.items and accused.item is not None else None
        )
        triggers.append(Trigger(index, _chief(held, failure) if held else failure.value))
    return triggers


def _chief(values: set[int], failure: Failure) -> Value | None:
    """The one value that stands for a record which holds several."""
    return failure.value if failure.value in values else max(values)


class _Counting:
    """Owns the results of the census's records, which go by their places in it, and the trials spent on them."""

    def __init__(
        self,
        census: Items,
        batch: LoaderBatch,
        failure: Failure,
        field: OutOfRange | None,
        run: Run,
        setup: Setup,
        own: list[Trigger],
    ) -> None:
        """`own` are the accused records of the batch itself."""
        self._census, self._batch, self._failure, self._field, self._run = census, batch, failure, field, run
        self._own, self._max_skipped = own, setup.max_skipped
        self._batch_size = len(batch.feed.indices or ()) if census.items else 1
        self._width = self._batch_size  # how many records are tried at once
        self._may_widen = bool(census.items)
        self._deadline = time.monotonic() + _SECONDS
        self._trials = 0
        self._checked_in_the_run = {index for peer in batch.healthy for index in peer.feed.indices or ()}
        if own:
            self._checked_in_the_run.update(batch.feed.indices or ())
        others = [at for at, index in enumerate(census.indices) if index not in self._checked_in_the_run]
        # Each record's values out of range, or None where only a trial can tell.
        self._held = field.by_record(census, others, self._deadline) if field else dict.fromkeys(others)
        self._suspects = [record for record, values in self._held.items() if values != set()]
        self._rank = {record: rank for rank, record in enumerate(self._held)}
        self._failing: dict[int, Value | None] = {}
        self._sound: set[int] = set()
        self._unknown: set[int] = set()  # their trials could not run, or failed in another way
        self._just_past: set[int] = set()  # the failing ones that a table twice the size would take
        self._reach = _reach_of(failure)
        self._seen = 0  # how many records the results speak for
        possible = sum(values is None or self._is_just_past(values) for values in self._held.values())
        self._may_be_common = is_near_miss(failure) and _is_common(possible, len(self._held))

    def run(self) -> None:
        try:
            for record, outcome in self._outcomes():
                self._note(record, outcome)
                self._seen = self._rank[record] + 1
                self._count_the_like()
        except Stopped:
            if self._is_blame_open():
                self._unknown.update(self._untried())
        if not self._untried():
            self._seen = len(self._held)

    def result(self, total: int | None) -> Count | None:
        """`total` is the number of records that the loader can give."""
        indices = self._census.indices
        others = [Trigger(indices[record], value) for record, value in self._failing.items()]
        triggers = sorted([*self._own, *others], key=lambda trigger: trigger.dataset_index)
        if not triggers:
            return None
        # Past the last trial only the failing are counted, or the fault would look rarer than it is.
        decided = {*islice(self._held, self._seen), *self._failing} - self._unknown
        checked = len(self._checked_in_the_run) + len(decided)
        is_complete = total is not None and checked >= total
        prevalence = Prevalence(len(triggers), checked, is_complete)
        # The accused were found by the crash and not by the sample, so only the others speak for the unchecked.
        expected = len(triggers) + len(others) * max((total or 0) - checked, 0) / checked
        is_many = self._is_past(None) or expected > most_skipped(self._batch.feed.length)
        return Count(prevalence, triggers, self._reach, is_many)

    def revised(self, finding: Finding) -> Finding:
        """The finding, unless the fault is common or may be."""
        is_allowed = self._max_skipped is not None and not self._is_past(self._max_skipped)
        if not self._may_be_common or (is_allowed and self._own and not self._unknown):
            return finding
        index = f"an index of {self._failure.size} or more"
        seen = self._seen
        failing = self._just_past_so_far()
        if _is_common(failing, seen):
            explanation = (
                f"{failing} of {seen} records that the run had not reached also give {index}: "
                "the model does not fit the data, and no one sample is at fault."
            )
            return Finding("model", explanation, lead=finding.lead)
        holders = sum(values is not None and self._is_just_past(values) for values in self._held.values())
        if self._unknown and not self._sound and _is_common(holders, len(self._held)):
            explanation = (
                f"Nobody is accused: {holders} of {len(self._held)} records that the run had not reached hold {index} "
                "in the same field, and trials of them gave no answer. The model may not fit the data."
            )
            return Finding(None, explanation, lead=finding.lead)
        if finding.confirmed and _is_common(failing + len(self._unknown), seen):
            doubt = "But other records could not be tried, so the model may be at fault."
            return replace(finding, confirmed=None, explanation=f"{finding.explanation} {doubt}")
        return finding

    def _note(self, record: int, outcome: Outcome) -> None:
        if outcome.failure is None or not outcome.fails_like(self._failure):
            (self._sound if outcome.passed else self._unknown).add(record)
        elif values := self._held[record]:
            self._note_failing(record, _chief(values, self._failure), values)
        else:
            reach = _reach_of(outcome.failure)
            indices = {each for each in (outcome.failure.value, reach) if isinstance(each, int)}
            self._note_failing(record, outcome.failure.value, indices, outcome.failure)

    def _note_failing(
        self, record: int, value: Value | None, indices: set[int], failure: Failure | None = None
    ) -> None:
        """`failure` is the record's own, whose table may have another size."""
        self._failing[record] = value
        size = (failure or self._failure).size
        if near := [index for index in indices if is_just_past(index, size)]:
            self._just_past.add(record)
            self._reach = self._reach and max(self._reach, *near)

    def _count_the_like(self) -> None:
        """Those that hold a value which has failed need no trial of their own."""
        if not self._is_field_trusted or len(self._failing) < _TRIED_FOR_A_VALUE:
            return
        fatal = {self._failure.value, *self._failing.values()}
        for record in self._untried():
            values = self._held[record]
            if values and not fatal.isdisjoint(values):
                self._note_failing(record, _chief(values, self._failure), values)

    def _outcomes(self) -> Iterator[tuple[int, Outcome]]:
        """In the census's order."""
        waiting = (record for record in self._suspects if record not in self._failing)
        while self._should_go_on():
            # A record that holds a bad value will most likely fail, and a group of them would only be halved.
            group = list(islice(waiting, 1 if self._is_field_trusted else self._width))
            if not group:
                return
            yield from self._by_halving(group)

    def _by_halving(self, group: list[int], must_fail: bool = False) -> Iterator[tuple[int, Outcome]]:
        """With `must_fail`, the group is the rest of one that failed, so only a single record needs a trial."""
        if not self._should_go_on():
            return
        if len(group) == 1 or not must_fail:
            outcome = self._try(group)
            self._adjust_width(len(group), outcome)
            if outcome.passed or len(group) == 1:
                yield from ((record, outcome) for record in group)
                return
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        yield from self._by_halving(first)
        yield from self._by_halving(second, must_fail=self._sound.issuperset(first))

    def _try(self, group: list[int]) -> Outcome:
        """They are repeated to fill the batch, whose size the step may rely on."""
        share_of_time = 1 if self._is_blame_open() else _SHARE_OF_TIME
        self._trials += 1
        items, filled = self._census.items, islice(cycle(group), max(self._batch_size, len(group)))
        batch = self._census.collated([items[record] for record in filled]) if items else self._census.alone[group[0]]
        if batch is None:
            return Outcome(trouble=Trouble(Obstacle.OTHER, "the items could not be collated"))
        return self._run(batch, "trying records that the run had not reached", share_of_time)

    def _adjust_width(self, tried: int, outcome: Outcome) -> None:
        """Larger batches need fewer trials. A collate function may cut one short, so the blame never rests on one."""
        if tried > self._batch_size and not (outcome.passed or outcome.fails_like(self._failure)):
            self._may_widen = False  # the step relies on its batch's size
            self._width = self._batch_size
        is_easy = tried == self._width and outcome.passed and outcome.seconds < _QUICK
        if is_easy and self._may_widen and not self._is_blame_open():
            self._width *= 2

    def _should_go_on(self) -> bool:
        if self._trials == _MOST_TRIALS:
            return False
        if self._is_blame_open():
            return True
        is_hopeless = len(self._unknown) >= _FEWEST and not (self._sound or self._failing)
        if is_hopeless or time.monotonic() > self._deadline:
            return False
        is_nearly_done = self._is_field_trusted and self._trials < _TRIALS_FOR_A_FIELD
        return is_nearly_done or not self._is_past(self._max_skipped)

    @property
    def _is_field_trusted(self) -> bool:
        """A step may mask a value by another field, so a bad value says enough only while each has failed its trial."""
        return self._field is not None and not self._sound and not self._unknown

    def _is_blame_open(self) -> bool:
        """Whether it is still unknown if the fault is common."""
        if not self._may_be_common or self._seen >= _PLENTY_OF_RECORDS:
            return False
        if self._just_past_so_far() >= max(_PLAINLY_MANY, _PLAINLY_COMMON * self._seen):
            return False
        tried = len(self._sound) + len(self._unknown) + len(self._failing)
        is_enough = tried >= _ENOUGH_RECORDS or (tried >= _FEWEST and self._trials >= _ENOUGH_TRIALS)
        return bool(self._just_past) or not is_enough

    def _is_past(self, max_skipped: int | None) -> bool:
        """Whether a job with this limit may not skip the records that have been found."""
        values = [*(trigger.value for trigger in self._own), *self._failing.values()]
        if len(values) > most_skipped(self._batch.feed.length, max_skipped):
            return True
        is_class = is_too_large(self._failure.rule, self._failure.value)
        return max_skipped is None and is_class and values.count(self._failure.value) > MOST_WITH_ONE_VALUE

    def _untried(self) -> list[int]:
        tried = self._sound | self._unknown | self._failing.keys()
        return [record for record in self._suspects if record not in tried]

    def _just_past_so_far(self) -> int:
        return sum(self._rank[record] < self._seen for record in self._just_past)

    def _is_just_past(self, values: set[int]) -> bool:
        return any(is_just_past(value, self._failure.size) for value in values)


def _reach_of(failure: Failure) -> int | None:
    """The largest index that a larger table would have to take. Junk beside a near miss does not count."""
    if failure.size is None or not isinstance(failure.value, int) or failure.value < failure.size:
        return None
    largest = failure.size - 1 + (failure.excess or 0)
    return max(failure.value, largest) if is_just_past(largest, failure.size) else failure.value


def _is_common(count: int, among: int) -> bool:
    return count >= max(_FEWEST, _COMMON * among)
