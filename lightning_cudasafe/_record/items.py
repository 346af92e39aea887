"""After a crash, read the steps' items from their datasets again, and save them with the collate functions.

A replay can then swap items and collate again, whatever the collate function does with them.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from .._bundle import revive
from .._bundle.containers import copied
from .._bundle.manifest import Feed, Manifest, StepInfo, collate_file, dataset_sample_file, items_file, read_manifest
from .._bundle.pickling import Pickled, take_apart
from .._bundle.saving import put_file
from .._data.dataset_sample import SAMPLE, WHOLE, ReadItems, ReadLimit, read_items, records_to_count
from .._data.records import READINGS, Describe, read_item
from .._ops.layout import is_same_batch
from .._util import rng
from .snapshots.state import StatePickler

_READ_AGAIN = 4  # steps; further readings show what is random in an item
_ROOM_FOR_READINGS = 32 * 2**20  # of one step
_TIME_FOR_READINGS = 1  # seconds, for one step
_WAIT_FOR_THE_DATASET_SAMPLE = 2.5  # times the seconds for which it reads, since it must be written too
_MOST_DEFAULT_COLLATED = 64  # steps; their rows are their items, so reading them adds only the records' names
_BEFORE_NONFINITE = 8  # steps


class _File(NamedTuple):
    """A file that is to be added to the bundle."""

    name: str
    number: int  # the serial of its step, or the number of its loader
    pickled: Pickled


@dataclass(frozen=True)
class SavedItems:
    """The steps whose items were written, and the loaders whose collate functions and dataset samples were."""

    serials: list[int]
    loaders: list[int]
    dataset_samples: list[int]
    files: dict[str, list[int]]  # with their sizes and checksums

    def listed_in(self, manifest: Manifest) -> Manifest:
        return replace(manifest, items=self.serials, collates=self.loaders, dataset_samples=self.dataset_samples)


@dataclass(frozen=True)
class ItemSaver:
    """Reads steps for `seconds`, or until it has written `room` bytes. The dataset sample has its own limits."""

    loaders: Mapping[int, DataLoader[Any]]
    pickler: StatePickler
    describe: Describe | None
    takes_dataset_sample: bool = True
    seconds: float = 10
    room: int = 256 * 2**20

    def save(self, folder: Path, steps: list[StepInfo], keep: Callable[[SavedItems], None]) -> None:
        """Add the items, collate functions and dataset samples to the bundle, and tell `keep` what was written.

        `steps` has the likeliest first. `keep` is called early too, in case reading more records kills the process.
        """
        saved = SavedItems([], [], [], {})
        lock = threading.Lock()
        deadline = time.monotonic() + self.seconds
        given_up = threading.Event()
        limit = _limit_for(folder)
        portable: dict[int, bool] = {}  # whether a loader's collate function will surely work in a replay

        def write(file: _File, listed: list[int]) -> None:
            with lock:
                if not given_up.is_set():
                    saved.files[file.name] = put_file(folder, file.name, map(bytes, file.pickled.buffers()))
                    listed.append(file.number)

        def write_all() -> None:
            with suppress(OSError):
                for file in self._files(steps, portable):
                    write(file, saved.serials if file.name == items_file(file.number) else saved.loaders)
                    written = sum(size for size, _ in saved.files.values())
                    if time.monotonic() > deadline or written > self.room:
                        break
                with lock:
                    if given_up.is_set():
                        return
                    keep(saved)
                if self.takes_dataset_sample:
                    for file in self._dataset_samples(steps, portable, limit):
                        write(file, saved.dataset_samples)

        states = rng.StateReader(revive.CPU).read()
        thread = threading.Thread(target=write_all, daemon=True)  # a dataset may hang
        thread.start()
        thread.join(self.seconds + _WAIT_FOR_THE_DATASET_SAMPLE * limit.seconds)
        rng.set_states(states, revive.CPU)
        with lock:
            given_up.set()
            keep(saved)

    def _files(self, steps: list[StepInfo], portable: dict[int, bool]) -> Iterator[_File]:
        """Yield each step's items, and each loader's collate function when it is first met. Fills in `portable`."""
        for place, step in enumerate(steps):
            found = {}
            for feed in step.feeds:
                if not feed.indices or feed.loader not in self.loaders:
                    continue
                if feed.default_collate and place >= _MOST_DEFAULT_COLLATED:
                    continue
                with suppress(Exception):  # the user's dataset may not work outside its workers
                    if feed.loader not in portable:
                        portable[feed.loader] = False
                        loader = self.loaders[feed.loader]
                        if loader.batch_sampler is not None:
                            collate = self.pickler.pickle_function(loader.collate_fn)
                            portable[feed.loader] = set(collate.placeholders) <= {"Trainer"}
                            yield _File(collate_file(feed.loader), feed.loader, collate)
                    found[feed.loader] = self._read(feed, portable[feed.loader], again=place < _READ_AGAIN)
            if found:
                with suppress(Exception):
                    yield _File(items_file(step.serial), step.serial, take_apart(found, {}))

    def _dataset_samples(self, steps: list[StepInfo], portable: dict[int, bool], limit: ReadLimit) -> Iterator[_File]:
        passed = [step for step in steps if not step.suspect]
        suspect_loaders = {feed.loader for step in steps if step.suspect for feed in step.feeds}
        for number in suspect_loaders & portable.keys():
            with suppress(Exception):
                order, total = records_to_count(self.loaders[number], left_out=_drawn(passed, number))
                dataset_sample = read_items(self.loaders[number], order, portable[number], limit)
                dataset_sample["total"] = total
                yield _File(dataset_sample_file(number), number, take_apart(dataset_sample, {}))

    def _read(self, feed: Feed, is_collate_portable: bool, again: bool) -> ReadItems:
        loader = self.loaders[feed.loader]
        indices = feed.indices or []
        dataset: Any = loader.dataset
        if loader.batch_sampler is None:  # the sampler gives lists, and the dataset does the collating
            return {"alone": [loader.collate_fn(dataset[[index]]) for index in indices]}
        began = time.monotonic()
        items, records, sources = zip(*(read_item(dataset, index, self.describe) for index in indices), strict=True)
        found: ReadItems = {"items": list(items), "records": list(map(asdict, records)), "sources": list(sources)}
        if again:
            affordable = min(
                _TIME_FOR_READINGS / max(time.monotonic() - began, 1e-9),
                _ROOM_FOR_READINGS / take_apart(items, {}).nbytes,
            )
            most = min(int(affordable), READINGS - 1)
            # Items that are collated again take the place of the run's, which only a second reading can justify.
            if not feed.default_collate:
                most = max(most, 1)
            with suppress(Exception):
                found |= _further_readings(dataset, indices, found["items"], most)
        if not is_collate_portable:
            with suppress(Exception):
                found["alone"] = [loader.collate_fn([copied(item)]) for item in items]
        return found


def _further_readings(dataset: Any, indices: list[int], first: list[object], most: int) -> ReadItems:
    """Read the items up to `most` more times. Once is enough for a dataset that gives the same items each time."""
    if not most:
        return {}
    second = [dataset[index] for index in indices]
    is_steady = all(map(is_same_batch, first, second))
    remaining = 0 if is_steady else most - 1
    return {"again": second, "more": [[dataset[index] for index in indices] for _ in range(remaining)]}


def _limit_for(folder: Path) -> ReadLimit:
    """Return how much of the dataset to read. Only a job that would skip records by itself gets more than a sample."""
    return SAMPLE if read_manifest(folder).setup.experiment is None else WHOLE


def _drawn(steps: list[StepInfo], loader: int) -> set[int]:
    return {index for step in steps for feed in step.feeds if feed.loader == loader for index in feed.indices or ()}


def likeliest_first(steps: list[StepInfo]) -> list[StepInfo]:
    """Order the steps by how likely a diagnosis is to need their items.

    Suspects go from the oldest. Healthy steps go backwards, but those just before the first non-finite loss come first.
    Two of each kind precede the rest.
    """
    first_nonfinite = next((step.serial for step in steps if step.finite_loss is False), -1)
    suspects = [s for s in steps if s.suspect]
    healthy = [s for s in reversed(steps) if not s.suspect]
    healthy.sort(key=lambda step: not 0 <= first_nonfinite - step.serial <= _BEFORE_NONFINITE)
    return [*suspects[:2], *healthy[:2], *suspects[2:], *healthy[2:]]
