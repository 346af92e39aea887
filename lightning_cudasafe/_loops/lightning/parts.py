"""Tell the parts of a Trainer that shape the result from those that only run it or report on it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, TypeVar

from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..._bundle.run_state import MODEL
from ..._data.places import collator_of
from ..._record.run_state.owners import Owners, VariablesByName, variables_of

if TYPE_CHECKING:
    from .annotations import Trainer

T = TypeVar("T")

LIGHTNINGS_OWN = ("pytorch_lightning.", "lightning.", "lightning_fabric.")

_MACHINERY = {"Trainer", "Logger", "Strategy", "Profiler", "Fabric", "LightningOptimizer"}
_REPORTING = {"ProgressBar", "ModelSummary", "Checkpoint", "LearningRateMonitor", "DeviceStatsMonitor", "Timer"}
_BASES = ("LightningModule", "LightningDataModule")
_OF_A_TRAINER = {"callbacks", "datamodule", "_loggers", "val_check_batch", "_last_val_time", "_train_start_time"}
_OF_AN_OPTIMIZER = {
    *("state", "param_groups", "defaults", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"),
    *("step", "_opt_called", "_step_count"),  # a scheduler's
    *("_strategy", "_on_before_step", "_on_after_step"),  # Lightning's
}


def is_machinery(value: object) -> bool:
    """Return whether the object only runs the training or reports on it."""
    kind: type = type(value)
    return _is_machinery(kind)


@cache
def _is_machinery(kind: type) -> bool:
    lightnings = {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith(LIGHTNINGS_OWN)}
    is_ours = any(base.__name__ == "RecordingCallback" for base in kind.__mro__)
    return is_ours or not lightnings.isdisjoint(_MACHINERY | _REPORTING)


def training_callbacks(trainer: "Trainer") -> Mapping[str, object]:
    """Return the callbacks that may change the result, by class name. A second of one class has a number."""
    found = {}
    counts = Counter[str]()
    for callback in trainer.callbacks:
        if not is_machinery(callback):
            name = type(callback).__name__
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return found


def owners_of_state(trainer: "Trainer") -> Owners:
    """Return all that a run may change as it trains. Lightning's own callbacks put all their state in a checkpoint."""
    module = trainer.lightning_module
    callbacks = training_callbacks(trainer)
    owners: dict[str, object] = {MODEL: module, "datamodule": trainer.datamodule}
    owners |= {name: each for name, each in callbacks.items() if not type(each).__module__.startswith(LIGHTNINGS_OWN)}
    kinds = dict.fromkeys(map(type, [*module.modules(), *owners.values()]))
    given = trainer.fit_loop._data_source.instance
    owners["dataset"] = given.dataset if isinstance(given, DataLoader) else None
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    optimizers: dict[str, object] = _numbered("optimizer", trainer.optimizers)
    optimizers |= _numbered("Lightning's optimizer", trainer.strategy._lightning_optimizers)
    managed = {"trainer": trainer} | optimizers | _numbered("scheduler", schedulers)
    frameworks_own = {"trainer": _trainers_own(trainer)}
    frameworks_own |= {key: _optimizers_own(each) for key, each in optimizers.items()}
    variables = variables_of(kinds)
    collating = set[str]()
    for name, loader in _loaders(trainer).items():
        parts = _parts_of(name, loader)
        parts |= {key: each for key, each in _collate_variables(loader).items() if key not in variables}
        if name.startswith("train") and not loader.num_workers:
            collating |= parts.keys() - {f"{name}.dataset"}
        variables |= parts
    return Owners(owners, variables, managed, frameworks_own, collating)


def loaders_parts(trainer: "Trainer") -> Mapping[str, object]:
    """Return the datasets and collate functions that are in use, by their names among the owners."""
    found = [_parts_of(name, loader) for name, loader in _loaders(trainer).items()]
    return {key: names[name] for parts in found for key, (names, name) in parts.items()}


def loaders_variables(trainer: "Trainer") -> list[str]:
    """Return the names of the variables that the loaders' collate functions use."""
    return [key for loader in _loaders(trainer).values() for key in _collate_variables(loader)]


def _collate_variables(loader: DataLoader) -> VariablesByName:
    collate = vars(loader)["collate_fn"]
    if type(collate) is partial:
        collate = collate.func
    if type(collate) is MethodType:
        collate = collate.__func__
    return variables_of([collate if type(collate) is FunctionType else type(collate)])


def _loaders(trainer: "Trainer") -> dict[str, DataLoader]:
    found: dict[str, DataLoader] = {}
    for stage, loop in (("train", trainer.fit_loop), ("validation", trainer.fit_loop.epoch_loop.val_loop)):
        found |= _numbered(f"{stage} loader", getattr(loop._combined_loader, "flattened", []))
    return {name: loader for name, loader in found.items() if _is_real_loader(loader)}


def _is_real_loader(loader: object) -> bool:
    """Return whether it is a real DataLoader. A subclass may be a mere wrapper, with none of the attributes."""
    return issubclass(type(loader), DataLoader) and vars(loader).keys() >= {"collate_fn", "dataset", "num_workers"}


def _parts_of(name: str, loader: DataLoader) -> VariablesByName:
    attributes = vars(loader)
    found: VariablesByName = {f"{name}.collate_fn": (attributes, "collate_fn")}
    inner = {"collate_fn's object": collator_of(loader)}
    collate = attributes["collate_fn"]
    dataset = attributes["dataset"]
    if type(collate) is partial:
        inner |= {"collate_fn.args": collate.args, "collate_fn.keywords": collate.keywords}
    if issubclass(type(dataset), Dataset):
        inner = {"dataset": dataset} | inner
    return found | {f"{name}.{key}": (inner, key) for key in inner}


def _numbered(name: str, objects: Iterable[T]) -> dict[str, T]:
    return {f"{name} {number}" if number else name: each for number, each in enumerate(objects)}


def _trainers_own(trainer: "Trainer") -> Collection[str]:
    """Return the attributes that Lightning manages on a Trainer.

    Its settings are not among them, since a run may anneal one, such as `gradient_clip_val`.
    """
    kinds = {name: type(part).__mro__ for name, part in vars(trainer).items()}
    return _OF_A_TRAINER | {
        name for name, bases in kinds.items() if any(str(base.__module__).startswith(LIGHTNINGS_OWN) for base in bases)
    }


def _optimizers_own(optimizer: object) -> Collection[str]:
    """Return the attributes that the frameworks manage on an optimizer.

    A wrapped optimizer is among them if its wrapper has a `state_dict` of its own, which holds the inner one's state.
    """
    saves_inner = getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict
    return _OF_AN_OPTIMIZER | {
        name
        for name, part in vars(optimizer).items()
        if name.startswith("_optimizer") or (saves_inner and issubclass(type(part), Optimizer))
    }


def bookkeeping_of(owner: object) -> frozenset[str]:
    """Return the attributes that Lightning gives each module, datamodule and callback for its own use."""
    kind: type = type(owner)
    return _bookkeeping(kind)


@cache
def _bookkeeping(kind: type) -> frozenset[str]:
    bases = [base for base in kind.__mro__ if base.__name__ in _BASES and base.__module__.startswith(LIGHTNINGS_OWN)]
    own = {"_hparams_initial", "log", "log_dict"}.union(*(vars(base()) for base in bases))
    return frozenset(own - {"_modules", "_parameters", "_buffers", "training"})
