"""A bundle's batches, split by loader, each with healthy ones beside it that can lend their samples."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from .._bundle import revive
from .._bundle.integrity import read_collation
from .._bundle.manifest import Feed, Manifest, StepRecord
from .._replay.trial import Trial
from .._trace.layout import Collated, Layout, find_layout

_PEERS = 4
_STEPS_IN_MEMORY = 8  # a step and its peers, and some to spare; an epoch would not fit


@dataclass(frozen=True)
class LoaderBatch:
    """The samples that one loader put into one step."""

    record: StepRecord
    root: str
    layout: Layout | None
    indices: list[int] | None  # in the batch's order
    order_checked: bool
    healthy: list[Layout]  # other batches of the same loader, nearest first
    healthy_batch: Any  # the nearest one whole, or None


class Batches:
    """Owns the few steps that are loaded, and the knowledge of which steps may not lend their samples."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._steps, self._probes = manifest.steps, read_collation(folder)
        self.unhealthy: set[int] = set()  # steps that a bisect has gone past
        self.cleared: set[int] = set()  # later steps that it has seen pass
        self.load = lru_cache(_STEPS_IN_MEMORY)(lambda file: revive.load_step(folder / file))

    def of(self, trial: Trial, record: StepRecord, healthy_before: int) -> list[LoaderBatch]:
        """As `trial` has them. Steps before `healthy_before` may lend their samples."""
        return [self._of_loader(trial, record, feed, healthy_before) for feed in _feeds(record)]

    def _of_loader(self, trial: Trial, record: StepRecord, feed: Feed, healthy_before: int) -> LoaderBatch:
        alike = [
            (other, its_feed)
            for other in sorted(self._steps, key=lambda other: abs(other.serial - record.serial))
            for its_feed in _feeds(other)
            if other.serial != record.serial and _source(record, feed) == _source(other, its_feed)
        ]
        lending = {step.serial for step in self._steps if step.serial < healthy_before} - self.unhealthy | self.cleared
        passed = [pair for pair in alike if pair[0].serial in lending]
        healthy = sorted(passed, key=lambda pair: pair[0].serial > record.serial)[:_PEERS]
        own = self._collated(record, feed, trial.batches.get(record.serial))
        peers = [self._collated(*pair) for pair in healthy or alike[:_PEERS]]
        layout = find_layout(own, peers)
        donors = [donor for peer in peers if healthy and (donor := find_layout(peer, [own, *peers]))]
        indices, checked = self._indices(record, feed)
        if layout is None or indices is None or len(indices) != layout.size:
            indices = None
        return LoaderBatch(record, feed.path, layout, indices, checked, donors, peers[0].batch if healthy else None)

    def _collated(self, record: StepRecord, feed: Feed, altered: Any = None) -> Collated:
        probes = [probe for probe in self._probes if probe["loader"] == feed.loader]
        axes = {path: axis for probe in reversed(probes) for path, axis in probe["axes"].items()}
        batch = self.load(record.file)["batch"] if altered is None else altered
        return Collated(batch, feed.path, feed.size, feed.default_collate, axes)

    def _indices(self, record: StepRecord, feed: Feed) -> tuple[list[int] | None, bool]:
        probes = {probe["serial"]: probe["indices"] for probe in self._probes if probe["loader"] == feed.loader}
        if record.serial in probes:
            return probes[record.serial], True
        drawn = {step.serial: f.indices for step in self._steps for f in step.feeds if f.loader == feed.loader}
        keeps_order = all(indices == drawn[serial] for serial, indices in probes.items())
        return feed.indices if keeps_order else None, feed.default_collate or bool(probes) or feed.size == 1


def _feeds(record: StepRecord) -> list[Feed]:
    """A batch that came from something other than a DataLoader counts as one loader's, of which nothing is known."""
    return record.feeds or [Feed("batch", -1, False, None, None)]


def _source(record: StepRecord, feed: Feed) -> tuple[str, int, str]:
    return record.step.stage.replace("sanity_check", "validate"), record.step.dataloader_idx, feed.path
