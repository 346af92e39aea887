"""Count the records that break the same rule. One record cannot show whether it is a typo or a missing class."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, cycle, islice

from .._bundle.containers import is_within
from .._data.field_check import NOT_FINITE, kind_of
from .._data.screening import Screening
from .._ops.failure import Failure
from .._ops.layout import leaves_of
from .._ops.rules.fixes import MARKERS
from .._ops.table_fields import as_fields
from .._replay.trial import Outcome, Trial
from .._report.model import BatchField, Prevalence, Trigger, Value
from .._report.report import Report
from .._report.skip_limit import is_common
from .reproduce import shortest
from .samples import UNCOLLATED, Items
from .suspect import Suspect
from .trials import Stopped

SECONDS = 30  # at most, out of the diagnosis's time limit

_PURPOSE = "counting the records that do the same"
_SHARE_FOR_FIELDS = 0.5  # of the count's time
_MOST_LISTED = 1000
_MOST_OTHER_VALUES = 8
_TRIED_OF_A_KIND = 3  # records with a bad value; if none of them passes, the step does not mask such values
_MOST_FOUND_BY_TRIALS = 100  # each costs two trials, and by then the share is known
_MOST_UNANSWERED = 3  # records in a row that neither pass nor fail in the same way
_QUICK = 1  # seconds; after a trial that takes no longer, the next may have more batches
_MOST_BATCHES = 128  # in one trial
_OUTLIER = 10  # times the next smaller value


@dataclass(frozen=True)
class Count:
    """The records that were found to break the rule."""

    prevalence: Prevalence
    triggers: list[Trigger]
    needed_size: int | None  # of a table or a head that would take all their values
    is_common: bool
    other_values: Sequence[Value] = ()  # that records hold, and that the fix for the failure's value would leave


def count_records(
    failure: Failure, own: Sequence[int], screening: Screening, trier: "Trier | None" = None
) -> Count | None:
    """Count the records that fail, or return None if nothing could be learnt of them.

    `own` are the culprit's dataset indices. Without a `trier`, a value of the failure's own kind is enough.
    """
    in_field = screening.values or {}
    doubtful = _doubtful(failure, own, screening, trier)
    failing = {index: held for index, held in in_field.items() if index not in doubtful}
    sound = screening.cleared
    for index, outcome in trier.outcomes(list(doubtful)) if trier else ():
        sound += outcome.passed
        if outcome.failure and outcome.fails_like(failure):
            failing[index] = doubtful[index] or bad_values(outcome.failure)
    others = len(failing.keys() - set(own))
    for index in own:
        failing.setdefault(index, bad_values(failure) if len(own) == 1 else [])
    if not failing or (screening.values is None and not (sound or others) and doubtful):
        return None
    checked = screening.passed_in_the_run + sound + len(failing)
    checked = min(checked, screening.total or checked)  # a culprit that is random may also have been cleared
    prevalence = Prevalence(len(failing), checked, checked == screening.total)
    # The culprit was found by the crash, so only the others speak for the records that were not checked.
    expected = len(failing) + others / max(others + sound, 1) * ((screening.total or checked) - checked)
    unchecked = [] if trier else list(chain(*doubtful.values()))
    return count_of(failure, failing, prevalence, expected, screening.total, unchecked)


def count_of(
    failure: Failure,
    failing: dict[int, list[Value]],
    prevalence: Prevalence,
    expected: float,
    length: int | None,
    unchecked: Sequence[Value] = (),
) -> Count:
    """Sum up the `failing` records, which come with their bad values.

    `expected` estimates their number in the whole dataset, which has `length` records. `unchecked` are the bad values
    of records that no trial could test.
    """
    triggers = [Trigger(index, _chief(failing[index], failure)) for index in sorted(failing)]
    held = list(chain(*failing.values()))
    needed = needed_size(failure, held)
    others = [value for value in dict.fromkeys([*held, *unchecked]) if not _is_mended(value, failure, needed)]
    is_mismatch = is_common(failure.rule, [trigger.value for trigger in triggers], expected, length)
    return Count(prevalence, triggers[:_MOST_LISTED], needed, is_mismatch, others[:_MOST_OTHER_VALUES])


def _doubtful(
    failure: Failure, own: Sequence[int], screening: Screening, trier: "Trier | None"
) -> dict[int, list[Value]]:
    """Return the records of which only a trial can tell whether they fail, with any bad values that they hold.

    A bad value in the field is enough if records with that kind of value fail in trials. Where no trial answers, it
    must be of the failure's own kind, since the step may mask any other.
    """
    if screening.values is None:
        return {index: [] for index in screening.items.get("indices", ()) if index not in own}
    needed = needed_size(failure, list(chain(*screening.values.values())))
    seen = {kind_of(value, needed) for value in bad_values(failure)}
    if failure.is_nonfinite:  # the op may have got it as an integer
        seen.add(NOT_FINITE)
    by_kinds = defaultdict[frozenset[object], dict[int, list[Value]]](dict)
    for index, held in screening.values.items():
        if index not in own:
            by_kinds[frozenset(kind_of(value, needed) for value in held)][index] = held
    doubtful: dict[int, list[Value]] = {}
    for kinds, records in by_kinds.items():
        passes = trier.passes_with_any(list(records)) if trier else None
        if passes or (passes is None and kinds.isdisjoint(seen)):
            doubtful |= records
    return doubtful


def _is_mended(value: Value, failure: Failure, needed: int | None) -> bool:
    """Whether the change to the model that takes the failure's value takes this one too."""
    if failure.size is None or isinstance(value, str) or not isinstance(failure.value, int):
        return True
    if failure.value in MARKERS and failure.rule == "label_out_of_range":
        return value == failure.value
    return value < 0 if needed is None else 0 <= value < needed  # no size is needed for a negative value


def trace_table(suspect: Suspect) -> list[BatchField]:
    """Trace all that the step gives to the failing table, also in the calls that the run never reached."""
    batch = suspect.batch
    trials = suspect.case.trials
    own = suspect.holders[0]
    others = [leaf for path, leaf in leaves_of(batch.batch, batch.root).items() if path != own.path]
    is_the_only_one = own.mask.dim() < 2 and all(leaf.is_floating_point() for leaf in others)
    if is_the_only_one or not own.copied or batch.layout is None:
        return []
    trial = replace(suspect.trial, traced=frozenset([batch.info.serial]), follows=suspect.case.failure)
    trace = trials.run(trial, _PURPOSE, SECONDS / max(trials.seconds_left, SECONDS) * _SHARE_FOR_FIELDS).trace
    hits = [hit for hit in trace.hits if hit.copied and is_within(hit.path, batch.root)] if trace else []
    return as_fields((batch.layout.field_of(hit.path), hit.mask) for hit in hits)


def earlier_count(earlier: Report | None, report: Report) -> Count | None:
    """Return the count that was made while the dataset was at hand, if it is of the same fault."""
    if earlier is None or earlier.prevalence is None:
        return None
    if (earlier.module, earlier.rule, earlier.value) != (report.module, report.rule, report.value):
        return None
    is_mismatch = earlier.blame == "mismatch"
    return Count(earlier.prevalence, earlier.triggers, earlier.needed_size, is_mismatch, earlier.other_values)


def bad_values(failure: Failure) -> list[Value]:
    """Return the failure's first bad value, and its largest."""
    largest = [failure.size - 1 + failure.excess] if failure.size is not None and failure.excess else []
    return [*([] if failure.value is None else [failure.value]), *largest]


def needed_size(failure: Failure, values: Sequence[Value] = ()) -> int | None:
    """Return the size of a table or a head that takes these values, or None if a larger one would not help.

    A value far above the others is left out, since no table would be made for it.
    """
    if failure.size is None or not isinstance(failure.value, int) or failure.value < failure.size:
        return None
    largest = failure.value
    for index in sorted(int(each) for each in {*bad_values(failure), *values} if not isinstance(each, str)):
        if largest < index <= largest * (2 if index in MARKERS else _OUTLIER):
            largest = index
    return largest + 1


def _chief(values: list[Value], failure: Failure) -> Value | None:
    """Choose the value that stands for a record which holds several."""
    return failure.value if failure.value in values else next(iter(values), None)


class Trier:
    """Tries records in the suspect batch's place, until its time is up."""

    def __init__(self, suspect: Suspect, records: Items, deadline: float) -> None:
        self._suspect = suspect
        self._records = records
        self._deadline = deadline
        self._failure = suspect.case.failure
        self._places = {index: place for place, index in enumerate(records.indices)}
        self._batch_size = len(suspect.batch.feed.indices or ()) if records.items else 1
        # A record that spoils a later step needs that step too, so such trials cannot be strung together.
        self._most_batches = _MOST_BATCHES if suspect.batch.info.serial == self._failure.serial else 1

    def passes_with_any(self, indices: list[int]) -> bool | None:
        """Whether one of the first few records passes, or None if no trial gave an answer."""
        answer = None
        with suppress(Stopped):
            for index in [index for index in indices if index in self._places][:_TRIED_OF_A_KIND]:
                outcome = self._try([[index]])
                if outcome.passed:
                    return True
                if outcome.failure:
                    answer = False
        return answer

    def outcomes(self, indices: list[int]) -> Iterator[tuple[int, Outcome]]:
        """Yield records with their outcomes, for as many as it is worth trying.

        They are tried in batches, and those of a batch that does not pass are tried one by one.
        """
        at_hand = [index for index in indices if index in self._places]
        groups = deque(at_hand[at : at + self._batch_size] for at in range(0, len(at_hand), self._batch_size))
        length = min(4, self._most_batches)
        found = 0
        unanswered = 0
        with suppress(Stopped):
            while groups and found < _MOST_FOUND_BY_TRIALS and unanswered < _MOST_UNANSWERED:
                tried = list(islice(groups, length))
                outcome = self._try(tried)
                before_the_failure = outcome.further_batches if outcome.failure else 0
                sound = len(tried) if outcome.passed else before_the_failure
                yield from ((index, Outcome()) for _ in range(sound) for index in groups.popleft())
                length = min(length * 4, self._most_batches) if outcome.seconds < _QUICK else length
                if outcome.trial_error and len(tried) > 1:  # it is not known which of them that was due to
                    length = self._most_batches = 1
                    continue
                if outcome.passed or (sound and self._failure.is_nonfinite):  # an earlier one may have left the NaN
                    continue
                group = groups.popleft()
                if len(group) > 1:
                    groups.extendleft([index] for index in reversed(group))
                else:
                    if self._suspect.may_be_a_total:  # its copies that filled the batch have added to it
                        outcome = self._try([group], size=1)
                    yield group[0], outcome
                    found += outcome.fails_like(self._failure)
                    unanswered = 0 if outcome.passed or outcome.fails_like(self._failure) else unanswered + 1

    def _try(self, groups: list[list[int]], size: int | None = None) -> Outcome:
        """Run a trial with a batch of each group in turn, up to the first that fails."""
        left = self._deadline - time.monotonic()
        trials = self._suspect.case.trials
        if left <= 0:
            raise Stopped
        batches = [self._collated(group, size or self._batch_size) for group in groups]
        first, *further = batches
        if any(batch is None for batch in batches):
            return UNCOLLATED
        trial = replace(self._trial.with_batch(self._suspect.batch.info.serial, first), further_batches=further)
        return trials.run(trial, _PURPOSE, share_of_time=min(left / max(trials.seconds_left, left), 1))

    def _collated(self, group: list[int], size: int) -> object:
        """Collate these records, repeated to fill the batch, since the step may rely on its size."""
        places = [self._places[index] for index in islice(cycle(group), size)]
        items = self._records.items
        return self._records.collated([items[at] for at in places]) if items else self._records.alone[places[0]]

    @cached_property
    def _trial(self) -> Trial:
        """The trial to use. It lacks the steps before the failing one, unless the failure needs them."""
        suspect = self._suspect
        is_in_failing_step = suspect.batch.info.serial == self._failure.serial
        return shortest(suspect.case.trials, suspect.trial, self._failure) if is_in_failing_step else suspect.trial
