"""A Trainer's loaders by the names that skip lists give them, and the skipping of records in them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch.utils.data import SequentialSampler

from ..._bundle.containers import ROOT, stored_parts
from ..._bundle.manifest import loader_name
from ..._data.datasets import difference, has_indices, mark_of
from ..._data.skip_list import SkipList, stage_of
from ..._data.skipping import Skipped, Skipping, misfit, refusal
from ..._report import announce, delivery
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from .state import lightning_package
from .taps import evaluation_loops

if TYPE_CHECKING:
    from .annotations import Trainer

_STAGES = {"fit": ("train", "validate")}  # each other entry runs the stage of its own name
_OWN_WAY = "its iterator is not one that torch starts for each pass"
_UNPAIRED = (
    "a whole batch would be left out, so the later ones would meet other batches of the loaders beside it. "
    "List the same records for each of them, use a larger batch size, or use the mode 'sequential'"
)

DatasetMarks = Mapping[str, dict[str, Any]]  # of datasets, by the names of their loaders


def named(stage: str, combined: Any) -> dict[str, Any]:
    """Return the loaders of a CombinedLoader by name. They take turns, or each gives a part of every batch."""
    if combined is None:
        return {}
    if combined._mode == "sequential":
        return {loader_name(stage, number, ROOT): loader for number, loader in enumerate(combined.flattened)}
    loaders = {id(loader) for loader in combined.flattened}
    return {loader_name(stage, 0, path): part for path, part in stored_parts(combined.iterables) if id(part) in loaders}


class TrainerSkips:
    """Applies one run's skip lists.

    `given` is the user's, and is refused where it does not fit. `proven` is recovery's.
    """

    def __init__(self, trainer: "Trainer", given: SkipList, proven: SkipList, marks: DatasetMarks) -> None:
        """`marks` are of the datasets to which earlier runs have applied the given list."""
        self._trainer = trainer
        self.given = given
        self.proven = proven
        self._marks = dict(marks)
        self._said: set[str] = set()
        self._datasets: dict[str, object] = {}  # those to which this run applies the given list
        self._skipped: set[str] = set()  # the loaders that have started without the given records
        self._starts: dict[object, Counter[int]] = {}  # by loop, how often each loader has started in its present pass
        self._starting: Counter[int] | None = None  # the counter of the loop that is fetching

    def marks(self) -> DatasetMarks:
        """Return the marks of the datasets as they are at present, since a run may rewrite a column."""
        for name, dataset in self._datasets.items():
            with suppress(Exception):  # it may have been closed
                self._marks[name] = mark_of(dataset)
        return self._marks

    def begin(self, patches: Patches) -> None:
        Skipping(patches, self._skipped_in)
        stages = ("train", "validate", "validate", "test", "predict")
        for stage, loop in zip(stages, [self._trainer.fit_loop, *evaluation_loops(self._trainer)], strict=True):
            patches.wrap(loop, "setup_data", partial(self._check, stage, loop))
            if stage in ("validate", "test") and self._trainer.world_size > 1:
                patches.wrap(loop._results, "update_metrics", partial(_count_in_floats, loop._results))
        combined = import_module(f"{lightning_package(self._trainer)}.utilities").CombinedLoader
        patches.wrap_all(combined, "__iter__", self._begin_pass)
        patches.wrap_all(combined, "__next__", self._fetch)
        entry = self._trainer.state.fn.value
        if self.given.count and not any(stage_of(name) in _STAGES.get(entry, [entry]) for name in self.given.names):
            self._say_once(announce.say, f"The skip list names no loader of `{entry}`, so this call skips nothing.")

    def holds(self, index: int) -> bool:
        return any(index in each for skips in (self.given, self.proven) for each in skips.by_loader.values())

    def _check(self, stage: str, loop: Any, setup_data: Callable[[], None]) -> None:
        """Set up a loop's data, and check that the lists fit it.

        This is not done while a loader starts, because Lightning's teardown would then hide the error behind one of its
        own.
        """
        setup_data()
        loaders = named(stage, loop._combined_loader)
        if stage == "train" and not self._trainer.enable_validation:  # a later `validate` may use them
            for name in self.given.names:
                if stage_of(name) == "validate":
                    self._say_once(announce.insist, refusal(name, "this `fit` has no validation"))
        if not loaders:
            return
        is_fit = self._trainer.state.fn == "fit"  # a later stage may have other data than recovery's list was for
        for skips in (self.given, self.proven) if is_fit else (self.given,):
            for name in skips.names:
                if stage_of(name) != stage:
                    continue
                missing = f"this run has no loader of that name, only {', '.join(map(repr, loaders))}"
                problem = misfit(skips, name, loaders[name]) if name in loaders else missing
                if skips is self.given:
                    problem = problem or self._other_dataset(name, loaders[name].dataset)
                if problem and skips is self.given:
                    raise ValueError(refusal(name, problem))
                if problem:  # each epoch may have its own data
                    text = f"{refusal(name, problem)} They stay listed for the data in which they were proven."
                    self._say_once(delivery.tell, text)

    def _other_dataset(self, name: str, dataset: object) -> str | None:
        """Return a problem if this is not the first dataset that has had the name.

        A name stands for that first dataset, since a list need not say which one it was made for.
        """
        if self._datasets.get(name) is not dataset:
            if problem := difference(dataset, self.marks().get(name, {})):
                return f"the list has been applied to a different dataset under that name: {problem}"
            self._datasets[name] = dataset
            self._marks[name] = mark_of(dataset)
        return None

    @passes_on
    def _begin_pass(self, begin: Callable[[], object], combined: Any) -> object:
        loop = self._trainer._active_loop
        if loop is None or combined is not loop._combined_loader:
            return begin()
        self._skipped -= named(self._trainer.state.stage.value, combined).keys()
        self._starts[loop] = Counter()
        return self._counting_starts(begin, loop)

    @passes_on
    def _fetch(self, fetch: Callable[[], Any], combined: Any) -> Any:
        """Fetch a batch, and raise if a listed loader has not skipped.

        A loader of the user's may go round torch's iterators, or keep one that began before the list was known.
        """
        if not (self.given.by_loader or self.proven.by_loader):
            return fetch()
        loop: Any = self._trainer._active_loop
        if loop is None or combined is not loop._combined_loader:
            return fetch()
        fetched = self._counting_starts(fetch, loop)
        _, batch_idx, dataloader_idx = fetched
        loaders = {} if batch_idx else named(self._trainer.state.stage.value, combined)
        for number, (name, loader) in enumerate(loaders.items()):
            has_given = combined._mode != "sequential" or number == dataloader_idx
            if has_given and name in self.given.names and name not in self._skipped:
                raise ValueError(refusal(name, misfit(self.given, name, loader) or _OWN_WAY))
        return fetched

    @passes_on
    def _counting_starts(self, call: Callable[[], Any], loop: object) -> Any:
        self._starting = self._starts.get(loop)
        try:
            return call()
        finally:
            self._starting = None

    def _skipped_in(self, loader: object) -> Skipped | None:
        loop = self._trainer._active_loop
        stage = self._trainer.state.stage
        if stage is None or loop is None:
            return None
        combined: Any = loop._combined_loader
        loaders = named(stage.value, combined)
        names = [name for name, each in loaders.items() if each is loader]
        if not names:
            return None
        if self._starting is not None:  # A loader that is given twice is started for each of its names in turn.
            names = [names[self._starting[id(loader)] % len(names)]]
            self._starting[id(loader)] += 1
        indices = {index for name in names for index in self._listed(name, loader)}
        if not indices:
            return None
        self._skipped.update(names)
        if stage == "train":
            return Skipped(indices, is_training=True)
        if combined._mode == "sequential":
            return Skipped(indices, is_training=False, limit=_limit_of(list(loaders).index(names[0]), combined))
        error = None if self._lose_the_same_batches(loaders) else refusal(names[0], _UNPAIRED)
        return Skipped(indices, is_training=False, if_emptied=error)

    def _listed(self, name: str, loader: object) -> frozenset[int]:
        fitting = [
            skips for skips in (self.given, self.proven) if name in skips.names and not misfit(skips, name, loader)
        ]
        return frozenset(index for skips in fitting for index in skips.by_loader[name])

    def _lose_the_same_batches(self, loaders: dict[str, Any]) -> bool:
        if not all(has_indices(each) and _is_in_order(each) for each in loaders.values()):
            return False
        kinds = {(self._listed(name, each), len(each.dataset), each.batch_size) for name, each in loaders.items()}
        return len(kinds) == 1

    def _say_once(self, say: Callable[[str], None], text: str) -> None:
        if text not in self._said and self._trainer.is_global_zero:
            self._said.add(text)
            say(text)


def _count_in_floats(results: Any, update: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    """Update a metric, and make its count a float.

    For a mean, Lightning averages the ranks' numbers of records, and as integers 10 and 9 would give 9.
    """
    update(key, *args, **kwargs)
    metric = results[key]
    if hasattr(metric, "cumulated_batch_size"):
        metric.cumulated_batch_size = metric.cumulated_batch_size.float()


def _is_in_order(loader: Any) -> bool:
    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    is_unshuffled = type(loader.sampler) is SequentialSampler or getattr(loader.sampler, "shuffle", None) is False
    return is_unshuffled and not has_own_batches


def _limit_of(number: int, combined: Any) -> int | None:
    """Return a loader's limit of batches, as from `limit_val_batches`.

    A later batch must not move up into the place of one that is left out.
    """
    limit = combined.limits[number] if combined.limits else math.inf
    return int(limit) if math.isfinite(limit) else None
