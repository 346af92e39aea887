"""A plain loop's parts and step functions as a LoopState."""

import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._bundle.process_state import SCRIPTS
from ..._bundle.revive import DataPlaceholder, Muted, Placeholder, Unwatched
from ..._data.lengths import known_length
from ..._record.loop import Lighten
from ..._util.signals import terminate_soon
from .parts import Parts, is_part
from .variables import Variables, variables_of

_SHARDED = {"FullyShardedDataParallel", "FSDPModule"}
_PROGRESS_AND_LOGGING = (
    "tqdm.",
    "rich.",
    "accelerate.tracking",
    "lightning.fabric.loggers.",
    "lightning_fabric.loggers.",
)
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "transformers", "peft")


class PlainState:
    """The LoopState of a loop that uses `watch`. If there are several models, `module` has them as its children."""

    loop = "plain"
    count = 0  # of the step that is about to run
    is_mid_update = False
    has_pending_gradients: Callable[[], bool] = bool  # it gives False, until the run puts its own function here

    def __init__(self, parts: Parts, functions: dict[int, Any], device: torch.device) -> None:
        self.parts = parts
        self.functions = functions
        self.device = device
        self.module = parts.root()
        self.default_dirpath = Path("cudasafe").absolute()
        self._is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = torch.distributed.get_rank() if self._is_in_group else 0
        kinds = {kind.__name__ for part in self.module.modules() for kind in type(part).__mro__}
        self.sharded = self.module if kinds & _SHARDED else None

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.parts.optimizers

    @property
    def homes(self) -> Collection[str]:
        return {each.__module__ for step in self.functions.values() for each in Variables(step).functions}

    def describe(self) -> dict[str, Any]:
        world_size = torch.distributed.get_world_size() if self._is_in_group else 1
        ranks = {"local_rank": "LOCAL_RANK", "num_devices": "LOCAL_WORLD_SIZE"} if world_size > 1 else {}
        return {
            "loop": self.loop,
            "versions": {name: sys.modules[name].__version__ for name in _FRAMEWORKS if name in sys.modules},
            "lightning": "",
            "entry": "fit" if self.optimizers else "validate",
            "precision": "16-mixed" if any(each.is_enabled() for each in self.parts.scalers) else "32-true",
            "world_size": world_size,
            "ranks": {name: int(os.environ[each]) for name, each in ranks.items() if each in os.environ},
            "trainer_arguments": {},
            "resumable": True,
        }

    def snapshot_contents(self, lighten: Lighten, *, is_full: bool) -> dict[str, Any]:
        keeps_gradients = is_full and self.has_pending_gradients()
        weights = [each for each in self.module.parameters() if each.grad is not None] if keeps_gradients else []
        return vars(self.parts) | {
            "count": self.count,
            "gradients": [(each, each.grad) for each in weights],
            "functions": dict(self.functions),
            "imported": {number: _lightened(Variables(step), lighten) for number, step in self.functions.items()},
        }

    def stand_in_for(self, value: object) -> Placeholder | None:
        kind = type(value)
        homes = [str(base.__module__) for base in kind.__mro__]
        if kind.__module__.startswith(__package__.rpartition(".")[0]):
            return Unwatched(kind.__name__)
        if homes[0].startswith("datasets.") and kind.__name__.endswith(("Dataset", "DatasetDict")):
            return DataPlaceholder(kind.__name__, known_length(value), {})
        return Muted(kind.__name__) if any(home.startswith(_PROGRESS_AND_LOGGING) for home in homes) else None

    def protect_teardown(self) -> None:
        """Do nothing, since no framework tears a plain loop down."""

    def pass_on_sigterm(self) -> None:
        terminate_soon()

    def close_progress_bar(self) -> None:
        """Close tqdm's bars, which would draw themselves over our messages, and again at exit."""
        tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        for bar in list(getattr(tqdm, "_instances", ())):  # it has no public list of the open bars
            bar.close()


def device_of(module: nn.Module, leaves: Collection[Tensor] = ()) -> torch.device:
    places = (each.device for each in (*module.parameters(), *module.buffers(), *leaves))
    return next((place for place in places if place.type not in ("cpu", "meta")), torch.device("cpu"))


def _lightened(variables: Variables, lighten: Lighten) -> dict[str, object]:
    """Keep out of the snapshot any corpus that a step has within reach.

    Returns those of the step's models and tensors that are globals of an importable module, since a replay's import
    would make them anew or not at all.
    """
    values = variables.read()
    needed = {id(each) for each in values.values() if issubclass(type(each), Tensor) or is_part(each)}
    walked = needed | variables.objects.keys()
    for owner in (*variables.functions, *variables.objects.values()):
        own = variables_of(owner) if type(owner) is FunctionType else object.__getattribute__(owner, "__dict__")
        lighten(owner, {name: each for name, each in own.items() if id(each) not in walked and not callable(each)})
    imported = (path for path, (holder, _) in variables.slots.items() if is_importable(holder))
    return {path: values[path] for path in imported if id(values[path]) in needed}


def is_importable(scope: Any) -> bool:
    """Whether it is the globals of a module that a replay imports, as opposed to those of a script."""
    return type(scope) is dict and "__spec__" in scope and scope.get("__name__") not in SCRIPTS
