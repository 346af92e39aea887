"""A Trainer's loaders by the names that skip lists give them, and the skipping of records in them."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from ..._base.bugs import passes_on
from ..._base.patches import Patches
from ..._bundle.containers import ROOT, stored_parts
from ..._bundle.manifest import loader_name
from ..._recovery.skip_list import SkipList, stage_of
from ..._recovery.skipping import Skipped, Skipping, misfit, refusal
from ..._report import announce, delivery
from .state import lightning_package
from .taps import evaluation_loops

_STAGES = {"fit": ("train", "validate")}  # each other entry runs the stage of its own name
_OWN_WAY = "its iterator is not one that torch starts for each pass"


def named(stage: str, combined: Any) -> dict[str, Any]:
    """`combined` is a CombinedLoader. Its loaders take turns, or each gives a part of every batch."""
    if combined is None:
        return {}
    if combined._mode == "sequential":
        return {loader_name(stage, number, ROOT): loader for number, loader in enumerate(combined.flattened)}
    loaders = {id(loader) for loader in combined.flattened}
    return {loader_name(stage, 0, path): part for path, part in stored_parts(combined.iterables) if id(part) in loaders}


class TrainerSkips:
    """Owns one run's lists. `given` is the user's, and is refused where it does not fit. `proven` is recovery's."""

    def __init__(self, trainer: Any, given: SkipList, proven: SkipList) -> None:
        self._trainer, self.given, self.proven = trainer, given, proven
        self._said: set[str] = set()
        self._skipped = weakref.WeakSet[Any]()  # the loaders that have started without the given records

    def begin(self, patches: Patches) -> None:
        Skipping(patches, self._skipped_in)
        stages = ("train", "validate", "validate", "test", "predict")
        for stage, loop in zip(stages, [self._trainer.fit_loop, *evaluation_loops(self._trainer)], strict=True):
            patches.wrap(loop, "setup_data", partial(self._check, stage, loop))
            if stage in ("validate", "test") and self._trainer.world_size > 1:
                patches.wrap(loop._results, "update_metrics", partial(_count_in_floats, loop._results))
        if self.given.count:
            utilities = import_module(f"{lightning_package(self._trainer)}.utilities")
            patches.wrap_all(utilities.CombinedLoader, "__next__", self._check_batch)
        entry = self._trainer.state.fn.value
        if self.given.count and not any(stage_of(name) in _STAGES.get(entry, [entry]) for name in self.given.names):
            self._say_once(announce.say, f"The skip list names no loader of `{entry}`, so this call skips nothing.")

    def holds(self, index: int) -> bool:
        return any(index in each for skips in (self.given, self.proven) for each in skips.by_loader.values())

    def _check(self, stage: str, loop: Any, setup_data: Callable[[], None]) -> None:
        """Not while a loader starts: Lightning's teardown would then hide the error behind one of its own."""
        setup_data()
        loaders = named(stage, loop._combined_loader)
        if stage == "train" and not self._trainer.enable_validation:  # a later `validate` may use them
            for name in self.given.names:
                if stage_of(name) == "validate":
                    self._say_once(announce.insist, refusal(name, "this `fit` has no validation"))
        is_fit = self._trainer.state.fn == "fit"  # a later stage may have other data than recovery's list was for
        for skips in (self.given, *[self.proven] * is_fit) if loaders else ():
            for name in skips.names:
                if stage_of(name) != stage:
                    continue
                missing = f"this run has no loader of that name, only {', '.join(map(repr, loaders))}"
                problem = misfit(skips, name, loaders[name]) if name in loaders else missing
                if problem and skips is self.given:
                    raise ValueError(refusal(name, problem))
                if problem:  # each epoch may have its own data
                    text = f"{refusal(name, problem)} They stay listed for the data in which they were proven."
                    self._say_once(delivery.tell, text)

    @passes_on
    def _check_batch(self, fetch: Callable[[], Any], combined: Any) -> Any:
        """A loader of the user's may go round torch's iterators, or keep one that began before the list was known."""
        fetched = fetch()
        _, batch_idx, dataloader_idx = fetched
        loop = self._trainer._active_loop
        if batch_idx or loop is None or combined is not loop._combined_loader:
            return fetched
        for name, loader in named(self._trainer.state.stage.value, combined).items():
            has_given = combined._mode != "sequential" or loader is combined.flattened[dataloader_idx]
            if has_given and name in self.given.names and loader not in self._skipped:
                raise ValueError(refusal(name, misfit(self.given, name, loader) or _OWN_WAY))
        return fetched

    def _skipped_in(self, loader: Any) -> Skipped | None:
        loop, stage = self._trainer._active_loop, self._trainer.state.stage
        if stage is None or loop is None:
            return None
        self._skipped.discard(loader)
        names = [name for name, each in named(stage.value, loop._combined_loader).items() if each is loader]
        indices: set[int] = set()
        for skips in (self.given, self.proven):
            for name in names:
                if name in skips.names and not misfit(skips, name, loader):
                    indices.update(skips.by_loader[name])
                    if skips is self.given:
                        self._skipped.add(loader)
        if not indices:
            return None
        if stage == "train":
            return Skipped(indices, is_training=True)
        return Skipped(indices, is_training=False, limit=_limit_of(loader, loop._combined_loader))

    def _say_once(self, say: Callable[[str], None], text: str) -> None:
        if text not in self._said and self._trainer.is_global_zero:
            self._said.add(text)
            say(text)


def _count_in_floats(results: Any, update: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    """For a mean, Lightning averages the ranks' numbers of records. As integers, 10 and 9 would give 9."""
    update(key, *args, **kwargs)
    metric = results[key]
    if hasattr(metric, "cumulated_batch_size"):
        metric.cumulated_batch_size = metric.cumulated_batch_size.float()


def _limit_of(loader: Any, combined: Any) -> int | None:
    """With `limit_val_batches`, a later batch must not move up into the place of one that is left out."""
    limits = [limit for each, limit in zip(combined.flattened, combined.limits or (), strict=False) if each is loader]
    return int(max(limits)) if limits and math.isfinite(max(limits)) else None
