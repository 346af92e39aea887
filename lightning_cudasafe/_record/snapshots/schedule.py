"""When the next snapshot is due: every so many steps, or so that snapshots cost half a percent of the time."""

import math
import time

_TIME_PER_COST = 200
_TIME_TO_NEXT_LOOK = 10  # seconds
_SETTLING = 2  # training steps, after which the ranks keep pace


class ByClock:
    """For one process, which can go by what its snapshots really cost."""

    def __init__(self) -> None:
        self._due = -math.inf

    def begin_step(self, stage: str) -> None:
        pass

    def is_due(self, serial: int) -> bool:
        return time.monotonic() >= self._due

    def taken(self, serial: int, measured: float, estimated: float) -> None:
        """The costs are in seconds. The estimate is the same on every rank."""
        self._due = time.monotonic() + measured * _TIME_PER_COST

    def charge(self, seconds: float) -> None:
        self._due += seconds * _TIME_PER_COST

    def postpone(self, serial: int) -> None:
        self._due = time.monotonic() + _TIME_TO_NEXT_LOOK

    def missed(self) -> None:
        """One was due while the last was still under way."""

    def hurry(self) -> None:
        """The last one did not stand."""
        self._due = -math.inf


class ByCount(ByClock):
    """For `anchor_every`. Ranks keep to its multiples, or one late snapshot would put them out of step for good."""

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
        self._due = serial + self._every - serial % self._every * self._keeps_to_multiples


class OnGrid(ByClock):
    """For many ranks, which all wait for one that stalls. They must pick the same steps without a collective.

    The interval is a power of two, from the mean time of a step and the estimated cost, which the ranks have in
    common. Should two round it differently, one's steps are still among the other's, and the next may agree again.
    """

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
        largest_interval = self._steps & -self._steps  # of those that have a snapshot here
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
