"""What a snapshot holds: the module, and what its loop keeps beside it."""

import io
import sys
from collections.abc import Collection, Iterable, Iterator, Sized
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..._bundle import process_state
from ..._bundle.pickling import Pickled, is_larger_than, take_apart
from ..._bundle.revive import DataPlaceholder, Muted, Placeholder
from ..._data.lengths import known_length
from ..loop import LoopState
from ..run_state import changes
from .sharding import Unsharder

_LARGEST_ATTRIBUTE = 16 * 2**20  # of a datamodule or callback; anything larger is taken for the corpus
_LONGEST_DESCRIPTION = 2048  # items in a dataset's list of class names, or the like
_LARGEST_DESCRIBED = 2**16  # bytes of one string or number in such a description
_TRACKERS = ("torch.utils.tensorboard.", "tensorboardX.", "wandb.", "mlflow.", "comet_ml.", "neptune.", "clearml.")
_PLAIN = (bool, int, float, str, type(None))


def named_state(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield, with their names, the tensors through which one step can affect the next."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, Tensor):
                yield (f"{prefix}.{name}" if prefix else name), value
    for index, optimizer in enumerate(optimizers):
        for position, state in enumerate(optimizer.state.values()):
            if not isinstance(state, dict):
                continue
            for name, value in state.items():
                if isinstance(value, Tensor):
                    yield f"optimizer {index} state {position} {name}", value


def is_named(name: str) -> bool:
    """Whether a tensor's name in a snapshot is its own. The pickler gives the other tensors a number."""
    return not name.startswith("tensor ")


def is_finite(data: Tensor, dtype: torch.dtype) -> bool:
    """Whether all elements are finite. `data` is their bytes, on the host."""
    if not dtype.is_floating_point or dtype.itemsize == 1 or not len(data):
        return True
    return all(bool(extreme.isfinite()) for extreme in data.view(dtype).aminmax())


class StatePickler:
    """Pickles a loop's state without reading the device, and remembers what was too large to save."""

    def __init__(self, loop: LoopState) -> None:
        self.loop = loop
        self._is_corpus: dict[tuple[str, int], bool] = {}
        self._bulky: set[str] = set()
        self._of_model: set[int] = set()  # what is saved anyway, and so makes no callback large

    def pickle(self, contents: str) -> Pickled:
        """Pickle as much of the state as `contents` says, which is as in SnapshotInfo."""
        module = self.loop.module
        sharded = self.loop.sharded
        is_whole = sharded is None
        names = {id(tensor): name for name, tensor in named_state(module, self.loop.optimizers if is_whole else ())}
        if contents == "no_module":
            return take_apart({"module": None, "weights": dict(named_state(module)) if is_whole else {}}, names)
        bulk = {name: _large(vars(module)[name]) for name in self._bulky & vars(module).keys()}
        replacements = {id(module): bulk}

        def lighten(owner: Any, candidates: dict[str, Any] | None = None, omitted: Collection[str] = ()) -> Any:
            own = vars(owner) if candidates is None else candidates
            instead = {name: _large(own[name]) for name in omitted if own.get(name) is not None}
            others = {name: own[name] for name in own.keys() - instead}
            replacements[id(owner)] = self._corpus_in(others) | instead
            return owner

        self._of_model = {*names, *map(id, module.modules()), *map(id, self.loop.optimizers)}
        kinds = {kind for part in module.modules() for kind in type(part).__mro__}
        process = process_state.save({kind.__module__ for kind in kinds} | {*self.loop.homes})
        saved = self.loop.snapshot_contents(lighten, is_full=contents == "full")
        if loop_position := saved.get("bookmark"):
            changes.leave_out(loop_position["changes"], self._bulky)
        pickled = take_apart(
            {"module": module, **saved, "process": process},
            names,
            leave_out=self._leave_out,
            reducer=None if sharded is None else Unsharder(sharded),
            optimizer_state=contents == "full",
            weights=contents != "no_weights",
            replacements=replacements,
        )
        own = {kind.__name__ for kind in kinds}  # a callback's module costs only that callback
        return replace(pickled, lost_modules=[name for name in pickled.lost_modules if name in own])

    def pickle_function(self, function: object) -> Pickled:
        """Pickle a collate function. A method keeps its object, even a dataset, but not its large attributes."""
        bound = getattr(function, "func", function)
        owner = getattr(bound, "__self__", bound)
        has_attributes = hasattr(owner, "__dict__") and not isinstance(owner, (type, FunctionType, ModuleType))
        replacements = {id(owner): self._corpus_in(vars(owner))} if has_attributes else {}

        def leave_out(value: object) -> Placeholder | bool:
            return value is self.loop.module or (value is not owner and self._leave_out(value))

        return take_apart(function, {}, leave_out=leave_out, replacements=replacements)

    def leave_out_bulk(self, limit: int) -> list[str]:
        """Omit the module's large collections, such as a corpus, from later snapshots, and return their names."""
        found = [
            name
            for name, value in vars(self.loop.module).items()
            if name not in self._bulky and name not in vars(nn.Module())
            if isinstance(value, Sized) and not isinstance(value, Tensor)
            if is_larger_than(limit, value, self._leave_out)
        ]
        self._bulky.update(found)
        return found

    def _leave_out(self, value: object) -> Placeholder | bool:
        """Return the placeholder that a snapshot holds for this value, or False if it holds the value itself."""
        kind = type(value)
        if isinstance(value, (nn.Module, Tensor)):
            return False
        if isinstance(value, (Dataset, DataLoader)):
            return DataPlaceholder(kind.__name__, known_length(value), _description(value))
        if (stand_in := self.loop.stand_in_for(value)) is not None:
            return stand_in
        is_output = isinstance(value, (io.TextIOWrapper, io.BufferedWriter)) and not value.closed and value.writable()
        if not (is_output or kind.__module__.startswith(_TRACKERS)):
            return False
        is_for_reading = "config" in kind.__name__.lower()  # as wandb.config is
        return False if is_for_reading else Muted(kind.__name__)

    def _leave_out_model(self, value: object) -> Placeholder | bool:
        return id(value) in self._of_model or self._leave_out(value)

    def _corpus_in(self, attributes: dict[str, object]) -> dict[str, Placeholder]:
        """Return placeholders for the large attributes. A list is measured each time, since steps may append to it."""
        for name, value in attributes.items():
            key = name, id(value)
            is_corpus = self._is_corpus.get(key)
            if is_corpus is None or (not is_corpus and type(value) is list):
                is_kept = isinstance(value, _PLAIN)
                self._is_corpus[key] = not is_kept and is_larger_than(_LARGEST_ATTRIBUTE, value, self._leave_out_model)
        return {name: _large(value) for name, value in attributes.items() if self._is_corpus[name, id(value)]}


def _large(value: object) -> Placeholder:
    return DataPlaceholder(f"large {type(value).__name__}", known_length(value), {})


def _description(data: object) -> dict[str, object]:
    """Return what a step may read from a dataset or loader without touching its items, such as its classes."""

    def is_small(value: Any) -> bool:
        if type(value) in (list, tuple):
            return len(value) <= _LONGEST_DESCRIPTION and all(type(item) in _PLAIN for item in value)
        return isinstance(value, Dataset) or (type(value) in _PLAIN and sys.getsizeof(value) < _LARGEST_DESCRIBED)

    return {name: value for name, value in getattr(data, "__dict__", {}).items() if name[0] != "_" and is_small(value)}
