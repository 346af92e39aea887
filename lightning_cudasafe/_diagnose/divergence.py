"""Whether training was already running away. Then the sample that overflows first is not to blame."""

import math
from statistics import median

from .._bundle.manifest import Manifest
from .._replay.trial import Outcome
from .._report.model import Divergence, as_value
from .._report.wording import number

DIVERGED = (
    "Lower the learning rate, or warm it up for longer. Clipping gradients helps where single steps are too large."
)

_GROWTH = {"loss": 50, "weights": 10}  # times their usual size
_RAISED = 2  # times the usual size: from here on it counts as growing
_FEWEST_STEPS = 2  # that must be raised and still finite, since one batch can cause a single jump
_WINDOW = 5  # steps, of which a median is taken
_POINTS = 40  # the most that a report shows


def find_divergence(manifest: Manifest, outcome: Outcome | None = None) -> Divergence | None:
    """Look for runaway growth in the run's losses, continued by a replay's, and then in the replay's weights."""
    rates = {step: rate for step, _, rate in manifest.history}
    losses = {step: float(loss) for step, loss, _ in manifest.history}
    if outcome is not None:
        losses = outcome.losses | losses
        rates = outcome.rates | rates
    for what, by_step in (("loss", losses), ("weights", outcome.weights if outcome else {})):
        steps = sorted(by_step)
        sizes = [by_step[step] for step in steps]
        start = _start_of_growth(sizes, _GROWTH[what])
        if start is not None:
            shown = [steps[at] for at in _places_to_show(sizes, start)]
            values = [as_value(by_step[step]) for step in shown]
            return Divergence(what, steps[start], shown, values, [rates.get(step) for step in shown])
    return None


def _places_to_show(sizes: list[float], start: int) -> range:
    """Return evenly spaced places, from a little before the growth began to the first size that is not finite."""
    end = next((at for at in range(start, len(sizes)) if not math.isfinite(sizes[at])), len(sizes))
    lead_in = max(end - start, _WINDOW) // 2
    places = range(len(sizes))[max(start - lead_in, 0) : end + 1]
    stride = math.ceil(len(places) / _POINTS)
    return places[::-stride][::-1]  # counted from the end, so that the last is always shown


def _start_of_growth(sizes: list[float], growth: float) -> int | None:
    """Return the place at which the sizes began to run away, or None if they did not.

    A loss that has fallen far and comes back to where it began is not running away, and nor is one below 0.
    """
    while sizes and not math.isfinite(sizes[-1]):
        sizes = sizes[:-1]
    finite = [size for size in sizes if math.isfinite(size)]
    if len(finite) <= _FEWEST_STEPS:
        return None
    usual = min(finite[0], *(median(finite[at : at + _WINDOW]) for at in range(len(finite))))
    level = max(usual, abs(finite[0]) / _RAISED)
    last = finite[-_FEWEST_STEPS:]
    if not level or median(last) < growth * level or min(last) < _RAISED * level:
        return None
    return 1 + max(at for at, size in enumerate(sizes) if size <= _RAISED * level)


def in_words(divergence: Divergence) -> str:
    finite = [value for value in divergence.values if not isinstance(value, str)]
    what = "loss" if divergence.growing == "loss" else "largest weight"
    first, last = (number(float(f"{value:.3g}")) for value in (finite[0], finite[-1]))
    return f"Training diverged: the {what} had been growing since step {divergence.since}, from {first} to {last}."
