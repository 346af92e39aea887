"""Draw where in a tensor the bad elements lie."""

import torch
from torch import Tensor

from .._report.model import Picture

_HEIGHT, _WIDTH = 8, 48


def draw(name: str, bad: Tensor) -> Picture | None:
    """None where a picture would say nothing: a single element, or all of them."""
    if bad.all() or not bad.any():
        return None
    chosen = []
    while bad.dim() > 2 and len(rows := bad.flatten(1).any(1).nonzero()) == 1:
        chosen.append(int(rows))
        bad = bad[chosen[-1]]
    grid = bad.flatten(1) if bad.dim() > 1 else bad[None]
    size = (min(len(grid), _HEIGHT), min(grid.shape[1], _WIDTH))
    cells = torch.zeros(size, dtype=torch.bool)
    row, column = grid.nonzero().unbind(1)
    cells[row * size[0] // len(grid), column * size[1] // grid.shape[1]] = True
    lines = ["".join("#" if cell else "." for cell in line) for line in cells.tolist()]
    return Picture(f"{name}{chosen or ''}", list(bad.shape), lines)
