"""Stand in for a large operand by a few numbers that are computed where it lies."""

import torch
from torch import Tensor

_MOST_ROWS = 4096


def reduced(operand: Tensor, ignored: int | None, *, by_row: bool) -> Tensor:
    """Its lowest and highest element, which break a rule if any does. Integers add their sum, to be recognised by."""
    if ignored is not None:
        operand = operand.long()
        operand = operand.masked_fill(operand == ignored, 0)
    if operand.is_floating_point():
        has_rows = by_row and operand.numel() // operand.shape[-1] <= _MOST_ROWS
        return torch.stack(operand.aminmax(dim=-1) if has_rows else operand.aminmax(), -1)
    low, high = operand.aminmax()
    return torch.stack([low.long(), high.long(), operand.sum()])
