"""What an investigation works with: the bundle, a time budget, and a way to run trials."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from .._bundle import revive
from .._bundle.integrity import read_collation
from .._bundle.manifest import Feed, Manifest, StepRecord
from .._diagnose.layout import Collated, Layout, find_layout
from .._replay.placing import TrialProcesses
from .._replay.trial import Outcome, Stage, Trial

_PEERS = 4


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Share:
    """The samples that one loader put into one step."""

    record: StepRecord
    root: str
    layout: Layout | None
    indices: list[int] | None  # in the batch's order
    order_checked: bool
    healthy: list[Layout]  # other batches of the same loader, nearest first
    healthy_batch: Any  # the nearest one whole, or None


class Bench:
    def __init__(
        self,
        stage: Stage,
        manifest: Manifest,
        processes: TrialProcesses,
        time_limit: float,
        progress: Callable[[str], None],
    ) -> None:
        self.stage, self.manifest, self._processes = stage, manifest, processes
        self.records = {record.serial: record for record in manifest.steps}
        self._deadline, self._progress = time.monotonic() + time_limit, progress
        self._trials = 0
        self.recorded = cache(self._load)

    def run(self, trial: Trial, purpose: str, share_of_time: float = 1) -> Outcome:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        self._trials += 1
        self._progress(f"{purpose} (trial {self._trials})")
        return self._processes.run(self.stage, trial, left * share_of_time)

    def shares(self, serial: int, healthy_before: int) -> list[Share]:
        """Steps before `healthy_before` may lend their samples."""
        record = self.records[serial]
        return [self._share(record, feed, healthy_before) for feed in _feeds(record)]

    def _share(self, record: StepRecord, feed: Feed, healthy_before: int) -> Share:
        alike = [
            (other, its_feed)
            for other in sorted(self.manifest.steps, key=lambda other: abs(other.serial - record.serial))
            for its_feed in _feeds(other)
            if other is not record and _is_same_source(record, feed, other, its_feed)
        ]
        healthy = [pair for pair in alike if pair[0].serial < min(healthy_before, record.serial)][:_PEERS]
        healthy += [pair for pair in alike if record.serial < pair[0].serial < healthy_before][: _PEERS - len(healthy)]
        own, peers = self._collated(record, feed), [self._collated(*pair) for pair in healthy or alike[:_PEERS]]
        layout = find_layout(own, peers)
        donors = [find_layout(peer, [own, *peers]) for peer in peers] if healthy else []
        indices, checked = self._indices(record, feed)
        if layout is None or indices is None or len(indices) != layout.size:
            indices = None
        laid_out = [donor for donor in donors if donor is not None]
        return Share(record, feed.path, layout, indices, checked, laid_out, peers[0].batch if healthy else None)

    def _collated(self, record: StepRecord, feed: Feed) -> Collated:
        probes = [probe for probe in self._probes if probe["loader"] == feed.loader]
        axes = {path: axis for probe in reversed(probes) for path, axis in probe["axes"].items()}
        return Collated(self.recorded(record.serial)["batch"], feed.path, feed.size, feed.default_collate, axes)

    def _indices(self, record: StepRecord, feed: Feed) -> tuple[list[int] | None, bool]:
        probes = {probe["serial"]: probe["indices"] for probe in self._probes if probe["loader"] == feed.loader}
        if record.serial in probes:
            return probes[record.serial], True
        drawn = {step.serial: f.indices for step in self.manifest.steps for f in step.feeds if f.loader == feed.loader}
        keeps_order = all(indices == drawn[serial] for serial, indices in probes.items())
        return feed.indices if keeps_order else None, feed.default_collate or bool(probes) or feed.size == 1

    @cached_property
    def _probes(self) -> list[dict[str, Any]]:
        return read_collation(self.stage.folder)

    def _load(self, serial: int) -> Any:
        return revive.load_step(self.stage.folder / self.records[serial].file)


def _feeds(record: StepRecord) -> list[Feed]:
    """A batch that came from something other than a DataLoader is one share, of which nothing is known."""
    return record.feeds or [Feed("batch", -1, False, None, None)]


def _is_same_source(record: StepRecord, feed: Feed, other: StepRecord, its_feed: Feed) -> bool:
    def source(of: StepRecord, share: Feed) -> tuple[str, int, str]:
        return of.step.stage.replace("sanity_check", "validate"), of.step.dataloader_idx, share.path

    return source(record, feed) == source(other, its_feed)
