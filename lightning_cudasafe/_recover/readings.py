"""Read some records at a crash and again at the next start, to learn whether they have been changed meanwhile.

A dataset that loads from files looks the same after one of them has been corrected. Only its items show that.
One that opens no file needs no readings, since the job's identity has a digest of all that it holds.
"""

import json
import math
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from .._bundle.bundle import earlier_report
from .._bundle.containers import children
from .._bundle.manifest import Manifest, loader_name, read_manifest
from .._bundle.revive import CPU
from .._bundle.saving import add_file
from .._data.datasets import has_indices, indices_of
from .._data.skip_list import stage_of
from .._util import rng
from .digest import Digester, short
from .job import Crash

T = TypeVar("T")
Reading = dict[str, str | None]  # the digest of each field of an item, or None for one that is random
Readings = dict[str, Reading]  # by dataset index, as JSON has it

_FILE = "readings.json"
_SECONDS = 10
_BESIDE_THE_CULPRIT = 8
_SPREAD = 32  # more records, evenly spaced
_COUNTERS = Path("/proc/self/io")  # It begins with the number of bytes that this process has read.


class RecordComparison(NamedTuple):
    """How one loader's records compare with what was read at the crashes."""

    changed: list[int]
    compared: int  # how many
    doubt: str | None  # why the comparison is not enough, in words that follow "the records"


def save_readings(bundle: Path, loaders: Mapping[str, Any]) -> None:
    """Save digests of the accused records and some others.

    A loader is left out unless all its accused records could be read.
    """
    accused, beside = _records_of(bundle, read_manifest(bundle))
    found = {}
    for name, loader in loaders.items():
        if has_indices(loader) and (name in accused or stage_of(name) == "train"):
            indices = [*accused.get(name, ()), *beside.get(name, ()), *_spread(loader)]
            readings = read(loader, indices, _SECONDS)
            if readings and all(str(index) in readings for index in accused.get(name, ())):
                found[name] = readings
    add_file(bundle, _FILE, json.dumps(found))


def _records_of(bundle: Path, manifest: Manifest) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """Return the accused records, and a few others of their batch, each by loader.

    Before a diagnosis, every record of a suspect step counts as accused.
    """
    report = earlier_report(bundle)
    accused = dict[str, list[int]]()
    beside = dict[str, list[int]]()
    culprit = report.culprit if report else None
    for info in manifest.steps:
        is_accused = info.step == culprit.step if culprit else info.suspect
        if not is_accused:
            continue
        for feed in info.feeds:
            name = loader_name(info.step.stage, info.step.dataloader_idx, feed.path)
            indices = feed.indices or []
            guilty = [index for index in indices if not culprit or index in (culprit.dataset_indices or ())]
            accused.setdefault(name, []).extend(guilty)
            beside.setdefault(name, []).extend(indices[:_BESIDE_THE_CULPRIT])
    return accused, beside


def _spread(loader: DataLoader[object]) -> list[int]:
    indices = indices_of(loader)
    return list(indices[:: len(indices) // _SPREAD + 1])


def loaders_to_compare(crashes: Sequence[Crash]) -> set[str]:
    """Return the names of the loaders that had accused records, or were read, at these crashes."""
    names = set[str]()
    for bundle, manifest in crashes:
        accused, _ = _records_of(bundle, manifest)
        names.update(accused, _saved(bundle))
    return names


def compare(name: str, loader: Any, crashes: Sequence[Crash]) -> RecordComparison:
    """Read the records that were read at these crashes again, and compare them."""
    before = {index: reading for bundle, _ in crashes for index, reading in _saved(bundle).get(name, {}).items()}
    now = read(loader, list(map(int, before)))
    random = {field for each in (*before.values(), *now.values()) for field, digest in each.items() if digest is None}
    changed = [
        int(index)
        for index, reading in now.items()
        if any(reading.get(field) != before[index].get(field) for field in {*reading, *before[index]} - random)
    ]
    if any(name not in _saved(bundle) for bundle, manifest in crashes if _had_read(name, bundle, manifest)):
        doubt = "were not read at the crash"
    elif len(now) < len(before):
        doubt = "cannot be read now"
    elif now and not any(reading.keys() - random for reading in now.values()):
        doubt = "are others at each reading"
    else:
        doubt = None
    return RecordComparison(changed, len(now), doubt)


def opens_no_file(loader: Any) -> bool:
    """Return whether records spread over the loader load without reading a byte, or False if we cannot tell."""
    indices = _spread(loader) if has_indices(loader) else []
    return bool(indices) and [size for _, size in _in_a_fork(_BytesRead(loader), indices)] == [0] * len(indices)


def _had_read(name: str, bundle: Path, manifest: Manifest) -> bool:
    """Return whether the crashed run had used the loader of this name."""
    accused, _ = _records_of(bundle, manifest)
    has_trained = manifest.cause.step.stage != "sanity_check"
    return name in accused or (has_trained and stage_of(name) == "train")


def _saved(bundle: Path) -> dict[str, Readings]:
    """Return the bundle's readings, by loader. A bundle has none after an abort."""
    with suppress(OSError, ValueError):
        return dict(json.loads((bundle / _FILE).read_bytes()))
    return {}


def read(loader: DataLoader[object], indices: list[int], seconds: float = math.inf) -> Readings:
    """Return the digests of as many of these records as time allows, up to the first one that fails."""
    found = {}
    deadline = time.monotonic() + seconds
    for index, reading in _in_a_fork(_Digests(loader), indices):
        found[str(index)] = reading
        if time.monotonic() > deadline:
            break
    return found


def _in_a_fork(reader: Dataset[T], indices: list[int]) -> Iterator[T]:
    """Yield the reader's items from a forked worker, so that the dataset's caches, files and generators stay put."""
    if sys.platform != "linux" or not indices:
        return
    worker = DataLoader(
        reader,
        batch_size=None,
        sampler=list(dict.fromkeys(indices)),
        num_workers=1,
        timeout=_SECONDS,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or starting it would draw from the script's
    )
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # the dataset may fail or hang
        yield from worker


def _item(loader: DataLoader[object], index: int) -> object:
    is_batched = loader.batch_sampler is None and not isinstance(next(iter(loader.sampler)), int)
    return loader.dataset[[index] if is_batched else index]


class _BytesRead(Dataset[tuple[int, int]]):
    """Gives the number of bytes that loading an item reads. The kernel counts them, so native code is covered."""

    def __init__(self, loader: DataLoader[object]) -> None:
        self._loader = loader

    def __getitem__(self, index: int) -> tuple[int, int]:
        before = _COUNTERS.read_bytes()
        _item(self._loader, index)
        after = _COUNTERS.read_bytes()
        return index, int(after.split()[1]) - int(before.split()[1]) - len(before)


class _Digests(Dataset[tuple[int, Reading]]):
    """Gives the digests of a loader's items. Each item is read twice, to find the fields that are random."""

    def __init__(self, loader: DataLoader[object]) -> None:
        self._loader = loader

    def __getitem__(self, index: int) -> tuple[int, Reading]:
        once = self._read(index)
        again = self._read(index)
        return index, {field: digest if again.get(field) == digest else None for field, digest in once.items()}

    def _read(self, index: int) -> dict[str, str]:
        rng.reseed(0, CPU)
        item = _item(self._loader, index)
        fields = {child.suffix: child.value for child in children(item)} or {"": item}
        return {field: short(Digester(lambda _: False).of(part)) for field, part in fields.items()}
