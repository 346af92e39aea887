"""Stand in for a large operand by a few numbers that are computed where it lies."""

import torch
from torch import Tensor

_MOST_ROWS = 4096
_SLAB = 2**21  # elements at a time, since masking copies them and the device may be nearly full


def reduced(operand: Tensor, ignored: int | None, *, by_row: bool) -> Tensor:
    """Return the lowest and the highest element, one of which breaks a rule if any element does.

    For integers their sum comes third, so that the field that they came from can be recognised.
    """
    if operand.is_floating_point() and ignored is None:
        has_rows = by_row and operand.numel() // operand.shape[-1] <= _MOST_ROWS
        return torch.stack(operand.aminmax(dim=-1) if has_rows else operand.aminmax(), -1)
    if operand.numel() <= _SLAB:
        return _extremes_and_sum(operand, ignored)
    slabs = torch.stack([_extremes_and_sum(slab, ignored) for slab in operand.flatten().split(_SLAB)])
    return torch.stack([slabs[:, 0].min(), slabs[:, 1].max(), slabs[:, 2].sum()])


def _extremes_and_sum(operand: Tensor, ignored: int | None) -> Tensor:
    if ignored is not None:
        operand = operand.long()
        operand = operand.masked_fill(operand == ignored, 0)
    low, high = operand.aminmax()
    return torch.stack([low.long(), high.long(), operand.sum()])
