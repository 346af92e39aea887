"""What an anchor holds: the module, and what Lightning keeps beside it."""

import copy
import io
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from .._bundle.pickling import Pickled, is_larger_than, take_apart
from .._bundle.revive import DataPlaceholder, Muted, Placeholder
from .patches import Patches
from .sharding import Unsharder, is_sharded
from .taps import lightning_package

_LARGEST_ATTRIBUTE = 16 * 2**20  # of a datamodule or callback; anything larger is taken for the corpus
_LONGEST_DESCRIPTION = 2048  # items in a dataset's list of class names, or the like
_SCALER_STATE = ("_scale", "_growth_tracker", "_init_scale", "_growth_factor", "_backoff_factor", "_growth_interval")
_TRACKERS = ("torch.utils.tensorboard.", "tensorboardX.", "wandb.", "mlflow.", "comet_ml.", "neptune.", "clearml.")
_PLAIN = (bool, int, float, str, type(None))


def named_state(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> Iterator[tuple[str, Tensor]]:
    """The tensors through which one step can affect the next."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, Tensor):
                yield (f"{prefix}.{name}" if prefix else name), value
    for index, optimizer in enumerate(optimizers):
        for position, state in enumerate(optimizer.state.values()):
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor):
                    yield f"optimizer {index} state {position} {name}", value


def is_finite(data: Tensor, dtype: torch.dtype) -> bool:
    """`data` is the bytes of some elements, on the host."""
    if not dtype.is_floating_point or dtype.itemsize == 1 or not len(data):
        return True
    return all(bool(extreme.isfinite()) for extreme in data.view(dtype).aminmax())


class StatePickler:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._lightning = sys.modules[lightning_package(trainer)]
        self._is_corpus: dict[tuple[str, int], bool] = {}
        self._bulky: set[str] = set()
        self.fullest = "sharded" if is_sharded(trainer.strategy) else "full"

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._trainer.optimizers)

    def pickle(self, contents: str) -> Pickled:
        """`contents` is as in AnchorRecord."""
        trainer, module = self._trainer, self._trainer.lightning_module
        is_whole = self.fullest != "sharded"
        names = {id(tensor): name for name, tensor in named_state(module, trainer.optimizers if is_whole else ())}
        if contents == "no_module":
            return take_apart({"module": None, "weights": dict(named_state(module)) if is_whole else {}}, names)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Under manual optimization, gradients may be carried past an optimizer step.
        keeps_gradients = contents == "full" and not module.automatic_optimization
        state = {
            "module": module,
            "optimizers": self.optimizers if is_whole else None,
            "schedulers": list(trainer.lr_scheduler_configs) if is_whole else None,
            # Its state_dict() would synchronise to read the scale.
            "scaler": scaler and {name: getattr(scaler, name, None) for name in _SCALER_STATE},
            "gradients": [(p, p.grad) for p in module.parameters() if keeps_gradients and p.grad is not None],
            "datamodule": None if trainer.datamodule is None else self._without_corpus(trainer.datamodule),
            "callbacks": [self._without_corpus(each) for each in trainer.callbacks] if _reads_callbacks(module) else [],
        }
        with Patches() as briefly:
            for name in self._bulky & vars(module).keys():
                briefly.set(module, name, _large(vars(module)[name]))
            return take_apart(
                state,
                names,
                leave_out=self._leave_out,
                reducer=None if is_whole else Unsharder(trainer.strategy.model),
                optimizer_state=contents == "full",
                weights=contents != "no_weights",
            )

    def leave_out_bulk(self, limit: int) -> list[str]:
        """From now on, omit the module's large collections, such as a corpus or every step's output. Names them."""
        found = [
            name
            for name, value in vars(self._trainer.lightning_module).items()
            if name not in self._bulky and name not in vars(nn.Module())
            if isinstance(value, Sized) and not isinstance(value, Tensor)
            if is_larger_than(limit, value, self._leave_out)
        ]
        self._bulky.update(found)
        return found

    def _leave_out(self, value: Any) -> Placeholder | bool:
        kind = type(value)
        if isinstance(value, (nn.Module, Tensor)):
            return False
        if isinstance(value, (Dataset, DataLoader)):
            return DataPlaceholder(kind.__name__, _length(value), _description(value))
        if isinstance(value, self._lightning.Trainer):
            return Placeholder("Trainer")
        is_output = isinstance(value, (io.TextIOWrapper, io.BufferedWriter)) and not value.closed and value.writable()
        if is_output or isinstance(value, self._lightning.loggers.Logger) or kind.__module__.startswith(_TRACKERS):
            return "config" not in kind.__name__.lower() and Muted(kind.__name__)  # wandb.config is for reading
        return False

    def _without_corpus(self, owner: Any) -> Any:
        light = copy.copy(owner)
        for name, value in list(vars(light).items()):
            key = (name, id(value))
            if key not in self._is_corpus:
                is_kept = value is self._trainer.lightning_module or isinstance(value, _PLAIN)
                self._is_corpus[key] = not is_kept and is_larger_than(_LARGEST_ATTRIBUTE, value, self._leave_out)
            if self._is_corpus[key]:
                vars(light)[name] = _large(value)
        return light


def _large(value: Any) -> Placeholder:
    return DataPlaceholder(f"large {type(value).__name__}", _length(value), {})


def _length(data: Any) -> int | None:
    with suppress(Exception):  # an iterable dataset has none
        return len(data)
    return None


def _description(data: Any) -> dict[str, Any]:
    """What a step may read from a dataset or loader without touching its items, such as the number of classes."""

    def is_small(value: Any) -> bool:
        if type(value) in (list, tuple):
            return len(value) <= _LONGEST_DESCRIPTION and all(type(item) in _PLAIN for item in value)
        return isinstance(value, Dataset) or (type(value) in _PLAIN and sys.getsizeof(value) < 2**16)

    return {name: value for name, value in getattr(data, "__dict__", {}).items() if name[0] != "_" and is_small(value)}


def _reads_callbacks(module: Any) -> bool:
    """Few modules do, and each callback saved is more code that a replay must be able to import."""
    own = [
        kind for kind in type(module).__mro__ if not kind.__module__.startswith(("pytorch_lightning.", "lightning."))
    ]
    methods = (getattr(member, "fget", member) for kind in own for member in vars(kind).values())
    names = (name for method in methods for name in getattr(getattr(method, "__code__", None), "co_names", ()))
    return any(name.endswith(("callback", "callbacks")) for name in names)
