"""Shapes, ranges and NaN counts."""

from pathlib import Path

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._report.model import TensorSummary


def summarise(name: str, tensor: Tensor) -> TensorSummary:
    values = tensor.detach().cpu()
    values = values.abs() if values.is_complex() else values
    values = values.double() if values.is_floating_point() else values.long()
    finite, nans = values[values.isfinite()], int(values.isnan().sum())
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (None, None)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorSummary(name, list(tensor.shape), dtype, low, high, nans, values.numel() - len(finite) - nans)


def merged(first: TensorSummary, second: TensorSummary) -> TensorSummary:
    ends = [float(end) for end in (first.low, first.high, second.low, second.high) if end is not None]
    low, high = min(ends, default=None), max(ends, default=None)
    counts = (first.nans + second.nans, first.infinities + second.infinities)
    return TensorSummary(first.name, first.shape, first.dtype, low, high, *counts)


@torch.no_grad()
def summarise_step(file: Path) -> list[TensorSummary]:
    """Runs none of the bundle's code, so it works when a replay does not."""
    return [summarise(name, tensor) for name, tensor in tensorfile.read(file)[0].items()]
