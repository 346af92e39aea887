"""The list that `skip=` reads, and `scan` and recovery write. Standard library only."""

import json
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .. import _attach
from .._report.wording import counted, listed

_NAME = re.compile(r"(train|validate|test|predict)( [1-9]\d*)?( batch[\[.].*)?")
_EXAMPLE = '{"by_loader": {"train": [17, 402]}}'


@dataclass(frozen=True)
class SkipList:
    """Indices into `loader.dataset` by the loader's name, with marks of the datasets that they were found in."""

    by_loader: dict[str, list[int]] = field(default_factory=dict)
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return sum(map(len, self.by_loader.values()))

    @property
    def names(self) -> list[str]:
        """The names of the loaders that have records to skip."""
        return [name for name, indices in self.by_loader.items() if indices]

    def joined(self, other: "SkipList") -> "SkipList":
        names = self.by_loader | other.by_loader
        both = {name: sorted({*self.by_loader.get(name, ()), *other.by_loader.get(name, ())}) for name in names}
        return SkipList(both, other.datasets | self.datasets)

    def __str__(self) -> str:
        parts = [f"{name}: {listed(indices)}" for name, indices in self.by_loader.items() if indices]
        return counted(self.count, "record") + (f" ({'; '.join(parts)})" if parts else "")


def with_the_commands(own: SkipList) -> SkipList:
    """Return the script's own list, joined with the records that `cudasafe run` was given or has proven."""
    path = _attach.option("skip")
    if not path:
        return own
    given = read_skip_list(path)
    for name in own.datasets.keys() & given.datasets.keys() & {*own.names} & {*given.names}:
        if not _may_be_one_dataset(own.datasets[name], given.datasets[name]):  # only one mark is checked later
            raise ValueError(f"The script's skip list and the command's were made for different datasets in {name}.")
    return own.joined(given)


def _may_be_one_dataset(mark: dict[str, Any], other: dict[str, Any]) -> bool:
    within = mark.get("within", {})
    others = other.get("within", {})
    return mark.get("length") == other.get("length") and all(others.get(at, to) == to for at, to in within.items())


def stage_of(name: str) -> str:
    return name.partition(" ")[0]


def read_skip_list(skip: str | os.PathLike[str] | Mapping[str, object]) -> SkipList:
    if isinstance(skip, Mapping):
        return _checked(skip if "by_loader" in skip else {"by_loader": skip}, "skip")
    if not isinstance(skip, (str, os.PathLike)):
        raise TypeError(f"skip must be a JSON file's path, or a mapping such as {_EXAMPLE}, got {type(skip).__name__}")
    path = Path(skip).expanduser()
    try:
        plain = json.loads(path.read_bytes(), object_pairs_hook=partial(_without_repeats, path))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"The skip list {path.absolute()} does not exist. `cudasafe scan` and `cudasafe bisect --all` write one."
        ) from None
    except OSError as error:
        raise ValueError(f"The skip list {path} cannot be read ({error.strerror}).") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"The skip list {path} is not valid JSON ({error}).") from None
    return _checked(plain, f"The skip list {path}")


def _without_repeats(path: Path, pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated key. `json` would keep the last entry, and the other entries' records would not be skipped."""
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The skip list {path} has the key {key!r} twice. Join the two entries.")
        found[key] = value
    return found


def _checked(plain: Any, subject: str) -> SkipList:
    by_loader = plain.get("by_loader") if isinstance(plain, Mapping) else None
    if not isinstance(by_loader, Mapping):
        raise ValueError(f'{subject} has no mapping under "by_loader". It should look like {_EXAMPLE}.')
    if stray := [key for key in plain if isinstance(key, str) and _NAME.fullmatch(key)]:
        raise ValueError(f'{subject} has {stray[0]!r} beside "by_loader". Move it into that mapping.')
    for name in by_loader:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(
                f"{subject} names the loader {name!r}. Under \"by_loader\", the names are 'train', 'validate', 'test' "
                "and 'predict'. One of several has a number or a part of the batch: 'validate 1', 'train batch[0]'."
            )
    datasets = plain.get("datasets") or {}
    if not _are_marks(datasets):
        raise ValueError(f'{subject} has a damaged entry under "datasets". Write the list again, or remove that key.')
    return SkipList({name: _indices(given, f"{subject}, for {name!r},") for name, given in by_loader.items()}, datasets)


def _indices(given: Any, subject: str) -> list[int]:
    if getattr(given, "ndim", 0) == 2 and given.shape[1] == 1:  # as `nonzero()` gives them
        given = given.reshape(-1)
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, (list, tuple, set, frozenset, range)):
        raise ValueError(f"{subject} has {given!r:.80} where a list of dataset indices should be.")
    indices = set()
    for each in given:
        index = each.tolist() if hasattr(each, "tolist") else each  # a bool tensor would pass for 0 or 1
        if isinstance(index, list) and len(index) == 1 and hasattr(each, "tolist"):  # a row of `nonzero()`
            (index,) = index
        if isinstance(index, bool):
            raise ValueError(
                f"{subject} has {each!r:.80}. A dataset index is an integer from 0 up, so give a mask's `nonzero()`."
            )
        if not hasattr(index, "__index__") or index < 0:
            raise ValueError(f"{subject} has {each!r:.80}, and a dataset index is an integer from 0 up.")
        indices.add(operator.index(index))
    if len(given) > 2 and indices <= {0, 1}:
        raise ValueError(f"{subject} has only 0s and 1s, as a mask does. Give its `nonzero()`.")
    return sorted(indices)


def _are_marks(marks: object) -> bool:
    return isinstance(marks, dict) and all(map(_is_mark, marks.values()))


def _is_mark(mark: object) -> bool:
    if not isinstance(mark, dict):
        return False
    columns = mark.get("columns", {})
    within = mark.get("within", {})
    return (
        isinstance(mark.get("contents", []), list)
        and isinstance(columns, dict)
        and all(isinstance(checksums, str) for checksums in columns.values())
        and isinstance(within, dict)
        and all(str(index).isdecimal() for index in within)
    )
