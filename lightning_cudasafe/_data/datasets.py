"""Which indices a loader can give, and marks by which its dataset is told from another. No item is read."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from .._bundle.containers import stored_attributes
from .columns import row_of
from .places import samplers_of
from .records import index_within, locate

_PROBES = 8  # evenly spaced records, by which a dataset is recognised
_MOST_MARKED = 64  # listed records whose places a mark holds
_MOST_COLUMNS = 12
_UNKNOWN = "-"
_VALUES_OF_A_ROW = 256


def has_indices(loader: object) -> TypeGuard[DataLoader[Any]]:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return hasattr(loader.dataset, "__len__")


def indices_of(loader: DataLoader[Any]) -> Sequence[int]:
    """Return the indices that the loader can draw, in ascending order.

    A sampler may keep to a part of the dataset, and the rest may be the validation set.
    """
    dataset: Any = loader.dataset
    for _, sampler in reversed(list(samplers_of(loader))[1:]):
        if isinstance(sampler, WeightedRandomSampler):
            is_whole = bool(sampler.weights.all())  # a list of millions of indices would be large
            return range(len(sampler.weights)) if is_whole else sampler.weights.nonzero().flatten().tolist()
        own = stored_attributes(sampler).get("indices", sampler)
        if isinstance(own, (list, tuple, range, np.ndarray, Tensor)):
            parts = own.tolist() if isinstance(own, (np.ndarray, Tensor)) else own
            flat = [index for part in parts for index in (part if isinstance(part, (list, tuple)) else [part])]
            if flat and all(isinstance(index, (int, np.integer)) for index in flat):
                return sorted(set(from_the_start(list(map(int, flat)), len(dataset))))
    return range(len(dataset))


def from_the_start(indices: list[int], length: int | None) -> list[int]:
    """Make negative indices count from the start, so that reports and skip lists have one index for each record."""
    if not length or min(indices) >= 0:
        return indices
    return [index + length if -length <= index < 0 else index for index in indices]


def mark_of(dataset: Any, indices: Sequence[int] = ()) -> dict[str, Any]:
    """Return a mark by which the dataset can be recognised.

    It has the `length`, where the first `indices` and a few others lead `within` the innermost datasets, and checksums
    of the `columns`.
    """
    length = len(dataset)
    marked = [*_probes(length), *indices[:_MOST_MARKED]]
    return {
        "length": length,
        "within": {str(index): index_within(dataset, index) for index in marked if index < length},
        "columns": column_checksums(dataset, length),
    }


def column_checksums(dataset: object, length: int) -> dict[str, str]:
    """Return the checksums of a few rows of each stored column, joined by spaces.

    A column that is the same in all these rows tells nothing, and may be a cache that is yet to be filled.
    """
    rows: list[dict[str, bytes]] = []
    for index in _probes(length):
        try:
            rows.append({path: b"".join(_as_bytes(cell)) for path, cell in row_of(dataset, index)})
        except Exception:  # a table that cannot be read, such as a sparse one, must not stop a run
            rows.append({})
    found: dict[str, str] = {}
    for path in sorted({path for row in rows for path in row}):
        sums = [f"{zlib.crc32(row[path]):x}" if row.get(path) else _UNKNOWN for row in rows]
        if len(set(sums) - {_UNKNOWN}) > 1 and len(found) < _MOST_COLUMNS:
            found[path] = " ".join(sums)
    return found


def difference(dataset: Any, mark: dict[str, Any]) -> str | None:
    """Return how the dataset differs from the one with this mark, or None. A few repaired records do not count."""
    length = len(dataset)
    if mark.get("length") not in (None, length):
        return f"that had {mark['length']} records, and this has {length}"
    for index, before in mark.get("within", {}).items():
        now = index_within(dataset, int(index)) if int(index) < length else before
        if now != before:
            return (
                f"the split differs: index {index} was record {before}, and is now record {now} (seed a random split)"
            )
    changed = _changed_columns(dataset, mark.get("columns", {})) | _changed_contents(dataset, mark.get("contents", []))
    if 2 * len(changed) > len(_probes(length)):
        return "the records that it stores are others"
    return None


def _probes(length: int) -> list[int]:
    return sorted({length * (2 * step + 1) // (2 * _PROBES) for step in range(_PROBES)}) if length else []


def _changed_columns(dataset: Any, theirs: dict[str, str]) -> set[int]:
    """Return the numbers of the probes that differ in a column which both marks have."""
    ours = column_checksums(dataset, len(dataset)) if theirs else {}
    return {
        number
        for path in ours.keys() & theirs.keys()
        for number, pair in enumerate(zip(ours[path].split(), theirs[path].split(), strict=False))
        if pair[0] != pair[1] and _UNKNOWN not in pair
    }


def _changed_contents(dataset: Any, theirs: list[int]) -> set[int]:
    """Return the probes that differ from an earlier release's list, which has one checksum for each."""
    changed = set()
    for number, (index, checksum) in enumerate(zip(_probes(len(dataset)), theirs, strict=False)):
        inner, _, at = locate(dataset, index)
        if zlib.crc32(b"".join(_stored_at(inner, at))) != checksum:
            changed.add(number)
    return changed


def _stored_at(dataset: Any, index: int) -> Iterator[bytes]:
    """Yield a record's bytes from each table of the dataset.

    A file counts by its name, since data moves between disks.
    """
    length = len(dataset)
    for _, part in sorted(stored_attributes(dataset).items()):
        is_group = type(part) is tuple and len(part) != length  # as TensorDataset has
        for table in part if is_group else [part]:
            is_array = isinstance(table, (np.ndarray, Tensor)) and table.ndim and getattr(table, "is_cpu", True)
            if (is_array or type(table) in (list, tuple)) and len(table) == length:
                yield from _as_bytes(table[index])


def _as_bytes(row: object, depth: int = 2) -> Iterator[bytes]:
    if isinstance(row, (str, PurePath)):
        yield ascii(str(row).rpartition("/")[2]).encode()
    elif isinstance(row, (int, float, np.number)):
        yield str(row).encode()
    elif (type(row) is Tensor and row.is_cpu and not row.is_sparse) or (
        isinstance(row, np.ndarray) and row.dtype != object
    ):
        yield str(row.reshape(-1)[:_VALUES_OF_A_ROW].tolist()).encode()
    elif isinstance(row, (list, tuple, dict)) and depth:
        for part in list(row.values() if isinstance(row, dict) else row)[:_VALUES_OF_A_ROW]:
            yield from _as_bytes(part, depth - 1)
