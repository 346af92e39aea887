"""Keep skipped records from a loader's dataset, on their way there from the sampler.

The sampler draws what it would have drawn, once.

A substitute is a record that this rank's sampler drew, so no held-out record is trained on.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from .._util.bugs import passes_on
from .._util.patches import Patches
from . import tap
from .chosen import is_our_copy
from .dataset_sample import skipped_by_loader
from .datasets import difference, has_indices, indices_of
from .draws import left_out, left_out_in_step, rebatched, substituted
from .skip_list import SkipList

_END = object()


@dataclass(frozen=True)
class Skipped:
    """What to skip in one pass over a loader."""

    indices: Collection[int]
    is_training: bool
    limit: int | None = None  # of the batches that the loop takes
    if_emptied: str | None = None  # the error, if no batch may be left out


@dataclass
class _RankPass:
    """An evaluation on one of several ranks, which may end before the others' do."""

    drawn: int = 0  # batches, by the sampler
    given: int = 0
    collectives: int | None = None  # how many the process had made by the end of the first step


@dataclass
class _SkippingPass:
    """The state of skipping in one iterator's pass."""

    loader: int  # its id
    skipped: Skipped | None
    draws: Iterator[object] | None = None
    of_a_rank: _RankPass | None = None
    error: str | None = None  # It is raised as the loop gets there, and not as the workers draw ahead.


class Skipping:
    """Filters the draws of each loader's iterator. `skipped_in` is asked once for each pass, as its loader starts."""

    def __init__(self, patches: Patches, skipped_in: Callable[[Any], Skipped | None]) -> None:
        self._patches = patches
        self._skipped_in = skipped_in
        self._passes = weakref.WeakKeyDictionary[object, _SkippingPass]()
        self._loaders: set[int] = set()
        patches.callback(self._forget_loaders)
        tap.listen(patches, start=self._start, restart=self._start, draw=self._draw, fetch=self._fetch)

    def _forget_loaders(self) -> None:
        for loader in self._loaders:
            skipped_by_loader.pop(loader, None)

    @passes_on
    def _start(self, start: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if tap.is_part_of_start(args, kwargs):
            skipped = self._passes[iterator].skipped
        else:
            skipped = None if is_our_copy(loader) else self._skipped_in(loader)
        this = _SkippingPass(id(loader), skipped)
        self._passes[iterator] = this
        start(loader, *args, **kwargs)
        if skipped is None:
            return
        self._loaders.add(id(loader))
        length = len(loader.dataset)
        indices = frozenset([*skipped.indices, *(index - length for index in skipped.indices)])  # also from the end
        if skipped.is_training:
            this.draws = substituted(_draws_of(weakref.proxy(iterator)), indices)
        elif (prepared := _accelerates_around(loader)) is not None:
            this.draws = _left_out_for_accelerate(weakref.proxy(iterator), prepared, indices)
        else:
            self._leave_out(iterator, loader, indices, skipped)

    def _leave_out(self, iterator: Any, loader: DataLoader[Any], indices: Collection[int], skipped: Skipped) -> None:
        this = self._passes[iterator]
        sampler = iterator._sampler_iter
        # In `predict`, Lightning notes the indices for its writers as they pass this wrapper, so we go beneath it.
        is_noted = type(sampler).__name__ == "_IndexBatchSamplerWrapper"
        draws: Iterator[Any] = sampler._iterator if is_noted else _draws_of(weakref.proxy(iterator))
        draws = islice(draws, skipped.limit)
        if skipped.if_emptied:
            draws = _until_emptied(draws, indices, this, skipped.if_emptied)
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_ranks:
            this.of_a_rank = _RankPass()
            draws = _counted(draws, this.of_a_rank)
        may_split = has_ranks and loader.batch_size is not None  # a batch sampler's groups may have a meaning
        draws = left_out_in_step(draws, indices) if may_split else left_out(draws, indices)
        if is_noted:
            sampler._iterator = draws
        else:
            this.draws = draws

    @passes_on
    def _draw(self, draw: Callable[[], object], iterator: object) -> object:
        this = self._passes.get(iterator)
        return next(this.draws) if this and this.draws else draw()

    @passes_on
    def _fetch(self, fetch: Callable[[], object], iterator: object) -> object:
        this = self._passes.get(iterator)
        if this is None:
            return fetch()
        if this.loader in self._loaders:  # It may serve another stage in between, which has another list.
            skipped_by_loader[this.loader] = this.skipped.indices if this.skipped else ()
        try:
            return self._fetch_on_a_rank(fetch, this.of_a_rank) if this.of_a_rank else fetch()
        except StopIteration:
            if this.error:
                raise ValueError(this.error) from None
            raise

    @passes_on
    def _fetch_on_a_rank(self, fetch: Callable[[], object], rank_pass: _RankPass) -> object:
        """Fetch a batch, and let this rank end early only if the others will not wait for it in their later steps."""
        if rank_pass.given == 0:
            rank_pass.collectives = _count_collectives()
        try:
            batch = fetch()
        except StopIteration:
            has_communicated = rank_pass.given == 0 or _count_collectives() != rank_pass.collectives
            if rank_pass.given < rank_pass.drawn and has_communicated:
                raise ValueError(
                    f"Without the skipped records, rank {dist.get_rank()} has {rank_pass.given} batches to evaluate "
                    f"instead of {rank_pass.drawn}, and the other ranks would wait for it in each step. Use a larger "
                    "batch size, or synchronise only at the end of the pass."
                ) from None
            raise
        if rank_pass.given == 1:  # in its first step alone, DistributedDataParallel sends the buffers
            rank_pass.collectives = _count_collectives()
        rank_pass.given += 1
        return batch


def misfit(skips: SkipList, name: str, loader: object) -> str | None:
    """Return why the list's entry for `name` does not fit this loader, or None if it seems to fit."""
    if not has_indices(loader):
        return "it is not a DataLoader over a dataset with indices and a length"
    dataset: Any = loader.dataset
    if problem := difference(dataset, skips.datasets.get(name, {})):
        return f"the list was made for a different dataset: {problem}"
    indices = skips.by_loader[name]
    last = max(indices)
    length = len(dataset)
    if last >= length:
        return f"the list was made for a different dataset: it has index {last}, and this has {length} records"
    pool = indices_of(loader)
    if len(indices) >= len(pool) and set(indices).issuperset(pool):
        return "the list holds every record, so none is left"
    return None


def refusal(name: str, problem: str) -> str:
    return f"Records of the loader {name!r} cannot be skipped: {problem}."


def _draws_of(iterator: Any) -> Iterator[object]:
    """Yield the sampler's draws. `iterator` must be a weak proxy, or neither it nor its workers would be freed."""
    while (drawn := next(iterator._sampler_iter, _END)) is not _END:
        yield drawn


def _until_emptied(draws: Iterator[Any], skipped: Collection[int], this: _SkippingPass, error: str) -> Iterator[Any]:
    for drawn in draws:
        if not list(left_out([drawn], skipped)):
            this.error = error
            return
        yield drawn


def _counted(draws: Iterator[Any], rank_pass: _RankPass) -> Iterator[Any]:
    for drawn in draws:
        rank_pass.drawn += 1
        yield drawn


def _count_collectives() -> int:
    """Count this process's collectives. Torch numbers each group's collectives, and has no public way to read that."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


def _accelerates_around(loader: object) -> Any:
    """Return the loader of Accelerate's that is starting this one, or None."""
    if "accelerate.state" not in sys.modules:
        return None
    prepared = sys.modules["accelerate.state"].GradientState().active_dataloader
    return weakref.proxy(prepared) if getattr(prepared, "base_dataloader", None) is loader else None


def _left_out_for_accelerate(iterator: Any, prepared: Any, skipped: Collection[int]) -> Iterator[object]:
    """Leave records out of a loader that Accelerate has prepared.

    `gather_for_metrics` needs full batches on every rank, and cuts the last to the loader's `remainder`.
    So records are left out before the batches are dealt to the ranks, and the remainder is that of the others.
    """
    sampler = iterator._index_sampler
    is_sharded = type(sampler).__name__ == "BatchSamplerShard"
    size = getattr(sampler, "batch_size", None)

    def others() -> Iterator[object]:
        draws: Iterator[Any] = left_out(sampler.batch_sampler if is_sharded else _draws_of(iterator), skipped)
        count = 0
        for drawn in rebatched(draws, size) if size else draws:
            count += len(drawn) if size else 0
            yield drawn
        if size and prepared.remainder >= 0:
            prepared.remainder = count % prepared.total_batch_size

    if not is_sharded:
        return others()
    shard = copy.copy(sampler)  # torch has made a generator of the original, which never starts
    shard.batch_sampler = _Batches(others(), size)
    return iter(shard)


@dataclass
class _Batches:
    """As much of a batch sampler as Accelerate's shard of one needs."""

    batches: Iterator[object]
    batch_size: int | None

    def __iter__(self) -> Iterator[object]:
        return self.batches
