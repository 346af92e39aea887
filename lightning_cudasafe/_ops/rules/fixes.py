"""The usual fix for each broken rule. The advice for an index or a label depends on the evidence."""

from ..ops import is_embedding

DEFAULT_IGNORE_INDEX = -100
MARKERS = (255, -1, DEFAULT_IGNORE_INDEX)  # labels that usually mean "unlabelled"

OFFSETS = "Offsets must be running totals of the group lengths, in order. Check how they are built."
GROUP_SIZES = "On this GPU each group must start on a 16-byte boundary. Pad the groups to that multiple."
CTC = "A label lies outside the alphabet. Give the output layer one unit for each symbol, plus the blank."
NO_MASS = "Nothing is left to draw from. Give the row a fallback, or mask logits before the softmax rather than after."
MASKED_SCATTER = "Each masked position needs a source element. Check that placeholders and features are equally many."
REPEATS = "A count is negative, often a difference of positions that are out of order."
OUTPUT_SIZE = "Pass the sum of the repeats as output_size, or leave it out."
UNPOOL = "These indices come from a larger input. Pass the size before pooling as output_size."
ASSERTION = "The code's own assertion failed. See what the source line requires."
RATE = "A Poisson rate cannot be negative. If the model predicts it, pass it through softplus."
BINCOUNT = (
    "Negative values cannot be counted. If they mark unlabelled rows, drop those, or set the metric's ignore_index."
)
KERNEL = "The kernel trusts its inputs. Check them before the call."
BCE_INPUT = "The input must be a probability. For logits, use binary_cross_entropy_with_logits."
PROBABILITY = "Probabilities must lie in 0..1. Check how they are computed; logits need a sigmoid."
WEIGHT = "Sampling weights cannot be negative. If they are logits, apply softmax first."
NONFINITE = "A NaN or infinity has reached this op. Look for its origin: the data, a division, a log or an overflow."

_DIVISION = "Keep the divisor away from 0: clamp it or add a small epsilon, or leave out the elements where it is 0."
_LOGARITHM = "A logarithm needs a positive input. Clamp it to a small minimum, or use log_softmax or logsigmoid."
_ROOT = "A root needs an input that is not negative. Clamp it to a small positive minimum."
_ARC = "The input must lie in -1..1, and rounding can take it outside. Clamp it to just within that range."
_MASKED_ROW = "Leave at least one position of each row unmasked, or mask with a large finite number in place of -inf."
_TOO_FEW = "There were too few elements to average. Skip this term for such a batch, or divide a sum by at least 1."

# By the op in which a NaN or an infinity arose without an overflow.
UNDEFINED = {
    **dict.fromkeys(("div", "reciprocal"), _DIVISION),
    **dict.fromkeys(("log", "log2", "log10"), _LOGARITHM),
    "log1p": "The input of log1p must be above -1. Replace any marker for missing values, or clamp the input.",
    **dict.fromkeys(("sqrt", "rsqrt"), _ROOT),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _ARC),
    **dict.fromkeys(("softmax", "log_softmax"), _MASKED_ROW),
    **dict.fromkeys(("mean", "std", "var", "nll_loss"), _TOO_FEW),
}


def too_small(rule: str, op: str | None) -> tuple[str, str]:
    """Return the words for what a label or an index picks from, and for the unit of its size."""
    if rule == "label_out_of_range":
        return "the head", "outputs"
    if is_embedding(op):
        return "the embedding table", "rows"
    if "one_hot" in str(op):
        return "one_hot", "classes"
    return "the indexed tensor", "entries"


def out_of_range(rule: str, op: str, value: int, size: int, needed: int, *, can_ignore: bool) -> str:
    """Advise on a bad index or label when only this batch is known. Its values would fit the size `needed`."""
    otherwise = "If not, correct the data or the code that computes it."
    if rule == "label_out_of_range" and value in MARKERS and can_ignore:
        return f"{value} usually means 'unlabelled'. If so, pass ignore_index={value} to the loss. {otherwise}"
    if value < 0:
        return f"If {value} marks padding or a missing value, map it to a valid one and mask the result."
    target, unit = too_small(rule, op)
    return f"If such values are real, {target} needs {needed} {unit} or more, and has {size}. {otherwise}"


def bce_target(value: float) -> str:
    if value in (-1, DEFAULT_IGNORE_INDEX):
        return f"Targets must lie in 0..1. If {value:g} means 'ignore', drop those elements before the loss, not after."
    if value == 255:
        return "Targets must lie in 0..1. If this is a mask of 0 and 255, divide it; if 255 means 'ignore', drop those."
    return "Targets must lie in 0..1. Scale them, or leave out the elements that are not targets."
