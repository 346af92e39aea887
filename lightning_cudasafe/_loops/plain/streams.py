"""Number the passes that a loop makes over its loaders, and the batches in each."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from ..._bundle.containers import ROOT
from ..._bundle.manifest import loader_name
from ..._util.bugs import passes_on
from .loaded_batches import LoadedBatch

STAGES = ("train", "validate", "test", "predict")


@dataclass(eq=False)
class Stream:
    """One pass over a loader."""

    stage: str
    epoch: int
    number: int  # among the loaders of its stage
    batch_idx: int = -1
    source: int = 0  # the id of what it iterates
    loader: int | None = None  # and of the DataLoader that it has started
    has_fed: bool = False  # a DataLoader has given a batch while it fetched
    moved_at: int = 0  # when it last gave a batch, counted in the batches of all
    loaded_batches: deque[LoadedBatch] = field(default_factory=lambda: deque(maxlen=2))  # the loop may fetch one ahead

    @property
    def name(self) -> str:
        return loader_name(self.stage, self.number, ROOT)


class Streams:
    """The passes that are under way. Each training pass is an epoch, unless it goes side by side with another."""

    def __init__(self) -> None:
        self._open: list[Stream] = []  # the one that has given the latest batch is last
        self._latest: Stream | None = None
        self._clock = 0
        self._epoch = -1
        self._since_training = dict[str, int]()
        self._fetching: dict[int, Stream] = {}  # by thread
        self.names: set[str] = set()  # of all passes so far
        self._numbers: dict[tuple[str, int], tuple[weakref.ref[Any], int]] = {}  # of loaders that do not train

    @property
    def in_use(self) -> list[Stream]:
        """The passes that the next step's batch may come from. The first gives the step its position."""
        if not self._open:
            return [self._latest] if self._latest else []
        if len(self._open) == 1:
            return self._open
        return sorted((each for each in self._open if each.stage == self._open[-1].stage), key=lambda each: each.number)

    def begin(self, stage: str | None, source: Any) -> Stream:
        self._open = [each for each in self._open if each.source != id(source)]  # the loop only had a look at it
        stage = stage or ("train" if torch.is_grad_enabled() else "validate")
        if stage == "train":
            number = sum(each.stage == stage and each.batch_idx <= 0 for each in self._open)
            self._epoch += not number
        else:
            number = self._number_of(stage, source)
        self._open.append(stream := Stream(stage, max(self._epoch, 0), number, source=id(source)))
        self.names.add(stream.name)
        return stream

    def advance(self, stream: Stream) -> None:
        stream.batch_idx += 1
        if self._open != [stream]:
            others = [each for each in self._open if each is not stream]
            # A pass that has sat out two of this one's batches does not go side by side with it.
            self._open = [each for each in others if each.stage != stream.stage or each.moved_at >= stream.moved_at]
            self._open.append(stream)
        self._latest = stream
        self._clock += 1
        stream.moved_at = self._clock
        if stream.stage == "train":
            self._since_training = {}

    def end(self, stream: Stream) -> None:
        self._open = [each for each in self._open if each is not stream]

    @passes_on
    def within(self, stream: Stream, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, and count any DataLoader that this thread starts meanwhile as the stream's."""
        thread = threading.get_ident()
        outer = self._fetching.get(thread)
        self._fetching[thread] = stream
        try:
            return function(*args)
        finally:
            if outer is None:
                del self._fetching[thread]
            else:
                self._fetching[thread] = outer

    def name_of(self, loader: Any) -> str | None:
        """Return the name of a DataLoader that is starting. Only the first one that a pass starts has a name."""
        if (stream := self._fetching.get(threading.get_ident())) is None or stream.loader not in (None, id(loader)):
            return None
        stream.loader = id(loader)
        return stream.name

    def _number_of(self, stage: str, source: Any) -> int:
        """Number an evaluation loader by its turn since the latest training batch.

        A loader keeps its number, and so does one that is made again over the same dataset.
        """
        if isinstance(source, DataLoader) and type(source.sampler) in (SequentialSampler, RandomSampler):
            source = source.dataset if hasattr(source.dataset, "__weakref__") else source
        self._numbers = {key: each for key, each in self._numbers.items() if each[0]() is not None}
        last = self._since_training.get(stage, -1)
        number = self._numbers.get((stage, id(source)), (None, last + 1))[1]
        self._since_training[stage] = max(number, last)
        with suppress(TypeError):  # a list
            self._numbers[stage, id(source)] = weakref.ref(source), number
        return number
