"""Keep the witness's cost to a share of the run's time. A detector or a mixture of experts indexes all the time."""

from time import perf_counter

_RESERVE = 2.0  # seconds that may be spent at once, so that a short run or a busy stretch loses nothing


class TimeBudget:
    """The time that may still be spent. It grows by `share` of the time that passes."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._left = _RESERVE
        self._at = perf_counter()

    def has_time(self, now: float, more_than: float = 0.0) -> bool:
        self._left = min(self._left + (now - self._at) * self._share, _RESERVE)
        self._at = now
        return self._left > more_than

    def spend(self, seconds: float) -> None:
        self._left -= seconds
