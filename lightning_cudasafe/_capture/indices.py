"""Learn the dataset indices of each batch. Torch offers no way, so this uses DataLoader's private names."""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import count
from operator import index
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from .._base.patches import Patches
from .._bundle.containers import ROOT, walk
from .spool.notes import FeedNote


class _RecordingSampler:
    """Only a loader's iterator ever holds one of these."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.drawn: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.drawn = deque()
        return self._record(iter(self.sampler), self.drawn)  # iter() now, as the loader would: it may draw a seed

    @staticmethod
    def _record(batches: Iterator[Any], drawn: deque[Any]) -> Iterator[Any]:
        for indices in batches:
            drawn.append(_as_integers(indices))
            yield indices


def _as_integers(indices: Any) -> list[int] | None:
    try:
        return list(map(index, indices)) if hasattr(indices, "__len__") else None
    except TypeError:  # a sampler may yield any key that its dataset accepts
        return None


class _WatchedLoader:
    """Owns the patches on one loader and its iterators, and its latest batches' indices."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.has_fed = False
        self.given: deque[tuple[Any, list[int] | None]] = deque(maxlen=2)  # Lightning fetches at most one ahead
        self._has_indices = not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.patches = Patches()
        self.patches.wrap(loader, "_get_iterator", self._make_iterator)
        self.patches.callback(self._unwatch)
        if loader._iterator is not None:  # persistent workers, from an earlier run
            self._watch(loader._iterator, self._recording_sampler())

    def _recording_sampler(self) -> _RecordingSampler | None:
        return _RecordingSampler(self.loader._index_sampler) if self._has_indices else None

    def _make_iterator(self, make: Callable[[], Any]) -> Any:
        sampler = self._recording_sampler()
        with Patches() as briefly:  # workers are handed indices while the iterator is being built
            if sampler is not None:
                briefly.set(self.loader, "sampler" if self.loader.batch_sampler is None else "batch_sampler", sampler)
            iterator = make()
        self._watch(iterator, sampler)
        return iterator

    def _watch(self, iterator: Any, sampler: _RecordingSampler | None) -> None:
        fetch, owner = iterator._next_data.__func__, weakref.ref(iterator)  # a cycle would keep the workers alive

        def next_data() -> Any:
            try:
                batch = fetch(owner())
            finally:
                indices = sampler.drawn.popleft() if sampler is not None and sampler.drawn else None
            self.given.append((batch, indices))
            self.has_fed = True
            return batch

        iterator._next_data = next_data
        if sampler is not None:
            iterator._index_sampler = sampler
        self._iterators.add(iterator)

    def _unwatch(self) -> None:
        for iterator in self._iterators:
            del iterator._next_data
            iterator._index_sampler = self.loader._index_sampler


class LoaderIndices:
    """Owns the watched loaders, by the numbers that the manifest gives them."""

    def __init__(self) -> None:
        self._watched: dict[int, _WatchedLoader] = {}
        self._numbers = count()

    def watch(self, loader: Any, in_use: Collection[Any]) -> None:
        """Forgets loaders that are no longer `in_use`: a run that reloads them each epoch must not pile them up."""
        for number, watched in list(self._watched.items()):
            if watched.has_fed and not any(watched.loader is used for used in (loader, *in_use)):
                self._watched.pop(number).patches.close()
        if isinstance(loader, DataLoader) and all(known.loader is not loader for known in self._watched.values()):
            self._watched[next(self._numbers)] = _WatchedLoader(loader)

    def loaders(self) -> dict[int, DataLoader[Any]]:
        return {number: watched.loader for number, watched in self._watched.items()}

    def of(self, batch: Any) -> list[FeedNote]:
        """Matched by identity, so that prefetching or combined loaders cannot shift indices to another batch."""
        feeds = []
        for number, watched in self._watched.items():
            for position, (given, indices) in enumerate(watched.given):
                path = ROOT if given is batch else next((path for path, part in walk(batch) if part is given), None)
                if path is not None:
                    size = watched.loader.batch_size if indices is None else len(indices)
                    feeds.append((path, number, watched.loader.collate_fn is default_collate, size, indices))
                    del watched.given[position]
                    break
        return feeds

    def close(self) -> None:
        for watched in self._watched.values():
            watched.patches.close()
