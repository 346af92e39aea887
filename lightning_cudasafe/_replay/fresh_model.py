"""Carry a freshly built model, or the function that builds one, to the process that replays."""

from collections.abc import Callable
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from .._bundle import revive
from .._bundle.manifest import BundleError
from .._bundle.pickling import take_apart
from .._bundle.revive import LoadedSnapshot
from .._record.snapshots.state import named_state


def save(model: object, file: Path) -> None:
    """Save a module, a function that returns one, or such a function's "package.module:name"."""
    pickled = take_apart({"model": model}, {})
    if pickled.lost_modules:  # it may be only the outermost module that refuses
        pickled = take_apart({"type": type(model), "attributes": vars(model)}, {}, leave_out=_placeholder_if_trainer)
    if pickled.lost_modules:
        raise BundleError(
            f"{pickled.lost_modules[0]} cannot be pickled. Give a function that builds the model instead."
        )
    pickled.write(file)


def _placeholder_if_trainer(value: object) -> revive.Placeholder | bool:
    return any(kind.__name__ == "Trainer" for kind in type(value).__mro__) and revive.Placeholder("Trainer")


def builder(file: Path, folder: str) -> Callable[[], nn.Module]:
    """Return a function that builds the model that `save` wrote to `file`."""

    def build() -> nn.Module:
        with chdir(folder):
            saved = revive.load(file)
        if "model" in saved:
            return as_model(saved["model"], folder)
        model: nn.Module = revive.blank(saved["type"])
        vars(model).update(saved["attributes"])
        return model

    return build


def as_model(given: object, folder: str) -> nn.Module:
    """Turn a module, a factory or a factory's name into a module.

    A factory runs in the caller's `folder`, where its configuration files are.
    """
    with chdir(folder):
        return _as_model(given)


def with_saved_weights(model: nn.Module, snapshot: LoadedSnapshot) -> nn.Module:
    saved = snapshot["weights"] if snapshot["module"] is None else dict(named_state(snapshot["module"]))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name in saved and isinstance(tensor, torch.Tensor) and saved[name].shape == tensor.shape:
                tensor.copy_(saved[name])
    return model


def _as_model(given: object) -> nn.Module:
    if isinstance(given, str):
        module, _, name = given.partition(":")
        try:
            given = getattr(import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise BundleError(
                f"the model {given!r} does not import ({error}). Give it as package.module:factory"
            ) from error
    model = given() if callable(given) and not isinstance(given, nn.Module) else given
    if not isinstance(model, nn.Module):
        raise BundleError(f"the given model is a {type(model).__name__}, not a module")
    return model
