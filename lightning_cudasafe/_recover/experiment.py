"""Describe a run exactly: its command, code, settings, weights and data. Each framework adds its own parts."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from .._bundle.containers import stored_attributes
from .._data.datasets import has_indices, indices_of, mark_of
from .._util.code import users_bases
from .digest import Digester, settings_of, short
from .identity import Facts
from .matching import CHECKPOINT

_DATED = re.compile(r"\d{4}-?\d\d-?\d\d|\d{9}")
_OF_ONE_START = re.compile(r"(?i)(\b|_)(seed|pid|port|id|workers|restarts?|attempts?|start(ed)?|time|t0)(\b|_)")
_LARGEST_SETTING = 10**9  # a larger number is a time or a drawn id
_DEEPEST_NUMBER = 4
_MOST_SETTINGS = 512  # in one collection. More are data
_BYTES_OF_A_WEIGHT = 2**18  # weights that differ do so nearly everywhere
_LARGEST_SEED = 2**32  # torch's own, in a script that sets none, is 64 random bits


class Experiment:
    """Collects the facts that identify one run. Make it before any checkpoint is loaded."""

    def __init__(self, is_machinery: Callable[[object], bool]) -> None:
        """`is_machinery` says which objects only run the job or report on it."""
        self.facts = Facts()
        self.digester = Digester(is_machinery)
        self._is_machinery = is_machinery
        seed = torch.initial_seed()
        chosen_seed = seed if seed < _LARGEST_SEED else None
        self.facts.settings["the seed"] = short(os.environ.get("PL_GLOBAL_SEED"), chosen_seed)
        self.facts.fixed["Slurm's array task"] = short(os.environ.get("SLURM_ARRAY_TASK_ID"))

    def add_model(self, module: nn.Module, bookkeeping: Collection[str] = ()) -> None:
        """Add the model's weights, layers and attributes, except the `bookkeeping` that its framework gave it."""
        weights = [*module.parameters(), *module.buffers()]
        self.facts.settings["the initial weights"] = short(
            [self.digester.of_tensor(w, _BYTES_OF_A_WEIGHT) for w in weights]
        )
        self.facts.fixed["the model's layers"] = short(
            [(name, type(part).__name__, _torchs_settings(part)) for name, part in module.named_modules()],
            [None if is_lazy(each) else (*each.shape, each.requires_grad) for each in module.parameters()],
        )
        own = {name: each for name, each in settings_of(module).items() if name not in bookkeeping}
        self.add_attributes("the model", module, own)

    def script(self, checkpoint: str | None, global_step: int) -> Facts:
        """Add the command line and the code, and return all the facts.

        Call this last. `checkpoint` is the one that the script resumes from by itself.
        """
        facts = self.facts
        words = [os.path.basename(sys.argv[0]), *_without_checkpoint(sys.argv[1:], checkpoint)]
        # A batch script runs again when it is requeued, and may put the date into an argument.
        facts.fixed["its command line"] = short([word for word in words if not _DATED.search(word)])
        facts.settings["its command line"] = short(words)
        facts.settings[CHECKPOINT] = short(checkpoint, global_step)
        self.add_code(facts)
        return facts

    def data(self, loaders: dict[str, object]) -> Facts:
        """Return the facts of the training loaders, as the script has just made them."""
        facts = Facts()
        digester = self.digester
        digester.code.clear()
        for name, loader in loaders.items():
            if isinstance(loader, DataLoader):
                records = has_indices(loader) and (mark_of(loader.dataset), indices_of(loader))
                facts.fixed[f"the data of {name}"] = short(loader.batch_size, loader.drop_last, records)
            facts.settings[f"the data of {name}"] = short(digester.of(loader))
        self.add_code(facts)
        facts.settings = {name: each for name, each in facts.settings.items() if name not in self.facts.settings}
        return facts

    def add_attributes(self, owner_name: str, owner: object, attributes: dict[str, Any]) -> None:
        """Add an object's attributes one by one, so that a message can name the one that differs."""
        own = dict(attributes)
        hyperparameters = own.pop("_hparams", {})
        named = hyperparameters.items() if isinstance(hyperparameters, dict) else [("", hyperparameters)]
        layers = own.pop("_modules", {})
        own |= {f"hparams.{name}".removesuffix("."): value for name, value in named}
        own |= layers
        self.digester.pass_over(owner)
        for name, value in own.items():
            self.facts.settings[f"{owner_name}'s {name}"] = short(self.digester.of(value))
            self._add_numbers(self.facts, f"{owner_name}'s {name}", value)

    def add_code(self, facts: Facts) -> None:
        """Add the user's functions that the digester has met, and the variables that they name."""
        self.digester.digest_variables()
        facts.fixed |= {f"the code of {name}": digest for name, digest in self.digester.code.items()}
        for name, digest in self.digester.variables.items():
            label = name.removeprefix("__main__.")
            value = self.digester.values[name]
            facts.settings[label] = short(digest)
            if type(value) is not list:  # a list may be a log
                self._add_numbers(facts, label, value)

    def _add_numbers(self, facts: Facts, name: str, value: object) -> None:
        if numbers := _numbers_in(name, value, _DEEPEST_NUMBER, self._is_machinery):
            facts.numbers[name] = short(numbers)


def _numbers_in(name: str, value: Any, depth: int, is_machinery: Callable[[object], bool]) -> list[float]:
    """Return the numbers in a setting or a configuration, except those that may be new at each start."""
    kind = type(value)
    if _OF_ONE_START.search(name):
        return []
    if kind in (bool, int, float):
        return [value] if abs(value) < _LARGEST_SETTING else []
    if not depth or is_machinery(value) or issubclass(kind, (nn.Module, Dataset, DataLoader, type)):
        return []
    if kind in (list, tuple):
        parts: dict[Any, object] = dict(enumerate(value))
    elif issubclass(kind, dict):
        parts = dict(dict.items(value))
    else:
        is_configuration = issubclass(kind, (Namespace, SimpleNamespace)) or users_bases(kind)
        parts = stored_attributes(value) if is_configuration else {}
    if len(parts) > _MOST_SETTINGS:
        return []
    return [number for key, part in parts.items() for number in _numbers_in(str(key), part, depth - 1, is_machinery)]


def _without_checkpoint(words: list[str], checkpoint: str | None) -> list[str]:
    """Drop the argument that names the checkpoint, with its option, since the checkpoint is compared separately."""
    kept: list[str] = []
    for word in words:
        values = {word, word.partition("=")[2]}
        if checkpoint is None or not ("last" in values or checkpoint in map(os.path.realpath, values)):
            kept.append(word)
        elif kept and not word.startswith("-") and re.fullmatch(r"-[^=]+", kept[-1]):
            kept.pop()
    return kept


def _torchs_settings(layer: torch.nn.Module) -> object:
    """Return the numbers of one of torch's layers, such as a dropout's rate.

    The user's own layers give None, because they may hold a name or a time as well.
    """
    return numbers_of(vars(layer)) if type(layer).__module__.startswith("torch.nn.") else None


def numbers_of(attributes: dict[str, object]) -> object:
    """Return the public attributes that are numbers, or lists of numbers."""

    def is_numeric(value: Any) -> bool:
        return all(map(is_numeric, value)) if type(value) in (list, tuple) else isinstance(value, (int, float))

    return {name: value for name, value in attributes.items() if is_numeric(value) and not name.startswith("_")}
