"""Describe a `fit` exactly: its command, code, settings, weights and data."""

import os
import re
import sys
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from ..._base.code import users_bases
from ..._bundle.containers import stored_attributes
from ..._capture.datasets import has_indices, indices_of, mark_of
from ..._recovery.digest import Digester, settings_of, short
from ..._recovery.identity import Facts
from ..._recovery.matching import CHECKPOINT
from .parts import bookkeeping_of, is_machinery, training_callbacks

_TRAINER = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision", "world_size"),
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
)
_DATED = re.compile(r"\d{4}-?\d\d-?\d\d|\d{9}")
_OF_ONE_START = re.compile(r"(?i)(\b|_)(seed|pid|port|id|workers|restarts?|attempts?|start(ed)?|time|t0)(\b|_)")
_LARGEST_SETTING = 10**9  # a larger number is a time or a drawn id
_DEEPEST_NUMBER = 4
_MOST_SETTINGS = 512  # in one collection. More are data
_BYTES_OF_A_WEIGHT = 2**18  # weights that differ do so nearly everywhere
_LARGEST_SEED = 2**32  # torch's own, in a script that sets none, is 64 random bits


class Experiment:
    """Owns the facts of one `fit`. Make it before any checkpoint is loaded, and before the strategy is set up."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._digester = Digester(is_machinery)
        self._facts = Facts()
        self._add_model()
        self._add_surroundings()
        self._add_code(self._facts)

    def script(self, checkpoint: str | None, global_step: int) -> Facts:
        """Once the optimizers have been made, and before their state is loaded."""
        trainer, facts = self._trainer, self._facts
        words = [os.path.basename(sys.argv[0]), *_without_checkpoint(sys.argv[1:], checkpoint)]
        # A batch script runs again when it is requeued, and may put the date into an argument.
        facts.fixed["its command line"] = short([word for word in words if not _DATED.search(word)])
        facts.settings["its command line"] = short(words)
        facts.settings[CHECKPOINT] = short(checkpoint, global_step)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        kinds = [type(each).__name__ for each in (*trainer.optimizers, *schedulers)]
        facts.fixed["the optimizers"] = short(
            kinds, [_numbers(dict(each)) for each in (*groups, *map(vars, schedulers))]
        )
        functions = [value for each in schedulers for name, value in vars(each).items() if name != "optimizer"]
        facts.settings["the schedulers"] = short(self._digester.of(functions))
        self._add_code(facts)
        return facts

    def data(self, loaders: dict[str, Any]) -> Facts:
        """Of the training loaders, as the script has just made them."""
        facts, digester = Facts(), self._digester
        digester.code.clear()
        for name, loader in loaders.items():
            if isinstance(loader, DataLoader):
                records = has_indices(loader) and (mark_of(loader.dataset), indices_of(loader))
                facts.fixed[f"the data of {name}"] = short(loader.batch_size, loader.drop_last, records)
            facts.settings[f"the data of {name}"] = short(digester.of(loader))
        self._add_code(facts)
        facts.settings = {name: each for name, each in facts.settings.items() if name not in self._facts.settings}
        return facts

    def _add_model(self) -> None:
        module, fixed, settings = self._trainer.lightning_module, self._facts.fixed, self._facts.settings
        weights = [*module.parameters(), *module.buffers()]
        settings["the initial weights"] = short([self._digester.of_tensor(w, _BYTES_OF_A_WEIGHT) for w in weights])
        fixed["the model's layers"] = short(
            [(name, type(part).__name__, _torchs_settings(part)) for name, part in module.named_modules()],
            [None if is_lazy(each) else (*each.shape, each.requires_grad) for each in module.parameters()],
        )
        self._add_attributes("the model", module, settings_of(module))

    def _add_surroundings(self) -> None:
        trainer, fixed, settings = self._trainer, self._facts.fixed, self._facts.settings
        seed = torch.initial_seed()
        settings["the seed"] = short(os.environ.get("PL_GLOBAL_SEED"), seed if seed < _LARGEST_SEED else None)
        fixed["Slurm's array task"] = short(os.environ.get("SLURM_ARRAY_TASK_ID"))
        for name in _TRAINER:
            fixed[f"the Trainer's {name}"] = short(getattr(trainer, name))
        if trainer.datamodule is not None:
            self._add_attributes("the datamodule", trainer.datamodule, stored_attributes(trainer.datamodule))
        for name, callback in training_callbacks(trainer).items():
            self._digester.pass_over(callback)
            settings[f"the callback {name}"] = short(self._digester.of(_own(callback, stored_attributes(callback))))
        for stage, loop in (("train", trainer.fit_loop), ("validate", trainer.fit_loop.epoch_loop.val_loop)):
            settings[f"the {stage} loader or its data"] = short(self._digester.of(loop._data_source.instance))

    def _add_attributes(self, owner_name: str, owner: Any, attributes: dict[str, Any]) -> None:
        """One by one, so that a message can name the one that differs."""
        own = _own(owner, attributes)
        hyperparameters = own.pop("_hparams", {})
        named = hyperparameters.items() if isinstance(hyperparameters, dict) else [("", hyperparameters)]
        own |= {f"hparams.{name}".removesuffix("."): value for name, value in named} | own.pop("_modules", {})
        self._digester.pass_over(owner)
        for name, value in own.items():
            self._facts.settings[f"{owner_name}'s {name}"] = short(self._digester.of(value))
            _add_numbers(self._facts, f"{owner_name}'s {name}", value)

    def _add_code(self, facts: Facts) -> None:
        self._digester.digest_variables()
        facts.fixed |= {f"the code of {name}": digest for name, digest in self._digester.code.items()}
        for name, digest in self._digester.variables.items():
            facts.settings[name.removeprefix("__main__.")] = short(digest)
            if type(value := self._digester.values[name]) is not list:  # which may be a log
                _add_numbers(facts, name.removeprefix("__main__."), value)


def _add_numbers(facts: Facts, name: str, value: Any) -> None:
    if numbers := _numbers_in(name, value, _DEEPEST_NUMBER):
        facts.numbers[name] = short(numbers)


def _numbers_in(name: str, value: Any, depth: int) -> list[float]:
    """Of a setting or a configuration, but for those that each start may draw or be given anew."""
    kind = type(value)
    if _OF_ONE_START.search(name):
        return []
    if kind in (bool, int, float):
        return [value] if abs(value) < _LARGEST_SETTING else []
    if not depth or is_machinery(value) or issubclass(kind, (nn.Module, Dataset, DataLoader, type)):
        return []
    if kind in (list, tuple):
        parts: dict[Any, Any] = dict(enumerate(value))
    elif issubclass(kind, dict):
        parts = dict(dict.items(value))
    else:
        is_configuration = issubclass(kind, (Namespace, SimpleNamespace)) or users_bases(kind)
        parts = stored_attributes(value) if is_configuration else {}
    if len(parts) > _MOST_SETTINGS:
        return []
    return [number for key, part in parts.items() for number in _numbers_in(str(key), part, depth - 1)]


def _own(owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in bookkeeping_of(owner)}


def _without_checkpoint(words: list[str], checkpoint: str | None) -> list[str]:
    """An argument that names it is left out, with its option, since the checkpoint is compared by itself."""
    kept: list[str] = []
    for word in words:
        values = {word, word.partition("=")[2]}
        if checkpoint is None or not ("last" in values or checkpoint in map(os.path.realpath, values)):
            kept.append(word)
        elif kept and not word.startswith("-") and re.fullmatch(r"-[^=]+", kept[-1]):
            kept.pop()
    return kept


def _torchs_settings(layer: torch.nn.Module) -> object:
    """Such as the rate of a dropout. The user's own layers may hold a name or a time as well."""
    return _numbers(vars(layer)) if type(layer).__module__.startswith("torch.nn.") else None


def _numbers(attributes: dict[str, Any]) -> object:
    def is_numeric(value: Any) -> bool:
        return all(map(is_numeric, value)) if type(value) in (list, tuple) else isinstance(value, (int, float))

    return {name: value for name, value in attributes.items() if is_numeric(value) and not name.startswith("_")}
