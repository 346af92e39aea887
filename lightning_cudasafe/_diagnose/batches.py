"""A bundle's batches, split by loader, each with the healthy ones whose samples can replace its own."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from torch.utils.data import default_collate

from .._bundle import revive
from .._bundle.integrity import lost_files
from .._bundle.manifest import CAUGHT, Feed, Manifest, StepInfo, collate_file, dataset_sample_file, items_file
from .._bundle.migrate import read_collation
from .._data.dataset_sample import DatasetSample, ReadItems
from .._data.records import OWN
from .._ops.layout import Collated, Layout, axes_of, find_layout, is_equal, leaves_of
from .._replay.guard import kept_alive
from .._replay.trial import Trial
from .._report.model import Record
from .matching import Matcher
from .samples import Items, Rows

PEERS = 4  # healthy batches that one is compared with
_STEPS_IN_MEMORY = 8  # a step and its peers, and some to spare; an epoch would not fit


class LoaderBatch:
    """The samples that one loader put into one step. Everything is loaded when it is first asked for."""

    def __init__(self, batches: "Batches", info: StepInfo, feed: Feed, healthy_before: int, altered: object) -> None:
        self.info = info
        self.feed = feed
        self.root = feed.path
        self._batches = batches
        self._healthy_before = healthy_before
        self._altered = altered

    @property
    def batch(self) -> object:
        return self._batches.load(self.info.file)["batch"] if self._altered is None else self._altered

    @cached_property
    def healthy(self) -> list["LoaderBatch"]:
        """The same loader's batches in steps that passed: the earlier ones first, and of those the nearest."""
        passed = [other for other in self._alike if self._batches.has_passed(other.info, self._healthy_before)]
        return sorted(passed, key=lambda other: other.info.serial > self.info.serial)

    @cached_property
    def layout(self) -> Layout | None:
        return find_layout(self._collated, [peer._collated for peer in (self.healthy or self._alike)[:PEERS]])

    @cached_property
    def rows(self) -> Rows | None:
        """The batch as rows, if its layout is known.

        Their indices serve only to keep a record from replacing itself. `item_in` gives the ones that are proved.
        """
        return Rows(self.layout, self.feed.indices, self.root == "batch") if self.layout else None

    @cached_property
    def items(self) -> Items | None:
        saved = self._saved
        indices = self.feed.indices
        if not (saved and indices) or self._altered is not None:
            return None
        return Items(saved, self._batches.collate(self.feed.loader), indices, self.batch, self.root)

    @cached_property
    def matcher(self) -> Matcher | None:
        return Matcher(self.layout, self.items) if self.layout and self.items else None

    def item_in(self, row: int) -> int | None:
        """Return the place in the sampler's list of the item that this row is shown to be, or None.

        Under torch's own collate function that is the row's place, unless the other rows are their items and this one
        is not. Under any other, the row must be exactly one item, and the function must keep items apart.
        """
        indices = self.feed.indices
        layout = self.layout
        if not (indices and layout):
            return None
        if self.feed.changed and layout.size == 1:  # no other rows show which fields tell items apart
            return 0 if len(indices) == 1 and self.matcher and self.matcher.is_whole(0, 0) else None
        if self.feed.default_collate or len(indices) == layout.size == 1:
            is_whole = len(indices) == layout.size
            return row if is_whole and not (self.matcher and self.matcher.is_refuted(row)) else None
        if self.matcher:
            return self.matcher.item_in(row)
        order = self._batches.probed_order(self.info, self.feed)
        return indices.index(order[row]) if order and len(order) == layout.size else None

    def source_of(self, item: int) -> str:
        sources = self._saved.get("sources")
        return str(sources[item]) if sources else OWN

    def record_of(self, item: int) -> Record:
        if records := self._saved.get("records"):
            return Record(**records[item])
        return self.feed.record_at(item)

    @cached_property
    def _saved(self) -> ReadItems:
        """What was read from the dataset for this batch after the crash. It is empty if nothing was."""
        return self._batches.items(self.info).get(self.feed.loader, {})

    @cached_property
    def _alike(self) -> list["LoaderBatch"]:
        """The same loader's batches in the other steps, nearest first."""
        nearest = sorted(self._batches.steps, key=lambda other: abs(other.serial - self.info.serial))
        return [
            LoaderBatch(self._batches, other, feed, self._healthy_before, None)
            for other in nearest
            for feed in feeds_of(other)
            if other.serial != self.info.serial and source(self.info, self.feed) == source(other, feed)
        ]

    @cached_property
    def _collated(self) -> Collated:
        feed = self.feed
        known = self._batches.axes
        if feed.changed:
            return Collated(self.batch, feed.path, feed.size, False, self._axes_shown_by_contents())
        needs_axes = feed.loader not in known and not feed.default_collate
        if needs_axes and self.items and self.items.size > 1 and self._alone:
            known[feed.loader] = axes_of(self.batch, self._alone, self.root)
        return Collated(self.batch, feed.path, feed.size, feed.default_collate, known.get(feed.loader))

    @cached_property
    def _alone(self) -> list[object]:
        return [batch for batch in self.items.alone if batch is not None] if self.items else []

    def _axes_shown_by_contents(self) -> dict[str, int] | None:
        """Return each tensor's batch axis, or None unless every tensor has the items' rows.

        The contents must show it, since the loop may have transposed the batch or added to it.
        """
        axes = axes_of(self.batch, self._alone, self.root) if self._alone else {}
        items = list(map(leaves_of, self._alone))
        for path, leaf in leaves_of(self.batch, self.root).items():
            if leaf.dim() and path not in axes:
                return None
            is_ambiguous = leaf.dim() and leaf.shape.count(leaf.shape[axes[path]]) > 1
            if is_ambiguous and not any(is_equal(leaf.narrow(axes[path], 0, 1), item.get(path)) for item in items):
                return None
        return axes or None


class Batches:
    """Loads a bundle's batches and items, keeps a few in memory, and knows which steps can supply replacements."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._probes = read_collation(folder)
        self.steps = manifest.steps
        self.lost = lost_files(folder, manifest)
        self.unhealthy: set[int] = set()  # steps that passed, though they hold a bad value
        self.cleared: set[int] = set()  # later steps that a bisect has seen pass
        self.axes: dict[int, dict[str, int]] = {
            probe["loader"]: probe["axes"] for probe in self._probes if probe["axes"]
        }
        self.load = lru_cache(_STEPS_IN_MEMORY)(lambda file: revive.load_step(folder / file))
        self.collate = lru_cache(self._load_collate)

    def of(self, trial: Trial, info: StepInfo, healthy_before: int) -> list[LoaderBatch]:
        """Return a step's batches as `trial` has them. Steps before `healthy_before` can supply replacements."""
        altered = trial.batches.get(info.serial)
        return [LoaderBatch(self, info, feed, healthy_before, altered) for feed in feeds_of(info)]

    def has_passed(self, info: StepInfo, before: int) -> bool:
        if CAUGHT in info.then:
            return False
        return info.serial in self.cleared or (info.serial < before and info.serial not in self.unhealthy)

    def items(self, info: StepInfo) -> dict[int, ReadItems]:
        with suppress(Exception):  # their classes may not import here
            if info.serial in self.manifest.items:
                return dict(self._load_optional(items_file(info.serial)))
        return {}

    def dataset_sample(self, loader: int) -> DatasetSample | None:
        with suppress(Exception):
            if loader in self.manifest.dataset_samples:
                return DatasetSample(**self._load_optional(dataset_sample_file(loader)))
        return None

    def probed_order(self, info: StepInfo, feed: Feed) -> list[int] | None:
        """Return the rows' dataset indices as a probe found them, in a bundle from before items were saved."""
        probes = (probe for probe in self._probes if (probe["serial"], probe["loader"]) == (info.serial, feed.loader))
        return next((probe["indices"] for probe in probes), None)

    def _load_collate(self, loader: int) -> Callable[[Any], Any] | None:
        def collate_in_replay(items: Any) -> Any:
            with kept_alive():
                return collate(items)

        with suppress(Exception):
            if loader in self.manifest.collates:
                collate = self._load_optional(collate_file(loader))
                return collate_in_replay
        is_torchs = any(feed.loader == loader and feed.default_collate for step in self.steps for feed in step.feeds)
        return default_collate if is_torchs and collate_file(loader) in self.lost else None

    def _load_optional(self, file: str) -> Any:
        if file in self.lost:
            raise FileNotFoundError(file)
        return revive.load(self.folder / file)


def feeds_of(info: StepInfo) -> list[Feed]:
    """Return a step's feeds. A batch that came from no DataLoader counts as one feed, of which nothing is known."""
    return info.feeds or [Feed("batch", loader=-1, default_collate=False, size=None, indices=None)]


def source(info: StepInfo, feed: Feed) -> tuple[str, int, int, str]:
    """Return a key that is equal for the batches of one loader in one loop."""
    return *info.loop, feed.path
