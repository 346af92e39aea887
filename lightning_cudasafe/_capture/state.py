"""What an anchor holds: the module, and what Lightning keeps beside it."""

import copy
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from .._bundle.pickling import Pickled, is_larger_than, take_apart
from .._bundle.revive import Placeholder
from .taps import lightning_package

_LARGEST_DATAMODULE_ATTRIBUTE = 16 * 2**20  # anything larger is taken for the corpus
_SCALER_STATE = ("_scale", "_growth_tracker", "_init_scale", "_growth_factor", "_backoff_factor", "_growth_interval")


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


class StatePickler:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        lightning = sys.modules[lightning_package(trainer)]
        self._not_saved = (Dataset, DataLoader, lightning.Trainer, lightning.loggers.Logger)
        self._is_corpus: dict[tuple[str, int], bool] = {}

    def pickle(self, contents: str) -> Pickled:
        """`contents` is as in AnchorRecord."""
        trainer, module = self._trainer, self._trainer.lightning_module
        names = {id(tensor): name for name, tensor in named_state(module, trainer.optimizers)}
        if contents == "no_module":
            return take_apart({"module": None, "weights": dict(named_state(module))}, names)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Under manual optimization, gradients may be carried past an optimizer step.
        keeps_gradients = contents == "full" and not module.automatic_optimization
        state = {
            "module": module,
            "optimizers": list(trainer.optimizers),
            "schedulers": list(trainer.lr_scheduler_configs),
            # Its state_dict() would synchronise to read the scale.
            "scaler": scaler and {name: getattr(scaler, name, None) for name in _SCALER_STATE},
            "gradients": [(p, p.grad) for p in module.parameters() if keeps_gradients and p.grad is not None],
            "datamodule": self._datamodule(),
        }
        return take_apart(
            state,
            names,
            leave_out=self._leave_out,
            optimizer_state=contents == "full",
            weights=contents != "no_weights",
        )

    def _leave_out(self, value: Any) -> bool:
        return isinstance(value, self._not_saved) and not isinstance(value, nn.Module)

    def _datamodule(self) -> Any:
        if self._trainer.datamodule is None:
            return None
        light = copy.copy(self._trainer.datamodule)
        for name, value in list(vars(light).items()):
            key = (name, id(value))
            if key not in self._is_corpus:
                self._is_corpus[key] = is_larger_than(_LARGEST_DATAMODULE_ATTRIBUTE, value, self._leave_out)
            if self._is_corpus[key]:
                vars(light)[name] = Placeholder(f"large {type(value).__name__}")
        return light
