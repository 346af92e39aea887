"""Whether an op passed a NaN or an infinity on, or made it."""

import math

import torch
from torch import Tensor

from .._report.wording import number
from .flow import Flow, Part
from .ops import is_higher_order
from .tape import TapeEntry

_SUMS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "sum"}  # these make NaN only from two overflows
_SINGULAR = ("log", "atanh", "erfinv", "lgamma", "digamma")  # these are infinite at a finite input
_ROLES = {"div": ("the dividend", "the divisor"), "pow": ("the base", "the exponent")}
_OPERANDS = ("self", "tensor1", "tensor2", "other", "exponent")


def sources(entry: TapeEntry, found: Flow, values: Tensor) -> list[Part]:
    """Return the operands' NaNs that explain these output values, or failing that their infinities."""
    floats = [(operand, mask) for operand, mask in found.values if operand.is_floating_point()]
    if values.is_floating_point() or values.is_complex():
        tests = [] if values.isfinite().all() else [Tensor.isnan, Tensor.isinf]
    else:  # an index made from a NaN is garbage, while argmax over a -inf mask is routine
        tests = [Tensor.isnan, Tensor.isinf] if entry.name == "to" else [Tensor.isnan]
    for test in tests:
        parts = [(operand, mask & test(operand)) for operand, mask in floats]
        if not found.exact and values.is_floating_point() and not any(mask.any() for _, mask in parts):
            parts = [(operand, test(operand)) for operand, _ in floats]  # the guess may miss: batch norm mixes rows
        parts = [(operand, mask) for operand, mask in parts if mask.any()]
        if parts:
            return parts
    return []


def starts_at(entry: TapeEntry, values: Tensor, inherited: list[Part]) -> bool:
    """Whether the op made the NaN or infinity in `values`, and did not inherit it."""
    if not values.is_floating_point() or values.isfinite().all():
        return False
    if values.isnan().any():
        return not any(operand[mask].isnan().any() for operand, mask in inherited)
    return not inherited and not _is_deliberate(entry)


def is_overflow(entry: TapeEntry, found: Flow, values: Tensor) -> bool:
    """Whether the result grew too large, as opposed to meeting a singularity such as a division by zero."""
    singular = entry.name in ("div", "reciprocal", "rsqrt", "pow") and any(
        (t[mask] == 0).any() for t, mask in found.values
    )
    return bool(values.isinf().any() or entry.name in _SUMS) and not singular and not entry.name.startswith(_SINGULAR)


def given(entry: TapeEntry, found: Flow, mask: Tensor, values: Tensor) -> str | None:
    """Describe the op's operands at the first of `values` that is not finite. `mask` says where those lie."""
    if not is_higher_order(entry.op) and entry.op.namespace == "aten" and torch.Tag.pointwise in entry.op.tags:
        first = int((~values.isfinite()).nonzero()[0])
        place = tuple(mask.nonzero()[first].tolist())
        operands = [entry.arguments[name] for name in _OPERANDS if name in entry.arguments]
        there = [each.expand(mask.shape)[place].item() if isinstance(each, Tensor) else each for each in operands]
        return _pointwise(entry.name, there)
    if entry.name.startswith("nll_loss") and (entry.arguments["target"] == entry.arguments["ignore_index"]).all():
        return "every label was ignored, so it took the mean of nothing"
    inputs = [operand[used] for operand, used in found.values if operand.is_floating_point()]
    if not inputs:
        return None
    if not any(len(each) for each in inputs):
        return "it was given no elements"
    if "softmax" in entry.name and inputs[0].isneginf().all():
        return "a whole row was -inf"
    if entry.name.startswith(("std", "var")) and len(inputs[0]) <= len(values):
        return "it was given a single element"
    return f"its largest input was {number(max(each.abs().max().item() for each in inputs if len(each)))}"


def _pointwise(name: str, operands: list[float]) -> str | None:
    if name == "div" and operands[1] == 0:
        return "the divisor was 0" + (", and so was the dividend" if operands[0] == 0 else "")
    if name in _ROLES:
        return " and ".join(f"{role} was {number(each)}" for role, each in zip(_ROLES[name], operands, strict=False))
    return f"it was given {' and '.join(map(number, operands))}" if operands else None


def _is_deliberate(entry: TapeEntry) -> bool:
    """Whether the infinity is one that the code spells out, or the logarithm of a mask."""
    if entry.name == "log":
        operand = entry.arguments["self"]
        return bool(((operand == 0) | (operand == 1)).all() and operand.any())
    return any(isinstance(value, float) and math.isinf(value) for value in entry.arguments.values())
