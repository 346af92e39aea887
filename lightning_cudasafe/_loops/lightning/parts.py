"""Tell the parts of a Trainer that shape the result from those that only run it or report on it."""

from collections import Counter
from functools import cache
from typing import Any

from torch.utils.data import DataLoader

from ..._capture.changes import MODEL, Owners, variables_of

LIGHTNINGS_OWN = ("pytorch_lightning.", "lightning.", "lightning_fabric.")

_MACHINERY = {"Trainer", "Logger", "Strategy", "Profiler", "Fabric", "LightningOptimizer"}
_REPORTING = {"ProgressBar", "ModelSummary", "Checkpoint", "LearningRateMonitor", "DeviceStatsMonitor", "Timer"}
_BASES = ("LightningModule", "LightningDataModule")


def is_machinery(value: Any) -> bool:
    kind: type = type(value)
    return _is_machinery(kind)


@cache
def _is_machinery(kind: Any) -> bool:
    lightnings = {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith(LIGHTNINGS_OWN)}
    is_ours = any(base.__name__ == "RecordingCallback" for base in kind.__mro__)
    return is_ours or not lightnings.isdisjoint(_MACHINERY | _REPORTING)


def training_callbacks(trainer: Any) -> dict[str, Any]:
    """Those that may change the result, by the names of their classes. A second of one class has a number."""
    found, counts = {}, Counter[str]()
    for callback in trainer.callbacks:
        if not is_machinery(callback):
            counts[name := type(callback).__name__] += 1
            found[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return found


def owners_of_state(trainer: Any) -> Owners:
    """Whatever a run may change as it trains. Lightning's own callbacks put all of theirs into a checkpoint."""
    module = trainer.lightning_module
    callbacks = training_callbacks(trainer)
    owners = {MODEL: module, "datamodule": trainer.datamodule}
    owners |= {name: each for name, each in callbacks.items() if not type(each).__module__.startswith(LIGHTNINGS_OWN)}
    kinds = dict.fromkeys(map(type, [*module.modules(), *owners.values()]))
    given = trainer.fit_loop._data_source.instance
    owners["dataset"] = given.dataset if isinstance(given, DataLoader) else None
    managed = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    return Owners(
        owners, variables_of(kinds), {"trainer": trainer} | {str(at): each for at, each in enumerate(managed)}
    )


def bookkeeping_of(owner: Any) -> frozenset[str]:
    """The attributes that Lightning gives each module, datamodule and callback for its own use."""
    kind: type = type(owner)
    return _bookkeeping(kind)


@cache
def _bookkeeping(kind: Any) -> frozenset[str]:
    bases = [base for base in kind.__mro__ if base.__name__ in _BASES and base.__module__.startswith(LIGHTNINGS_OWN)]
    own = {"_hparams_initial", "log", "log_dict"}.union(*(vars(base()) for base in bases))
    return frozenset(own - {"_modules", "_parameters", "_buffers", "training"})
