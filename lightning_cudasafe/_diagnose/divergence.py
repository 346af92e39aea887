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
_FEWEST_STEPS = 2  # raised and still finite; a single jump is one batch's doing
_WINDOW = 5
_POINTS = 40


def find_divergence(manifest: Manifest, outcome: Outcome | None = None) -> Divergence | None:
    """From the run's own losses, continued by a replay's, or else from the size of the replay's weights."""
    rates = {step: rate for step, _, rate in manifest.history}
    losses = {step: float(loss) for step, loss, _ in manifest.history}
    if outcome is not None:
        losses = outcome.losses | losses
        rates = outcome.rates | rates
    for what, sizes in (("loss", losses), ("weights", outcome.weights if outcome else {})):
        steps = sorted(sizes)
        if (start := _start_of_growth([sizes[step] for step in steps], _GROWTH[what])) is not None:
            broken = next((at for at in range(start, len(steps)) if not math.isfinite(sizes[steps[at]])), len(steps))
            shown = steps[max(start - max(broken - start, _WINDOW) // 2, 0) : broken + 1]
            shown = shown[:: -math.ceil(len(shown) / _POINTS)][::-1]
            values = [as_value(sizes[step]) for step in shown]
            return Divergence(what, steps[start], shown, values, [rates.get(step) for step in shown])
    return None


def _start_of_growth(sizes: list[float], growth: float) -> int | None:
    """A loss that has fallen far and comes back to where it began is not running away, and nor is one below 0."""
    while sizes and not math.isfinite(sizes[-1]):
        sizes = sizes[:-1]
    finite = [size for size in sizes if math.isfinite(size)]
    if len(finite) <= _FEWEST_STEPS:
        return None
    usual = min(finite[0], *(median(finite[at : at + _WINDOW]) for at in range(len(finite))))
    level = max(usual, abs(finite[0]) / _RAISED)
    if not level or median(finite[-_FEWEST_STEPS:]) < growth * level or min(finite[-_FEWEST_STEPS:]) < _RAISED * level:
        return None
    return 1 + max(at for at, size in enumerate(sizes) if size <= _RAISED * level)


def in_words(divergence: Divergence) -> str:
    finite = [value for value in divergence.values if not isinstance(value, str)]
    what = "loss" if divergence.growing == "loss" else "largest weight"
    span = f"from {number(float(f'{finite[0]:.3g}'))} to {number(float(f'{finite[-1]:.3g}'))}"
    return f"Training diverged: the {what} had been growing since step {divergence.since}, {span}."
