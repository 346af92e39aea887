"""Whether an op passed a NaN or an infinity on, or made it."""

import math

from torch import Tensor

from .flow import Flow, Part
from .tape import Entry

_SUMS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "sum"}  # these make NaN only from two overflows
_POLES = ("log", "atanh", "erfinv", "lgamma", "digamma")


def sources(entry: Entry, found: Flow, values: Tensor) -> list[Part]:
    """The NaNs that explain these output values, or failing that the infinities."""
    floats = [(operand, mask) for operand, mask in found.values if operand.is_floating_point()]
    if values.is_floating_point() or values.is_complex():
        tests = [] if values.isfinite().all() else [Tensor.isnan, Tensor.isinf]
    else:  # an index made from a NaN is garbage, while argmax over a -inf mask is routine
        tests = [Tensor.isnan, Tensor.isinf] if entry.name == "to" else [Tensor.isnan]
    for test in tests:
        parts = [(operand, mask & test(operand)) for operand, mask in floats]
        if not found.exact and values.is_floating_point() and not any(mask.any() for _, mask in parts):
            parts = [(operand, test(operand)) for operand, _ in floats]  # batch norm mixes rows, for one
        if parts := [(operand, mask) for operand, mask in parts if mask.any()]:
            return parts
    return []


def starts_at(entry: Entry, values: Tensor, inherited: list[Part]) -> bool:
    if not values.is_floating_point() or values.isfinite().all():
        return False
    if values.isnan().any():
        return not any(operand[mask].isnan().any() for operand, mask in inherited)
    return not inherited and not _is_deliberate(entry)


def is_overflow(entry: Entry, found: Flow, values: Tensor) -> bool:
    """As against a singularity, such as a division by zero."""
    singular = entry.name in ("div", "reciprocal", "rsqrt", "pow") and any(
        (t[mask] == 0).any() for t, mask in found.values
    )
    return bool(values.isinf().any() or entry.name in _SUMS) and not singular and not entry.name.startswith(_POLES)


def _is_deliberate(entry: Entry) -> bool:
    """An infinity that the code spells out, or the logarithm of a mask."""
    if entry.name == "log":
        operand = entry.arguments["self"]
        return bool(((operand == 0) | (operand == 1)).all() and operand.any())
    return any(isinstance(value, float) and math.isinf(value) for value in entry.arguments.values())
