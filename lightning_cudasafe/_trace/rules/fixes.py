"""The likely fix for each broken rule, in plain words."""

import math

_MARKERS = (255, -1, -100)
_CAST_NAN = (-(2**63), 2**63 - 1, -(2**31), 2**31 - 1)

NONFINITE = "Stop the NaN or infinity where it arises: guard that op with an epsilon or a clamp, or clean the data."
OFFSETS = "Offsets must be running totals of the group lengths, in order. Check how they are built."
GROUP_SIZES = "On this GPU each group must start on a 16-byte boundary. Pad the groups to that multiple."
CTC = "A label lies outside the alphabet. Give the output layer one unit for each symbol, plus the blank."
NO_MASS = "Nothing is left to draw from. Give the row a fallback, or mask logits before the softmax rather than after."
MASKED_SCATTER = "Each masked position needs a source element. Check that placeholders and features are equally many."
REPEATS = "A count is negative, often a difference of positions that are out of order. Correct or clamp it."
OUTPUT_SIZE = "Pass the sum of the repeats as output_size, or leave it out."
UNPOOL = "These indices come from a larger input. Pass the size before pooling as output_size."
ASSERTION = "The code's own assertion failed. See what the source line requires."
RATE = "A Poisson rate cannot be negative. Clamp it at 0, or pass it through softplus."
BINCOUNT = (
    "Negative values cannot be counted. If they mark unlabelled rows, drop those, or set the metric's ignore_index."
)
KERNEL = "The kernel trusts its inputs. Check or clamp them before the call."


def unless_nonfinite(value: float, fix: str) -> str:
    return fix if math.isfinite(value) and value not in _CAST_NAN else NONFINITE


def index(value: int, size: int) -> str:
    if value == size:
        return "The index is one past the end. Look for rounding up or an inclusive bound, or clamp it."
    if value < 0:
        return unless_nonfinite(value, "The index is negative. If it marks padding, mask it out before indexing.")
    return unless_nonfinite(value, "Correct or clamp the index, or make the indexed tensor larger.")


def token(value: int, size: int) -> str:
    if value < 0:
        return unless_nonfinite(value, "A negative id usually marks padding or a missing value. Map it to a real row.")
    return unless_nonfinite(
        value,
        f"The embedding ({size} rows) is smaller than the tokenizer or vocabulary. Enlarge it; after adding tokens "
        "to a Hugging Face tokenizer, call model.resize_token_embeddings(len(tokenizer)).",
    )


def position(value: int, size: int) -> str:
    return f"The sequence is longer than the position table ({size} rows). Truncate it, or enlarge the table."


def label(value: int, classes: int) -> str:
    if value == classes:
        return (
            f"There are {classes} outputs, so labels end at {classes - 1}. Number the classes from 0, or add an output."
        )
    return unless_nonfinite(value, f"Map the labels to 0..{classes - 1}, or give the model an output for each class.")


def ignorable_label(value: int, classes: int) -> str:
    if value in _MARKERS:
        return f"{value} usually means 'unlabelled'. Pass ignore_index={value} to the loss."
    return label(value, classes)


def one_hot(value: int, classes: int) -> str:
    if value in _MARKERS:
        return f"one_hot has no ignore_index. Replace {value} by a real class first, and mask the result."
    return label(value, classes)


def bce_input(value: float) -> str:
    return unless_nonfinite(value, "The input must be a probability. For logits, use binary_cross_entropy_with_logits.")


def bce_target(value: float) -> str:
    if value in _MARKERS:
        return f"Targets must lie in 0..1. If {value:g} means 'ignore', drop those elements before the loss, not after."
    return unless_nonfinite(value, "Targets must lie in 0..1. Scale or clamp them.")


def probability(value: float) -> str:
    return unless_nonfinite(value, "Probabilities must lie in 0..1. Clamp them, or apply a sigmoid.")


def weight(value: float) -> str:
    return unless_nonfinite(value, "Sampling weights cannot be negative. If they are logits, apply softmax first.")
