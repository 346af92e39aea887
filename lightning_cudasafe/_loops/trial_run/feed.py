"""One pass of a loop over a loader, in which batches of our choice can be given and their outcomes told apart.

A loop may fetch several batches before it runs the first. The longest run of fetches with no op between them says how
many, and a trial's batch is given for long enough that no earlier one can still be on its way.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from torch.utils.data import DataLoader

from ..._data.chosen import batches_of, in_groups
from ..._data.dataset_sample import records_of
from ..._data.skip_list import stage_of
from ..._diagnose.bisect.records import Fed, Feeding, Seen
from ..._report.model import Step

_MOST_AHEAD = 256


@dataclass
class _Interval:
    """What the live check saw from one fetch to the next."""

    has_ops: bool = False
    seen: Seen | None = None


class FedPass:
    """Tracks the batches that the loop has been given, and what the live check has seen since."""

    def __init__(self, name: str, loader: DataLoader, epoch: int) -> None:
        self.name = name
        self.loader = loader
        self._epoch = epoch
        self.feeding: Feeding | None = None  # the trial under way
        self.has_ops = False
        self.ahead = 1  # batches that the loop may hold at once
        self._fetches_in_a_row = 1  # with no op between them
        self._interval: _Interval | None = None
        self._trial_intervals: list[_Interval] = []
        self._recent: deque[Fed] = deque(maxlen=_MOST_AHEAD)
        self._count = 0  # batches that were not trials
        self._since_fault = 0  # how many of those have come since a rule was broken
        self._sweep: Iterator[tuple[list[int], object]] | None = None
        self.total = 0  # records that a sweep covers
        self.swept = 0  # batches that it has given

    def note(self, seen: Seen | None) -> None:
        """Note an op that has a rule, with what it broke, if anything."""
        self.has_ops = True
        if self._interval is not None:
            self._interval.has_ops = True
            self._interval.seen = self._interval.seen or seen
        if seen is not None:
            self._since_fault = 0

    def begin_fetch(self) -> None:
        if self._interval is None or self._interval.has_ops:
            self._fetches_in_a_row = 0
        self._fetches_in_a_row += 1
        self.ahead = min(max(self.ahead, self._fetches_in_a_row), _MOST_AHEAD)
        self._interval = _Interval()

    @property
    def in_hand(self) -> list[Fed]:
        """The batches that the loop may be working on."""
        return list(self._recent)[-self.ahead :]

    @property
    def size(self) -> int:
        return max((len(each.indices) for each in self._recent), default=0)

    @property
    def passed(self) -> list[int]:
        """The records of a batch that the loop has finished with no rule broken."""
        return self._recent[-self.ahead - 1].indices if self.ahead < min(self._since_fault, len(self._recent)) else []

    def give(self, indices: list[int]) -> None:
        """Note that the loop gets a batch of these records, which is not a trial."""
        number = self.name.partition(" ")[2]
        step = Step(stage_of(self.name), self._epoch, self._count, int(number) if number.isdecimal() else 0, 0, 0)
        self._recent.append(Fed(step, indices))
        self._count += 1
        self._since_fault += 1

    def next_of_sweep(self, first: int) -> object:
        """Return the next batch of a sweep over every record, which begins at batch `first`.

        A loop's own pass may leave some records out, or end too soon.
        """
        if self._sweep is None:
            order, self.total = records_of(self.loader, left_out=())
            self._sweep = batches_of(self.loader, islice(in_groups(order, self.size), first, None))
            self.swept = first
            self._count = first
        indices, batch = next(self._sweep)
        self.swept += 1
        self.give(indices)
        return batch

    def next_of_trial(self, feeding: Feeding) -> object:
        if feeding != self.feeding:
            self.feeding = feeding
            self._trial_intervals = []
        assert self._interval is not None
        self._trial_intervals.append(self._interval)
        needs_worker = self.loader.num_workers and self.loader.worker_init_fn
        changes = {"num_workers": 1} if needs_worker else {"num_workers": 0, "prefetch_factor": None}
        _, batch = next(batches_of(self.loader, [list(feeding.indices)], **changes))
        return batch

    @property
    def _own_intervals(self) -> list[_Interval]:
        """The trial's intervals, without the first ones, in which the loop may still have run earlier batches."""
        return self._trial_intervals[self.ahead - 1 :]

    @property
    def has_outcome(self) -> bool:
        own = self._own_intervals
        return self.feeding is not None and len(own) >= self.ahead and any(each.has_ops for each in own)

    def end_trial(self) -> Seen | None:
        self.feeding = None
        return next((each.seen for each in self._own_intervals if each.seen), None)

    @property
    def has_failed(self) -> bool:
        return any(each.seen for each in self._own_intervals)
