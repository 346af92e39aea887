"""What a report shows of a tensor: its shape, range and NaN counts, and where its bad elements lie."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._bundle import tensorfile
from .._report.model import Picture, TensorSummary

_HEIGHT = 8
_WIDTH = 48
_DECODERS = ("convert_ids_to_tokens", "id_to_token", "id_to_piece")  # the methods of tokenizers that decode one id


def summarise(name: str, tensor: Tensor) -> TensorSummary:
    values = tensor.detach().cpu()
    values = values.abs() if values.is_complex() else values
    values = values.double() if values.is_floating_point() else values.long()
    finite = values[values.isfinite()]
    nans = int(values.isnan().sum())
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (None, None)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorSummary(name, list(tensor.shape), dtype, low, high, nans, values.numel() - len(finite) - nans)


def merged(first: TensorSummary, second: TensorSummary) -> TensorSummary:
    ends = [float(end) for end in (first.low, first.high, second.low, second.high) if end is not None]
    low = min(ends, default=None)
    high = max(ends, default=None)
    nans = first.nans + second.nans
    infinities = first.infinities + second.infinities
    return TensorSummary(first.name, first.shape, first.dtype, low, high, nans, infinities)


@torch.no_grad()
def summarise_step(file: Path) -> list[TensorSummary]:
    """Summarise a step's tensors. This runs none of the bundle's code, so it works when a replay does not."""
    return [summarise(name, tensor) for name, tensor in tensorfile.read(file)[0].items()]


def draw(name: str, bad: Tensor) -> Picture | None:
    """Draw where the bad elements lie. Returns None if all or none are bad, since a picture would say nothing."""
    if bad.all() or not bad.any():
        return None
    chosen = []
    while bad.dim() > 2:
        rows = bad.flatten(1).any(1).nonzero()
        if len(rows) != 1:
            break
        chosen.append(int(rows))
        bad = bad[chosen[-1]]
    grid = bad.flatten(1) if bad.dim() > 1 else bad[None]
    size = (min(len(grid), _HEIGHT), min(grid.shape[1], _WIDTH))
    cells = torch.zeros(size, dtype=torch.bool)
    row, column = grid.nonzero().unbind(1)
    cells[row * size[0] // len(grid), column * size[1] // grid.shape[1]] = True
    lines = ["".join("#" if cell else "." for cell in line) for line in cells.tolist()]
    return Picture(f"{name}{chosen or ''}", list(bad.shape), lines)


def is_vocabulary(module: nn.Module, size: int) -> bool:
    """Whether the module holds a Hugging Face model with `size` tokens. Only that table can be resized by a call."""
    for part in module.modules():
        with suppress(Exception):
            if hasattr(type(part), "resize_token_embeddings") and len(part.get_input_embeddings().weight) == size:  # type: ignore[operator]
                return True
    return False


def layers_of_size(module: nn.Module, size: int) -> list[str]:
    """Return the names of the tables that have so many rows, and of the layers that have so many outputs."""
    widths = ("num_embeddings", "out_features", "out_channels")
    return [name for name, part in module.named_modules() if size in [vars(part).get(width) for width in widths]]


def decode(owners: Iterable[object], value: int, size: int) -> str | None:
    """Decode the id with a tokenizer that one of `owners` holds, if the table is about as large as its vocabulary."""
    for name, tokenizer in (pair for owner in owners for pair in getattr(owner, "__dict__", {}).items()):
        with suppress(Exception):
            if "tok" in name.lower() and value >= 0 and size >= _length(tokenizer) // 2 and value < _length(tokenizer):
                method = next(filter(None, (getattr(tokenizer, each, None) for each in _DECODERS)), None)
                return str(method(value) if method else tokenizer.decode([value]))
    return None


def _length(tokenizer: Any) -> int:
    if hasattr(tokenizer, "__len__"):
        return len(tokenizer)
    return int(tokenizer.get_vocab_size() if hasattr(tokenizer, "get_vocab_size") else tokenizer.n_vocab)
