"""Read some records at a crash and again at the next start, to learn whether they have been changed meanwhile.

A dataset that loads from files looks the same after one of them has been corrected. Only its items show that.
"""

import json
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from .._base import rng
from .._bundle.bundle import earlier_report
from .._bundle.containers import children
from .._bundle.manifest import loader_name, read_manifest
from .._bundle.revive import CPU
from .._bundle.seal import add_file
from .digest import Digester, short
from .job import Crash

Reading = dict[str, str | None]  # the digest of each field of an item, or None for one that is random
Readings = dict[str, Reading]  # by dataset index, as JSON has it

_FILE = "readings.json"
_SECONDS = 10
_BESIDE_THE_CULPRIT = 8
_SPREAD = 32  # more records, evenly spaced


def save_readings(bundle: Path, loaders: Mapping[str, Any]) -> None:
    """Of the culprit and some others. Before a diagnosis, any record of the suspect steps may be the culprit."""
    report, wanted = earlier_report(bundle), dict[str, list[int]]()
    culprit = report.culprit if report else None
    for record in read_manifest(bundle).steps:
        if record.step == culprit.step if culprit else record.suspect:
            for feed in record.feeds:
                indices = feed.indices or []
                if culprit:
                    accused = [index for index in culprit.dataset_indices or () if index in indices]
                    indices = [*accused, *indices[:_BESIDE_THE_CULPRIT]]
                if feed.indices and feed.length:
                    indices = [*indices, *range(0, feed.length, feed.length // _SPREAD + 1)]
                name = loader_name(record.step.stage, record.step.dataloader_idx, feed.path)
                wanted.setdefault(name, []).extend(indices)
    found = {name: read(loaders[name], indices) for name, indices in wanted.items() if name in loaders}
    add_file(bundle, _FILE, json.dumps(found))


def saved_readings(crashes: Sequence[Crash]) -> dict[str, Readings]:
    """By loader. A bundle has none after an abort."""
    found: dict[str, Readings] = {}
    for bundle, _ in crashes:
        with suppress(OSError, ValueError):
            for name, readings in json.loads((bundle / _FILE).read_bytes()).items():
                found.setdefault(name, {}).update(readings)
    return found


def changed_records(loader: Any, before: Readings) -> tuple[list[int], int]:
    """Those that now read differently, and how many were compared."""
    now = read(loader, list(map(int, before)))
    random = {field for each in (*before.values(), *now.values()) for field, digest in each.items() if digest is None}
    changed = [
        int(index)
        for index, reading in now.items()
        if any(reading.get(field) != before[index].get(field) for field in {*reading, *before[index]} - random)
    ]
    return changed, len(now)


def read(loader: Any, indices: list[int]) -> Readings:
    """In a fork, so that the dataset's caches, files and generators stay as they were. It gives what time allows."""
    if sys.platform != "linux" or not indices:
        return {}
    found, deadline = {}, time.monotonic() + _SECONDS
    worker = DataLoader(
        _Digests(loader),
        batch_size=None,
        sampler=list(dict.fromkeys(indices)),
        num_workers=1,
        timeout=_SECONDS,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or starting it would draw from the script's
    )
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # the dataset may fail or hang
        for index, reading in worker:
            found[str(index)] = reading
            if time.monotonic() > deadline:
                break
    return found


class _Digests(Dataset[tuple[int, Reading]]):
    """Gives the digests of a loader's items in their place."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getitem__(self, index: int) -> tuple[int, Reading]:
        once, again = self._read(index), self._read(index)
        return index, {field: digest if again.get(field) == digest else None for field, digest in once.items()}

    def _read(self, index: int) -> dict[str, str]:
        rng.reseed(0, CPU)
        is_batched = self._loader.batch_sampler is None and not isinstance(next(iter(self._loader.sampler)), int)
        item = self._loader.dataset[[index] if is_batched else index]
        fields = {suffix: part for suffix, _, part in children(item)} or {"": item}
        return {field: short(Digester(lambda _: False).of(part)) for field, part in fields.items()}
