"""Which fields of a batch index the table that failed. There can be several, such as a triple's head and its tail."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from .._report.model import BatchField, ValidRange
from .ops import Arguments, tensors_in, with_tensor_replaced
from .rules.checks import first_violation

# A table that is given more than this share of a field's columns is given a shifted sequence, so every column counts.
_MOST_COLUMNS = 0.75


def operands_with_range(op: str, arguments: Arguments, value: float, valid: ValidRange) -> list[Tensor]:
    """Return the operands of a call that must lie in the range `valid`, found by putting the bad `value` into each."""
    found = []
    for operand in tensors_in(list(arguments.values())):
        if operand.requires_grad or operand.dtype == torch.bool:
            continue
        bad = torch.tensor(value, device=operand.device).expand(operand.shape)
        violation = first_violation(op, with_tensor_replaced(arguments, operand, bad))
        if violation is not None and violation.operand is bad and violation.valid == valid:
            found.append(operand)
    return found


def as_fields(used: Iterable[tuple[str, Tensor]]) -> list[BatchField]:
    """Merge masks of the elements that the table was given, by the paths of their tensors."""
    columns_by_path = defaultdict[str, set[int | None]](set)
    widths = {}
    for path, mask in used:
        columns_by_path[path].update(_whole_columns(mask) or [None])
        widths[path] = mask.shape[-1] if mask.dim() else 0
    fields = []
    for path, columns in columns_by_path.items():
        known = sorted(column for column in columns if column is not None)
        is_narrow = None not in columns and len(known) <= _MOST_COLUMNS * widths[path]
        fields.append(BatchField(path, known if is_narrow else None))
    return fields


def sequences_of_length(size: int, tensors: dict[str, Tensor], own: Tensor) -> list[str]:
    """Return the batch's sequences that are `size` long, so that the field `own` may hold positions in them.

    A field that is as long itself has a value for each position instead, as the tags of tokens do.
    """
    if size in own.shape[1:]:
        return []
    sequences = {path: each for path, each in tensors.items() if each.dim() == (3 if each.is_floating_point() else 2)}
    return [path for path, each in sequences.items() if each.shape[1] == size]


def _whole_columns(mask: Tensor) -> list[int]:
    """Return the places along the last dim that the mask covers, or nothing if it covers any of them only in part."""
    if mask.dim() < 2:
        return []
    rows = mask.flatten(0, -2)
    return list(rows[0].nonzero().flatten().tolist()) if (rows == rows[0]).all() else []
