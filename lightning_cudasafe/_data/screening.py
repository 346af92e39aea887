"""Narrow a loader's records down to those that may break a crash's rule, within a time limit and bounded memory."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import DataLoader

from .._bundle.manifest import CAUGHT, Feed, Manifest, read_manifest
from .._report.model import Culprit, Value
from .._report.report import Report
from .chosen import in_groups, is_batched
from .dataset_sample import WHOLE, DatasetSample, ReadLimit, read_items, records_to_count
from .field_check import field_check
from .indices import Loaders
from .refusal import CannotScan
from .sweep import sweep

_MOST_AT_ONCE = 2**16  # records in one sweep
_GROWTH = 4  # from one sweep to the next, while the time allows
_SHARE_FOR_READING = 0.7  # of the time. The rest is for trials


@dataclass(frozen=True)
class Question:
    """Asks the process that has the dataset for the records that may share this report's fault."""

    report: Report
    seconds: float
    is_collate_portable: bool | None = None  # None if there will be no trials, and so no items are needed


@dataclass(frozen=True)
class Reread:
    """Asks the process that has the dataset to read some items once more."""

    loader: int
    indices: list[int]


@dataclass(frozen=True)
class Screening:
    """What reading the records has shown, and what it leaves for trials."""

    total: int | None  # records that the loader can give
    passed_in_the_run: int
    cleared: int = 0  # other records, whose field holds no bad value
    values: dict[int, list[Value]] | None = None  # the bad ones, by dataset index. None if no field could be checked
    items: DatasetSample = field(default_factory=DatasetSample)  # the suspects, as far as they fit the limits


def in_dataset(loaders: Loaders, folder: Path, question: Question) -> Screening:
    """Screen the run's own dataset, in the process that crashed."""
    culprit, feed, passed = _known(read_manifest(folder), question.report)
    loader = loaders[feed.loader]
    began = time.monotonic()
    own = list(dict.fromkeys(culprit.dataset_indices or ()))
    order, total = records_to_count(loader, left_out={*passed, *own})
    screening = _by_field(loader, chain(own, order), folder, question, Screening(total, len(passed)))
    if question.is_collate_portable is None:
        return screening
    if screening.values is None:
        wanted, _ = records_to_count(loader, left_out={*passed, *own})
        seconds = question.seconds / 2
    else:
        wanted = iter(screening.values)
        seconds = (question.seconds - (time.monotonic() - began)) / 2
    items = read_items(loader, wanted, question.is_collate_portable, ReadLimit(WHOLE.records, seconds))
    return replace(screening, items=items)


def in_dataset_sample(
    dataset_sample: DatasetSample, collate: Callable[[Any], Any] | None, folder: Path, question: Question
) -> Screening:
    """Screen only the records that the bundle holds, for a replay away from the run."""
    _, feed, passed = _known(read_manifest(folder), question.report)
    indices = [index for index in dataset_sample["indices"] if index not in passed]
    form: Literal["items", "alone"] = "items" if "items" in dataset_sample else "alone"
    records: Any = dict(zip(dataset_sample["indices"], dataset_sample.get(form, ()), strict=True))
    if form == "items":
        loader = DataLoader(records, feed.size, sampler=indices, collate_fn=collate)
    else:
        loader = DataLoader(records, None, sampler=indices, collate_fn=lambda batch: batch)
    unchecked = Screening(dataset_sample.get("total", feed.length), len(passed))  # older bundles have no total
    screening = _by_field(loader, iter(indices), folder, question, unchecked)
    suspects: DatasetSample = {"indices": indices}
    suspects[form] = [records[index] for index in indices]
    return replace(screening, items=suspects)


def _known(manifest: Manifest, report: Report) -> tuple[Culprit, Feed, set[int]]:
    """Return the culprit, what its loader gave, and that loader's records which had passed before it."""
    culprit = report.culprit
    assert culprit is not None
    feed = manifest.feed_of(culprit)
    passed = set[int]()
    for info in manifest.steps:
        if info.step == culprit.step:
            break
        if not info.suspect and CAUGHT not in info.then:
            passed.update(index for each in info.feeds if each.loader == feed.loader for index in each.indices or ())
    return culprit, feed, passed.difference(culprit.dataset_indices or ())


def _by_field(
    loader: DataLoader[Any], order: Iterator[int], folder: Path, question: Question, unchecked: Screening
) -> Screening:
    """Check the records' field until time runs out. Returns `unchecked` if no field shows the bad value."""
    deadline = time.monotonic() + question.seconds * _SHARE_FOR_READING
    manifest = read_manifest(folder)
    values = dict[int, list[Value]]()
    checked = 0
    with suppress(CannotScan):
        check = field_check(folder, manifest, question.report)
        assert question.report.culprit is not None
        size = manifest.feed_of(question.report.culprit).size or 1
        count = size
        while len(values) < WHOLE.records:
            indices = list(islice(order, count))
            if not indices:
                break
            began = time.monotonic()
            swept = sweep(loader, check, in_groups(indices, size) if is_batched(loader) else indices)
            values |= swept.bad
            checked += min(swept.records, len(indices)) - len(swept.unexplained)
            now = time.monotonic()
            if swept.error and swept.unexplained and not values:  # its collate function needs whole batches
                return unchecked
            if swept.error or not swept.records or now > deadline:
                break
            affordable = count * (deadline - now) / (now - began + 1e-9) / 2
            count = max(int(min(affordable, count * _GROWTH, _MOST_AT_ONCE)) // size, 1) * size
        return replace(unchecked, cleared=checked - len(values), values=values) if checked > 0 else unchecked
    return unchecked
