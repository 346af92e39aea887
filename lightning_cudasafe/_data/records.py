"""Which record a dataset index stands for, behind the wrappers that splitting and joining add."""

import math
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from .._bundle.containers import walk
from .._bundle.manifest import OUTERMOST
from .._report.model import Record, Value
from .._report.wording import first_line

# Whose data an item holds: a dataset may retry with another record.
OWN = "own"
ANOTHERS = "another's"

READINGS = 6  # of an item that differs each time
_CHANCE = 0.02

Describe = Callable[[Any, int], object]

_ID = re.compile(r"(^|_)(id|uid|idx|index)$|[a-z]I[dD]$", re.ASCII)
_NOT_THE_RECORDS = re.compile("class|label|categor|target|token|speaker|lang|task|domain|type", re.IGNORECASE)
_TABLE = re.compile("path|file|name|sample|img|image|ids|record|item|row|df|frame|meta|ann|data", re.IGNORECASE)
_ORDER = re.compile("ind(ex|ices)|idx|order|perm", re.IGNORECASE)
_MOST_FIELDS = 8
_LONGEST_FIELD = 500


class Location(NamedTuple):
    """Where a record is."""

    dataset: Any
    path: str  # the expression that reaches that dataset
    at: int  # the index into it


class Reading(NamedTuple):
    """One call of a dataset."""

    item: object
    record: Record
    source: str  # whose data the item holds: OWN or ANOTHERS


def is_wrapper(dataset: object) -> bool:
    return isinstance(dataset, (Subset, ConcatDataset)) or is_arrow_dataset(dataset)


def locate(dataset: Any, index: int, path: str = OUTERMOST) -> Location:
    """Follow an index through torch's and Hugging Face's wrappers, to the dataset that has the record.

    This calls nothing of the user's, so it can run at every step.
    """
    if isinstance(dataset, Subset) and type(dataset.indices) in (list, tuple, range, np.ndarray, Tensor):
        if getattr(dataset.indices, "is_cpu", True):
            inner = dataset.indices[index]
            if not isinstance(inner, (str, tuple)):
                return locate(dataset.dataset, int(inner), f"{path}.dataset")
    elif isinstance(dataset, ConcatDataset):
        index %= dataset.cumulative_sizes[-1]
        part = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return locate(dataset.datasets[part], index - start, f"{path}.datasets[{part}]")
    elif is_arrow_dataset(dataset):
        row = index if dataset._indices is None else dataset._indices.column(0)[index].as_py()
        return Location(dataset, path, row + _cut_off(dataset._data))
    return Location(dataset, path, index)


def index_within(dataset: object, index: int) -> int:
    """Return the record's index in the innermost dataset."""
    return locate(dataset, index).at


def is_arrow_dataset(dataset: object) -> bool:
    return type(dataset).__module__ == "datasets.arrow_dataset"


def _cut_off(table: Any) -> int:
    """Return how many rows were sliced off the start of a table.

    `select` of a range keeps no indices: it slices the table. A table that `map` wrote in chunks forgets where.
    """
    if hasattr(table, "replays"):
        return sum(arguments[0] for name, arguments, _ in table.replays if name == "slice")
    first = table.column(0).chunk(0) if table.num_columns else None
    if first is None or any(part is not None and part.parent for part in first.buffers()):
        return 0
    return int(first.offset)


def read_item(dataset: Any, index: int, describe: Describe | None) -> Reading:
    """Read an item after a crash, and find out which record it is.

    The calls of `__getitem__` are watched, which sees through the user's own wrappers too.
    """
    calls: list[tuple[Any, Any]] = []
    failed: list[object] = []

    def watch(frame: FrameType, event: str, result: object) -> None:
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount > 1 and event in ("call", "return"):
            owner, key = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            if event == "call":
                calls.append((owner, key))
            elif result is None:  # as it is when the call raises
                failed.append(owner)

    sys.setprofile(watch)
    try:
        item = dataset[index]
    finally:
        sys.setprofile(None)
    inner, path, at = _innermost(locate(dataset, index), calls)
    fields = _from_tables(inner, at) | _identifying(item)
    if describe is not None:
        own = next((key for owner, key in calls if owner is inner), at)  # a selection takes its own indices
        fields = _described(describe, inner, own if is_arrow_dataset(inner) else at) | fields
    return Reading(item, Record(at, path, dict(list(fields.items())[:_MOST_FIELDS])), _source(calls, failed))


def is_the_records(own: Sequence[bool], of_others: Callable[[], Sequence[bool]]) -> bool:
    """Return whether a fault belongs to a dataset index, given whether each new reading of that index has it.

    A random crop may miss a record's bad pixel. But a dataset that draws its records at random gives a bad one for any
    index now and then. So a fault that comes and goes must come for no other index, in too many readings for chance.
    """
    if all(own) or sum(own) < 2:
        return all(own)
    others = of_others()
    chance = math.comb(len(own), sum(own)) / math.comb(len(own) + len(others), sum(own))
    return not any(others) and chance < _CHANCE


def _source(calls: list[tuple[object, object]], failed: list[object]) -> str:
    """Return ANOTHERS if the outermost dataset, or one that had raised, was asked for a second index."""
    datasets = {id(owner): owner for owner, _ in calls if isinstance(owner, Dataset) or owner is calls[0][0]}
    keys = {at: {_integer(key) for owner, key in calls if id(owner) == at} - {None} for at in datasets}
    asked_again = {at for at in datasets if len(keys[at]) > 1}
    if asked_again and (id(calls[0][0]) in asked_again or not asked_again.isdisjoint(map(id, failed))):
        return ANOTHERS
    return OWN


def _innermost(place: Location, calls: list[tuple[object, object]]) -> Location:
    """Go through each wrapper of the user's that reads one item of one dataset, if the index changes on the way."""
    outer, path, index = place
    reads = [
        (part, f"{path}.{name}", asked)
        for name, part in getattr(outer, "__dict__", {}).items()
        if part is not outer and (isinstance(part, Dataset) or is_arrow_dataset(part))
        for owner, asked in calls
        if owner is part
    ]
    if len(reads) != 1:
        return place
    part, way, asked = reads[0]
    key = _integer(asked)
    if key is None:
        return place
    inner_calls = [(owner, asked) for owner, asked in calls if owner is not outer]
    inner = _innermost(locate(part, key, way), inner_calls)
    return place if (inner.path, inner.at) == (way, index) else inner


def _identifying(item: object, root: str = "item") -> dict[str, Value]:
    """Return the item's strings and paths, and its integers that are named as ids."""
    found: dict[str, Value] = {}
    for path, part in walk(item, root):
        name = path.rpartition("['")[2][:-2] if path.endswith("']") else path.removeprefix("item.")
        if isinstance(part, (str, PurePath)):
            found[name] = str(part)[:_LONGEST_FIELD]
        elif _ID.search(name) and not _NOT_THE_RECORDS.search(name):
            number = _integer(part)
            if number is not None:
                found[name] = number
    return dict(sorted(found.items(), key=lambda field: not (_ID.search(field[0]) or _TABLE.search(field[0]))))


def _integer(part: object) -> int | None:
    if isinstance(part, (Tensor, np.ndarray, np.generic)) and np.prod(part.shape) == 1:
        part = part.item()
    return part if type(part) is int else None


def _from_tables(dataset: Any, index: int) -> dict[str, Value]:
    """Return a record's fields from the dataset's own tables.

    Datasets such as ImageFolder keep the file's name to themselves, in a list as long as they are.
    """
    parts = getattr(dataset, "__dict__", {})
    tables = {
        name: part
        for name, part in parts.items()
        if ((isinstance(part, (list, tuple, np.ndarray)) and np.ndim(part[:0])) or hasattr(type(part), "iloc"))
        if hasattr(dataset, "__len__") and len(part) == len(dataset) and not _NOT_THE_RECORDS.search(name)
    }
    if any(_ORDER.search(name) for name, part in parts.items() if hasattr(part, "__len__") and "class" not in name):
        return {}  # it may read them in an order of its own
    found: dict[str, Value] = {}
    for name, table in tables.items():
        if _TABLE.search(name):
            row = table.iloc[index] if hasattr(table, "iloc") else table[index]
            fields = _identifying(row.to_dict() if hasattr(row, "to_dict") else row, f"{name}[{index}]")
            number = _integer(row) if name.endswith("ids") else None
            if number is not None:
                fields = {f"{name}[{index}]": number}
            found |= {key: value for key, value in fields.items() if value not in found.values()}
    return found


def _described(describe: Describe, dataset: object, index: int) -> dict[str, Value]:
    try:
        result = describe(dataset, index)
    except Exception as error:
        return {"describe": f"it raised {type(error).__name__}: {first_line(str(error))}"}
    if result is None:
        return {}
    fields: Mapping[object, Any] = result if isinstance(result, Mapping) else {"description": result}
    return {str(name): str(value) if _integer(value) is None else int(value) for name, value in fields.items()}
