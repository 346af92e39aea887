"""The models, optimizers, schedulers and scalers that `watch` is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._bundle import revive

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel, revive.Parallel)
_INNER_MODULES = ("_original_module", "_orig_mod")  # Fabric's and torch.compile's
_INNER = {"_FabricOptimizer": "_optimizer", "AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}


@dataclass
class Parts:
    """The objects of a plain loop, each without its wrappers, so that names are those of the user's own classes."""

    models: dict[str, nn.Module] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    scalers: list[GradScaler] = field(default_factory=list)

    def adopt(self, value: object) -> None:
        """Add the value if it is an optimizer, a scheduler or a scaler that is not yet known."""
        value = unwrapped(value)
        lists: Any = (Optimizer, self.optimizers), (LRScheduler, self.schedulers), (GradScaler, self.scalers)
        for kind, known in lists:
            if issubclass(type(value), kind) and not any(value is each for each in known):
                known.append(value)

    def root(self) -> nn.Module:
        """Return the one model, or a new module that has all the models as its children."""
        if len(self.models) == 1:
            return next(iter(self.models.values()))
        root = nn.Module()
        root._modules.update(self.models)  # a name may be that of a method, as `train` is
        return root


def parts_of(given: Sequence[object], read_variables: Callable[[], Mapping[str, object]]) -> Parts:
    """Sort the arguments of `watch`. Several models are named by their keys, or else by the caller's variables."""
    parts = Parts()
    variables = {}
    if sum(isinstance(value, nn.Module) for _, value in _flattened(given)) > 1:
        variables = dict(read_variables())
    for key, value in _flattened(given):
        if isinstance(value, nn.Module):
            name = key or next((name for name, each in variables.items() if each is value), "model")
            name = name.replace(".", "_")
            model = unwrapped(value)
            if not any(model is known for known in parts.models.values()):
                if name in parts.models:
                    name = f"{name}_{len(parts.models)}"
                parts.models[name] = model
        elif hasattr(value, "state_dict") and hasattr(value, "step") and not is_part(value):
            parts.schedulers.append(value)  # timm's, for one, have no base in torch
        elif is_part(value):
            parts.adopt(value)
        elif value is not None:
            raise TypeError(
                f"watch takes models, optimizers, schedulers and scalers, or a transformers.Trainer. "
                f"It got a {type(value).__name__}."
            )
    if not parts.models:
        raise TypeError("watch needs the model.")
    return parts


def is_part(value: object) -> bool:
    return issubclass(type(unwrapped(value)), (nn.Module, Optimizer, LRScheduler, GradScaler))


def unwrapped(value: Any) -> Any:
    if issubclass(type(value), nn.Module):
        names = ("module",) if isinstance(value, _PARALLEL) else _INNER_MODULES
        inner = next((value._modules[name] for name in names if name in value._modules), None)
    else:
        wrappers = [kind.__name__ for kind in type(value).__mro__ if kind.__name__ in _INNER]
        inner = vars(value)[_INNER[wrappers[0]]] if wrappers else None
    return value if inner is None else unwrapped(inner)


def _flattened(given: object, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        for name, each in given.items():
            yield from _flattened(each, str(name))
    elif isinstance(given, (list, tuple)):
        for each in given:
            yield from _flattened(each, key)
    else:
        yield key, given
