"""When the next snapshot is due: every so many steps, or so that snapshots cost half a percent of the time."""

import math
import time

_TIME_PER_COST = 200
_TIME_TO_NEXT_LOOK = 10  # seconds
_SETTLING = 2  # training steps, after which the ranks keep pace


class ByClock:
    """The schedule of a single process, which can go by what its snapshots really cost."""

    def __init__(self) -> None:
        self._due = -math.inf

    @property
    def quiet_until(self) -> float:
        """The time before which the schedule need not be asked, as `time.monotonic` gives it."""
        return self._due

    def begin_step(self, stage: str) -> None:
        pass

    def is_due(self, serial: int) -> bool:
        return time.monotonic() >= self._due

    def taken(self, serial: int, measured: float, estimated: float) -> None:
        """Note that a snapshot was taken, and its cost in seconds. The estimate is the same on every rank."""
        self._due = time.monotonic() + measured * _TIME_PER_COST

    def charge(self, seconds: float) -> None:
        """Add to the cost of the last snapshot."""
        self._due += seconds * _TIME_PER_COST

    def postpone(self, serial: int) -> None:
        self._due = time.monotonic() + _TIME_TO_NEXT_LOOK

    def missed(self) -> None:
        """Note that a snapshot was due while the last was still under way."""

    def hurry(self) -> None:
        """Make a snapshot due at once, because the last one had to be dropped."""
        self._due = -math.inf


class ByCount(ByClock):
    """The schedule for `anchor_every`.

    Several ranks keep to its multiples, or one late snapshot would put them out of step for good.
    """

    quiet_until = -math.inf

    def __init__(self, every: int, keeps_to_multiples: bool) -> None:
        self._every = every
        self._due = 0
        self._keeps_to_multiples = keeps_to_multiples

    def is_due(self, serial: int) -> bool:
        return serial >= self._due

    def taken(self, serial: int, measured: float, estimated: float) -> None:
        self.postpone(serial)

    def charge(self, seconds: float) -> None:
        pass

    def postpone(self, serial: int) -> None:
        self._due = serial + self._every
        if self._keeps_to_multiples:
            self._due -= serial % self._every


class OnGrid(ByClock):
    """The schedule of many ranks. All wait for one that stalls, so they must pick the same steps, with no collective.

    The interval is a power of two, from the mean time of a step and the estimated cost, which the ranks have in
    common. Should two round it differently, one's steps are still among the other's, and the next may agree again.
    """

    quiet_until = -math.inf

    def __init__(self) -> None:
        self._steps = -1
        self._began = 0.0
        self._cost = 0.0
        self._is_wanted = False

    def begin_step(self, stage: str) -> None:
        if stage != "train":  # ranks may differ in their number of other steps
            return
        self._steps += 1
        if self._steps <= _SETTLING:
            self._began = time.monotonic()
            return
        step_time = (time.monotonic() - self._began) / (self._steps - _SETTLING)
        largest_interval = self._steps & -self._steps  # the largest power of two that divides the count
        self._is_wanted |= largest_interval * step_time >= self._cost * _TIME_PER_COST

    def is_due(self, serial: int) -> bool:
        return self._is_wanted

    def taken(self, serial: int, measured: float, estimated: float) -> None:
        self._cost = estimated
        self._is_wanted = False

    def charge(self, seconds: float) -> None:
        pass

    def postpone(self, serial: int) -> None:
        self.missed()

    def missed(self) -> None:
        self._is_wanted = False

    def hurry(self) -> None:
        pass


def schedule(every: int | None, world_size: int) -> ByClock:
    if every is not None:
        return ByCount(every, keeps_to_multiples=world_size > 1)
    return OnGrid() if world_size > 1 else ByClock()
