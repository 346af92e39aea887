"""Pickle the fullest snapshot that can be made and fits. Once degraded, snapshots stay so, and one warning says it."""

from collections.abc import Callable

from ..._bundle.pickling import Pickled
from ..._report.announce import warn
from ..._report.wording import listed
from ..._util.device import Device
from ..._util.errors import headline
from ..loop import LoopState
from ..memory_budget import MemoryBudget
from .state import StatePickler

_BULK_DIVISOR = 16  # an attribute is bulky if it takes more than this fraction of the snapshots' budget
_DEGRADED = {
    "no_optimizer_state": "snapshots will hold no optimizer state",
    "no_weights": "snapshots will hold the model's structure but not its weights",
}


class DegradingPickler:
    """Pickles snapshots, and remembers in `contents` how much of the state they still hold."""

    def __init__(self, loop: LoopState, budget: MemoryBudget) -> None:
        self._pickler = StatePickler(loop)
        self._device = Device(loop.device)
        self._budget = budget
        self.contents = "full" if loop.sharded is None else "sharded"

    def pickle(self, fits: Callable[[Pickled], bool], *, must_fit: bool) -> Pickled:
        """Leave out more and more until the snapshot fits: large attributes, optimizer state, and then weights."""
        before = self.contents
        pickled = self._pickle_or_lose_module()
        bulk = [] if fits(pickled) else self._pickler.leave_out_bulk(self._budget.snapshots // _BULK_DIVISOR)
        if bulk:
            warn(f"To stay within its memory budget, snapshots will not hold the module's {listed(bulk)}.")
            pickled = self._pickle_or_lose_module()
        for fuller, lesser in (("full", "no_optimizer_state"), ("no_optimizer_state", "no_weights")):
            if self.contents == fuller and not fits(pickled):
                self.contents = lesser
                pickled = self._pickler.pickle(lesser)
        if (must_fit or self._budget.is_squeezed) and not fits(pickled):
            raise MemoryError(f"a snapshot would take {pickled.nbytes >> 20} MiB, past the memory budget")
        if self.contents != before and self.contents in _DEGRADED:
            warn(f"To stay within its memory budget, {_DEGRADED[self.contents]}. {self._budget.remedy}")
        return pickled

    def _pickle_or_lose_module(self) -> Pickled:
        try:
            pickled = self._pickler.pickle(self.contents)
            if not pickled.lost_modules:
                return pickled
            reason = f"{pickled.lost_modules[0]} refuses to be pickled"
        except Exception as error:  # pickling runs the user's code
            if self._device.sticky_error(patience=0):
                raise
            reason = headline(error)
        warn(
            f"The model cannot be saved ({reason}). A bundle will hold the batches and weights, "
            "and replaying it will need a freshly built model: replay(path, model=...)."
        )
        self.contents = "no_module"
        return self._pickler.pickle(self.contents)
