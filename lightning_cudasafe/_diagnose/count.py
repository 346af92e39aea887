"""Count the records that break the same rule. One record cannot show whether it is a typo or a missing class."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

from .._data.screening import Screening
from .._replay.trial import Outcome
from .._replay.trouble import Obstacle, Trouble
from .._report.model import Prevalence, Trigger, Value
from .._report.report import Report
from .._report.skip_limit import is_common
from .._trace.failure import Failure
from .._trace.layout import leaves_of
from .._trace.rules.fixes import MARKERS
from .samples import Items
from .suspect import Suspect
from .trials import Stopped

SECONDS = 30  # at most, out of the diagnosis's time limit

_MOST_LISTED = 1000
_TRIED_OF_A_KIND = 3  # records with a bad value; if none of them passes, the step does not mask such values
_MOST_FOUND_BY_TRIALS = 32  # each costs several, and by then the share is known
_MOST_UNANSWERED = 3
_QUICK = 0.5  # seconds; after a trial that takes no longer, the next may have more records
_GROWTH = 4
_OUTLIER = 10  # times the next smaller value


@dataclass(frozen=True)
class Count:
    """The records that were found to break the rule."""

    prevalence: Prevalence
    triggers: list[Trigger]
    needed_size: int | None  # of a table or a head that would take all their values
    is_common: bool


def count_records(
    failure: Failure, own: Sequence[int], screening: Screening, trier: "Trier | None" = None
) -> Count | None:
    """`own` are the culprit's dataset indices. Without a `trier`, a bad value in the field is enough."""
    failing = dict(screening.values or {})
    if screening.values is None:
        untried = list(screening.items.get("indices", ()))
    else:
        untried = trier.maybe_masked({i: values for i, values in failing.items() if i not in own}) if trier else []
    for index in untried:
        failing.pop(index, None)
    untried = [index for index in untried if index not in own]
    sound = screening.cleared
    for index, outcome in trier.outcomes(untried) if trier else ():
        sound += outcome.passed
        if outcome.failure and outcome.fails_like(failure):
            failing[index] = (screening.values or {}).get(index) or bad_values(outcome.failure)
    others = len(failing.keys() - set(own))
    for index in own:
        failing.setdefault(index, bad_values(failure) if len(own) == 1 else [])
    if not failing or (screening.values is None and not (sound or others) and untried):
        return None
    checked = screening.passed_in_the_run + sound + len(failing)
    checked = min(checked, screening.total or checked)  # a culprit that is random may also have been cleared
    prevalence = Prevalence(len(failing), checked, checked == screening.total)
    # The culprit was found by the crash, so only the others speak for the records that were not checked.
    expected = len(failing) + others / max(others + sound, 1) * ((screening.total or checked) - checked)
    triggers = [Trigger(index, _chief(failing[index], failure)) for index in sorted(failing)]
    values = [trigger.value for trigger in triggers]
    return Count(
        prevalence,
        triggers[:_MOST_LISTED],
        needed_size(failure, [value for each in failing.values() for value in each]),
        is_common(failure.rule, values, expected, screening.total),
    )


def earlier_count(earlier: Report | None, report: Report) -> Count | None:
    """The one that was made while the dataset was at hand, if it is of the same fault."""
    if earlier is None or earlier.prevalence is None:
        return None
    if (earlier.module, earlier.rule, earlier.value) != (report.module, report.rule, report.value):
        return None
    return Count(earlier.prevalence, earlier.triggers, earlier.needed_size, earlier.blame == "mismatch")


def bad_values(failure: Failure) -> list[Value]:
    """The first, and the largest."""
    largest = [failure.size - 1 + failure.excess] if failure.size is not None and failure.excess else []
    return [*([] if failure.value is None else [failure.value]), *largest]


def needed_size(failure: Failure, values: Sequence[Value] = ()) -> int | None:
    """None unless a larger table or head would take the failure's value. No table is made for another's outlier."""
    if failure.size is None or not isinstance(failure.value, int) or failure.value < failure.size:
        return None
    largest = failure.value
    for index in sorted(int(each) for each in {*bad_values(failure), *values} if not isinstance(each, str)):
        if largest < index <= largest * (2 if index in MARKERS else _OUTLIER):
            largest = index
    return largest + 1


def _chief(values: list[Value], failure: Failure) -> Value | None:
    """The one that stands for a record which holds several."""
    return failure.value if failure.value in values else next(iter(values), None)


class Trier:
    """Tries records in the suspect batch's place, until its time is up."""

    def __init__(self, suspect: Suspect, records: Items, deadline: float) -> None:
        self._suspect, self._records, self._deadline = suspect, records, deadline
        self._places = {index: place for place, index in enumerate(records.indices)}
        self._batch_size = len(suspect.batch.feed.indices or ()) if records.items else 1
        self._may_widen = bool(records.items)

    def maybe_masked(self, values: dict[int, list[Value]]) -> list[int]:
        """The records that need trials of their own, because one with the same kind of bad value has passed."""
        kinds = defaultdict(list)
        for index, held in values.items():
            first = held[0]
            kinds[first if isinstance(first, str) or first < 0 or first in MARKERS else "too large"].append(index)
        untried = []
        with suppress(Stopped):
            for indices in kinds.values():
                at_hand = [index for index in indices if index in self._places]
                if any(self._try([index]).passed for index in at_hand[:_TRIED_OF_A_KIND]):
                    untried += indices
        return untried

    def outcomes(self, indices: list[int]) -> Iterator[tuple[int, Outcome]]:
        """In their order, for as many as it is worth trying."""
        waiting = (index for index in indices if index in self._places)
        width, found, unanswered = self._batch_size, 0, 0
        with suppress(Stopped):
            while group := list(islice(waiting, width)):
                outcome = self._try(group)
                for index, own in self._by_halving(group, outcome):
                    yield index, own
                    is_found = own.fails_like(self._suspect.case.failure)
                    found += is_found
                    unanswered = 0 if own.passed or is_found else unanswered + 1
                    if found >= _MOST_FOUND_BY_TRIALS or unanswered >= _MOST_UNANSWERED:
                        return
                is_easy = outcome.passed and outcome.seconds < _QUICK and self._may_widen
                width = width * _GROWTH if is_easy else max(width // _GROWTH, self._batch_size)

    def _by_halving(self, group: list[int], outcome: Outcome | None) -> Iterator[tuple[int, Outcome]]:
        """An `outcome` of None stands for a failure that needs no trial: the other half of the group has passed."""
        if len(group) == 1:
            outcome = outcome or self._try(group)
            if outcome.failure and self._suspect.may_be_a_total:  # its copies that filled the batch have added to it
                outcome = self._try(group, size=1)
            yield group[0], outcome
        elif outcome and outcome.passed:
            yield from ((index, outcome) for index in group)
        else:
            first, second = group[: len(group) // 2], group[len(group) // 2 :]
            of_first = self._try(first)
            yield from self._by_halving(first, of_first)
            must_fail = of_first.passed and len(group) <= self._batch_size
            yield from self._by_halving(second, None if must_fail else self._try(second))

    def _try(self, group: list[int], size: int | None = None) -> Outcome:
        """They are repeated to fill the batch, whose size the step may rely on."""
        left, trials = self._deadline - time.monotonic(), self._suspect.case.trials
        if left <= 0:
            raise Stopped
        items, is_wide = self._records.items, len(group) > self._batch_size
        places = list(islice(cycle(self._places[index] for index in group), size or max(self._batch_size, len(group))))
        batch = self._records.collated([items[at] for at in places]) if items else self._records.alone[places[0]]
        is_cut_short = is_wide and not any(len(group) in leaf.shape for leaf in leaves_of(batch).values())
        if batch is None or is_cut_short or (is_wide and not self._may_widen):
            outcome = Outcome(trouble=Trouble(Obstacle.OTHER, "the items could not be collated"))
        else:
            share = min(left / max(trials.seconds_left, left), 1)
            outcome = self._suspect.run(batch, "counting the records that do the same", share)
        if is_wide and not (outcome.passed or outcome.fails_like(self._suspect.case.failure)):
            self._may_widen = False
        return outcome
