"""Search a failing batch for its guilty records, where trials can only be had from the script's own loop.

The loop asks for a batch, and cannot be called. So the search raises `Needs` for a trial whose outcome it lacks, and is
run again from the start once that is known. Its state is plain data, and outlives a script that ends too soon.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, NamedTuple

from ..._ops.failure import Failure
from ..._report.model import Record, Step
from ..._report.report import Report
from ..._report.skip_limit import ALWAYS_ALLOWED
from ..conclusion import CheckResult, failed, passed
from ..search import all_causes

STATE = "search.pickle"  # in the scratch folder

_REPEATS = 3  # of a record's failure, before it is believed
_MODEL_AT_FAULT = "The model is at fault, not a record: a batch that passed fails now."


class Feeding(NamedTuple):
    """One trial: a batch of these records."""

    indices: tuple[int, ...]
    repeat: int = 0


class Needs(Exception):
    """The search cannot go on without this trial."""

    def __init__(self, feeding: Feeding) -> None:
        self.feeding = feeding


class Seen(NamedTuple):
    """A rule that the live check saw broken."""

    report: Report
    failure: Failure


class Fed(NamedTuple):
    """A batch that the loop was given."""

    step: Step
    indices: list[int]


@dataclass
class FailingBatches:
    """The latest batches of one loader when a rule was broken. There are several if the loop fetches ahead."""

    loader: str | None
    batches: list[Fed]
    replacements: list[int]  # records of a batch that passed
    seen: Seen | None
    known: frozenset[int] = frozenset()  # records that were already proved
    outcomes: dict[Feeding, Seen | None] = field(default_factory=dict)
    fatal: set[Feeding] = field(default_factory=set)  # the script died of these in some other way


@dataclass
class RecordSearch:
    """The state of the whole search, which each run of the script hands on to the next."""

    find_all: bool
    enough: int | None = None  # with `find_all`, it ends once it has proved more records than a job may skip
    most_trials: int | None = None
    failures: list[FailingBatches] = field(default_factory=list)
    is_given: bool = False  # the first failure is from an earlier run
    batches_swept: dict[str, int] = field(default_factory=dict)  # by loader
    totals: dict[str, int] = field(default_factory=dict)  # of the loaders whose sweeps have ended
    marks: dict[str, dict[str, Any]] = field(default_factory=dict)
    records: dict[tuple[str, int], Record] = field(default_factory=dict)
    under_way: Feeding | None = None
    has_seen_a_loop: bool = False
    is_over: bool = False

    @property
    def trials(self) -> int:
        return sum(len(each.outcomes) for each in self.failures)

    @property
    def is_out_of_trials(self) -> bool:
        return self.most_trials is not None and self.trials >= self.most_trials


class Answer(NamedTuple):
    """What the search in one FailingBatches has found."""

    result: CheckResult
    guilty: dict[int, Seen]  # by dataset index


def search(failing: FailingBatches) -> Answer:
    """Return the records that make these batches fail. Raises Needs for the first trial whose outcome is not known."""
    size = max((len(batch.indices) for batch in failing.batches), default=0)
    replacements = [
        index for index in failing.replacements if all(index not in batch.indices for batch in failing.batches)
    ]

    def outcome(indices: list[int], repeat: int = 0) -> Seen | None:
        feeding = Feeding(tuple(indices), repeat)
        if feeding not in failing.outcomes:
            raise Needs(feeding)
        return failing.outcomes[feeding]

    def among_replacements(records: list[int], repeat: int = 0) -> Seen | None:
        """Try the records in a batch that is filled up with sound ones.

        They go last, where an index into the batch's own nodes or tokens has nothing behind it.
        """
        filling = islice(cycle(replacements or records), size - len(records))
        return outcome([*filling, *records], repeat)

    def fails_alone(index: int) -> Seen | None:
        """Try the record in a batch of its own, or beside one other if that is fatal, as it is under batch norm."""
        alone = outcome([index])
        if Feeding((index,)) not in failing.fatal:
            return alone
        companion = replacements[0] if replacements else index
        return outcome([companion, index])

    if not size:
        lack = "has no dataset indices" if failing.loader else "is not from a DataLoader in the main thread"
        return Answer(failed(None, f"The batch {lack}, so no record can be tried."), {})
    if replacements and among_replacements([]):
        return Answer(failed("model", _MODEL_AT_FAULT), {})
    groups = [[i for i in dict.fromkeys(batch.indices) if i not in failing.known] for batch in failing.batches]
    causes = [cause for group in groups for cause in _causes(group, among_replacements)]
    singles = list(dict.fromkeys(cause[0] for cause in causes if len(cause) == 1))
    steady = [index for index in singles if all(among_replacements([index], repeat) for repeat in range(_REPEATS))]
    guilty = list(filter(fails_alone, steady))  # a record that only added to a total passes alone
    if replacements and among_replacements([], repeat=1):
        return Answer(failed("model", _MODEL_AT_FAULT), {})
    if not causes or len(steady) < len(singles):
        return Answer(failed(None, "The same records both fail and pass, so nobody is accused."), {})
    if not guilty:
        return Answer(failed("batch", "No one sample is the cause: they fail together, so none is accused."), {})
    if all(seen for feeding, seen in failing.outcomes.items() if feeding not in failing.fatal):
        reason = "Every record fails, and no batch has passed, so none is singled out."
        return Answer(failed("mismatch" if len(guilty) > ALWAYS_ALLOWED else None, reason), {})
    reason = "Fed to the script among sound records, each of these fails every time, and the others pass."
    alone = {index: among_replacements([index]) for index in guilty}
    return Answer(passed(reason), {index: seen for index, seen in alone.items() if seen})


def _causes(group: list[int], fails: Callable[[list[int]], Seen | None]) -> list[list[int]]:
    """Return the minimal failing subsets. It searches by place, so that records keep the order in which they failed."""
    causes = all_causes(range(len(group)), lambda places: bool(fails([group[at] for at in places])))
    return [[group[at] for at in cause] for cause in causes]
