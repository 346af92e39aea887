"""Learn the dataset indices of each batch. Torch has no call for that, so this listens to its iterators through `tap`.

Loaders, samplers and iterators stay the user's own objects, and nothing of theirs is called.
"""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count
from operator import index
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from .._bundle.containers import ROOT, stored_parts
from .._bundle.manifest import Feed
from .._bundle.revive import CPU
from .._util.bugs import passes_on
from .._util.patches import Patches
from .._util.rng import StateReader
from . import tap
from .datasets import column_checksums, from_the_start
from .lengths import known_length
from .places import LoaderPlace, Plain
from .records import is_wrapper, locate

Indices = list[int] | None
Loaders = dict[int, DataLoader[Any]]  # by the number that a Feed gives each

_ITERATES = ("__iter__", "_get_iterator")
_open: list["LoaderIndices"] = []  # of all runs in this process that watch every loader


@dataclass
class _WatchedLoader:
    """One loader, and its latest batches with their indices."""

    loader: DataLoader[Any]  # or a copy of it
    original: weakref.ref[DataLoader[Any]]
    has_indices: bool
    is_stock: bool  # each row is the item at the sampler's index, unless the collate function is the user's
    is_wrapped: bool  # its dataset is a Subset or the like
    length: int | None  # of its dataset
    columns: dict[str, str] | None
    has_fed: bool = False
    places: list[LoaderPlace] = field(default_factory=list)  # of its iterators, the one that was used last at the end
    sought: deque[Plain | None] = field(default_factory=deque)  # the places at which its next iterators begin
    given: deque[tuple[Any, Indices]] = field(default_factory=deque)


class _Pass(NamedTuple):
    """One iterator. A loader has several at once if it serves two stages, or two parts of a batch."""

    iterator: weakref.ref[Any]
    watched: _WatchedLoader
    drawn: deque[Indices]
    place: LoaderPlace | None


class _Thread(threading.local):
    """What one run knows of the calling thread."""

    is_own = False  # the run's loop has run in it


class LoaderIndices:
    """Tracks what the iterators of a run's loaders draw, and says which dataset indices went into a batch."""

    def __init__(self, *, watches_all: bool = False) -> None:
        """With `watches_all`, it watches every loader that starts, and does not track their places for resuming."""
        self._watches_all = watches_all
        self.ahead = 2  # batches that may have been given and not yet asked about; Lightning fetches one ahead
        self.fetches = 0
        self._latest: _WatchedLoader | None = None
        self._watched: dict[int, _WatchedLoader] = {}
        self._numbers = count()
        self._rng = StateReader(CPU)
        self.is_holding = False  # while it is set, iterators draw nothing, so that workers load nothing
        # Only a snapshot needs the states from before a fetch, so they are not read until one can fall due.
        self.quiet_until = -math.inf
        self.has_noted_states = True  # for every fetch since the recorder last set this
        self._iterators: dict[int, _Pass] = {}
        self.thread = _Thread()
        self.thread.is_own = True
        self._has_own_loader = False
        self._patches = Patches()
        if watches_all:
            _open.append(self)
            self._patches.callback(_open.remove, self)
        tap.listen(self._patches, start=self._start, restart=self._restart, draw=self._draw, fetch=self._fetch)

    def is_other_runs_thread(self) -> bool:
        """Whether another run's loop is in this thread. One that no run has claimed may be prefetching for ours."""
        return not self.thread.is_own and any(each.thread.is_own for each in tuple(_open))

    def watch(self, loader: Any, in_use: Collection[Any]) -> None:
        """Watch a loader, and forget those that are no longer `in_use`, since a run may make new ones each epoch."""
        for number, watched in list(self._watched.items()):
            if watched.has_fed and not (watched.original() is loader or any(watched.loader is it for it in in_use)):
                self._watched.pop(number, None)
        if isinstance(loader, DataLoader) and self._find(loader) is None:
            has_indices = not isinstance(loader.dataset, IterableDataset) and vars(loader).get("in_order", True)
            length = known_length(loader.dataset) if has_indices else None
            columns = column_checksums(loader.dataset, length) if length else None
            kept = _without_workers(loader) if self._watches_all else loader
            facts = has_indices, _is_stock(loader), is_wrapper(loader.dataset), length, columns
            self._watched[next(self._numbers)] = _WatchedLoader(kept, weakref.ref(loader), *facts)

    def loaders(self) -> Loaders:
        return {number: watched.loader for number, watched in list(self._watched.items())}

    def of(self, batch: Any) -> list[Feed]:
        """Return what each loader put into a batch. It can be asked once for each batch.

        Batches are matched by identity, so that prefetching or combined loaders cannot shift indices to another one.
        """
        feeds = []
        for number, watched in list(self._watched.items()):
            paths: list[str] = []  # one loader may give several parts
            for position, (given, indices) in enumerate(tuple(watched.given)):  # a thread may be prefetching
                path = ROOT if given is batch else next((at for at, part in stored_parts(batch) if part is given), None)
                if path is not None and path not in paths:
                    size = watched.loader.batch_size if indices is None else len(indices)
                    is_stacked = watched.is_stock and watched.loader.collate_fn is default_collate
                    behind = _behind(watched.loader.dataset, indices) if watched.is_wrapped else (None, None)
                    feeds.append(
                        Feed(path, number, is_stacked, size, indices, *behind, watched.length, False, watched.columns)
                    )
                    del watched.given[position - len(paths)]
                    if path == ROOT:
                        break
                    paths.append(path)
        return feeds

    def oldest(self) -> Any:
        """Return the latest loader's oldest batch that `of` has not been asked about, or None."""
        return self._latest.given[0][0] if self._latest and self._latest.given else None

    def forget(self, iterator: Any = None) -> None:
        """Forget an iterator, and each loader that has no live one. A crash can then read no items from those."""
        self._iterators.pop(id(iterator), None)
        in_use = [each.watched for each in tuple(self._iterators.values()) if each.iterator() is not None]
        self._watched = {
            number: each for number, each in list(self._watched.items()) if any(each is it for it in in_use)
        }
        self._latest = None

    def places_of(self, loaders: list[Any], *, is_in_hand: bool) -> list[Plain | None]:
        """Return the places of the loaders that have just given the parts of one batch, in this order."""
        found: list[Plain | None] = []
        for position, loader in enumerate(loaders):
            watched = self._find(loader)
            uses_left = sum(each is loader for each in loaders[position:])
            is_known = watched is not None and len(watched.places) >= uses_left
            found.append(watched.places[-uses_left].save(is_in_hand=is_in_hand) if watched and is_known else None)
        return found

    def seek(self, loader: Any, place: Plain | None) -> None:
        """Make the loader's next iterator begin at a place. A second call is for the iterator after that."""
        if watched := self._find(loader):
            watched.sought.append(place)

    def close(self) -> None:
        self._patches.close()
        self._iterators.clear()

    def _find(self, loader: Any) -> _WatchedLoader | None:
        return next((watched for watched in tuple(self._watched.values()) if watched.original() is loader), None)

    @passes_on
    def _start(self, start: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if self._watches_all and self.is_other_runs_thread():
            start(loader, *args, **kwargs)
            return
        if self._watches_all:
            in_use = [each.watched.loader for each in tuple(self._iterators.values())]
            self.watch(loader, [*in_use, self._latest and self._latest.loader])
        if (watched := self._find(loader)) is not None:
            key = id(iterator)
            known = self._iterators
            ahead = loader.num_workers * (loader.prefetch_factor or 2)
            place = None
            if self._watches_all:
                watched.given.clear()
            else:
                place = LoaderPlace(loader, self._rng, watched.sought.popleft() if watched.sought else None)
                alive = [each.place for other, each in tuple(known.items()) if other != key]
                watched.places = [*(each for each in watched.places if each in alive), place]
            reference = weakref.ref(iterator, lambda _: known.pop(key, None))
            known[key] = _Pass(reference, watched, deque(maxlen=ahead + 2), place)
        start(loader, *args, **kwargs)

    @passes_on
    def _restart(self, reset: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if not tap.is_part_of_start(args, kwargs):
            self._start(lambda _: None, iterator, loader)
        if (known := self._iterators.get(id(iterator))) and known.place:
            known.place.before_reset()
        reset(loader, *args, **kwargs)

    @passes_on
    def _draw(self, draw: Callable[[], Any], iterator: Any) -> Any:
        if (known := self._iterators.get(id(iterator))) and known.place:
            if self.is_holding:
                raise StopIteration
            known.place.before_draw(draw)
        indices = draw()
        if known and known.watched.has_indices:
            is_batch = type(indices) is tuple and known.watched.loader.batch_sampler is not None
            integers = _as_integers(list(indices) if is_batch else indices)
            known.drawn.append(integers and from_the_start(integers, known.watched.length))
        return indices

    @passes_on
    def _fetch(self, fetch: Callable[[], Any], iterator: Any) -> Any:
        if (known := self._iterators.get(id(iterator))) and known.place:
            if not known.place.before_fetch(notes_states=time.monotonic() >= self.quiet_until):
                self.has_noted_states = False
            if (places := known.watched.places)[-1] is not known.place:
                known.watched.places = [*(each for each in places if each is not known.place), known.place]
        batch = fetch()
        if known:
            _, watched, drawn, _ = known
            state = vars(iterator)
            ahead = state.get("_send_idx", 0) - state.get("_rcvd_idx", 0)  # with the workers, and not yet given out
            watched.given.append((batch, drawn[-1 - ahead] if 0 <= ahead < len(drawn) else None))
            if len(watched.given) > max(self.ahead, len(watched.places)):
                watched.given.popleft()
            watched.has_fed = True
            # Once the loop fetches for itself, what another thread fetches is no guide to the loop's batches.
            is_own_thread = self.thread.is_own
            self._has_own_loader |= is_own_thread
            if is_own_thread or not self._has_own_loader:
                self._latest = watched
                self.fetches += 1
        return batch


def _without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return the loader, or a copy without its persistent workers, which must end when the script lets go of it."""
    if not loader.persistent_workers or hasattr(loader, "__del__"):
        return loader
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), _iterator=None)
    return copy


def _is_stock(loader: DataLoader[Any]) -> bool:
    return all(getattr(type(loader), name) is getattr(DataLoader, name) for name in _ITERATES) and _keeps_order(
        loader.dataset
    )


def _keeps_order(dataset: Any) -> bool:
    fetch = getattr(type(dataset), "__getitems__", None)
    if fetch is Subset.__getitems__:
        return _keeps_order(dataset.dataset)
    return fetch is None or is_wrapper(dataset)


def _behind(dataset: Any, indices: Indices) -> tuple[Indices, list[str] | None]:
    """Return the indices in the innermost datasets, and those datasets' paths.

    This is done at each step, because a process that aborts cannot be asked later.
    """
    if indices is None:
        return None, None
    _, paths, within = zip(*(locate(dataset, each) for each in indices), strict=True) if indices else ((), (), ())
    return list(within), list(paths[:1] if len(set(paths)) == 1 else paths)


def _as_integers(indices: Any) -> Indices:
    """Return a sampler's draw as a list of integers, or None.

    A sampler may yield any key that its dataset accepts, and reading some would use them up or wait for a device.
    """
    kind = type(indices)
    if kind is np.ndarray or (kind is Tensor and indices.is_cpu):
        indices = indices.tolist()
    if type(indices) not in (list, range):  # a tuple may be one key, such as a start and a stop
        return None
    try:
        return list(map(index, indices))
    except (TypeError, RuntimeError):
        return None
