"""Read one row of the tables that a dataset stores, without calling any of the user's code."""

import dataclasses
from collections import UserDict
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from .._bundle.containers import stored_attributes
from .lengths import known_length
from .records import index_within, is_arrow_dataset, is_wrapper, locate

_DEEPEST = 3  # levels below the dataset
_MOST_PARTS = 64  # of one container
_HOLD_NO_RECORDS = (type, ModuleType, nn.Module, Sampler, DataLoader, Tensor, np.ndarray)


def row_of(dataset: object, index: int, path: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    """Yield each column's path and its value at `index`. A column is a table with as many rows as its dataset."""
    inner, _, at = locate(dataset, index)
    if is_arrow_dataset(inner):
        # `locate` counts rows from before a slice was taken, and the table holds only the slice.
        start = index_within(inner, 0) - _first_row(inner)
        yield from _arrow_row(inner.data.table, at - start, path)
    elif (length := known_length(inner)) is not None:
        yield from _cells(inner, at, length, path, depth + 1, is_dataset=True)


def _first_row(dataset: Any) -> int:
    return 0 if dataset._indices is None else int(dataset._indices.column(0)[0].as_py())


def _cells(
    value: Any, index: int, length: int, path: str, depth: int, *, is_dataset: bool = False
) -> Iterator[tuple[str, object]]:
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    is_array = issubclass(kind, (np.ndarray, Tensor)) and value.ndim and getattr(value, "is_cpu", True)
    if (is_array or kind in (list, tuple)) and len(value) == length:
        yield path, _plain(value[index])
    elif hasattr(kind, "iloc"):
        if len(value) == length:
            row = value.iloc[index]
            yield path, row.tolist() if hasattr(row, "tolist") else row
    elif library == "pyarrow" and hasattr(kind, "slice") and hasattr(kind, "__len__"):
        if len(value) == length:
            yield from _arrow_row(value, index, path)
    elif depth and not is_dataset and is_wrapper(value):
        if known_length(value) == length:
            yield from row_of(value, index, path, depth - 1)
    elif depth:
        for name, part in _parts(value):
            yield from _cells(part, index, length, f"{path}.{name}", depth - 1)


def _parts(value: Any) -> list[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, UserDict):  # as a tokenizer's output is
        return _parts(value.data)
    if issubclass(kind, dict):
        # A dict that has other keys than names is a cache or an index, and holds no columns.
        return [(name, part) for name, part in islice(dict.items(value), _MOST_PARTS) if type(name) is str]
    if kind in (list, tuple):
        return list(enumerate(value)) if len(value) <= _MOST_PARTS else []
    if issubclass(kind, _HOLD_NO_RECORDS) or kind.__module__ == "builtins":
        return []
    return _parts(stored_attributes(value))


def _arrow_row(table: Any, index: int, path: str) -> Iterator[tuple[str, object]]:
    (row,) = table.slice(index, 1).to_pylist()
    cells = row if isinstance(row, dict) else {"": row}
    for name, cell in cells.items():
        yield f"{path}.{name}", cell


def _plain(row: object) -> object:
    return stored_attributes(row) if dataclasses.is_dataclass(row) else row
