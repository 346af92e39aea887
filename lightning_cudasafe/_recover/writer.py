"""The fresh process that turns a snapshot into a checkpoint. Each loop says what goes into that."""

import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from .._bundle import process_state, revive
from .._bundle.manifest import Setup, read_manifest
from .._bundle.resume import CannotResume
from .._replay import calls, guard, spawn
from .._replay.imports import Imports
from .._replay.ranks import join_group
from .._replay.redirect import redirected_to_cpu
from .._util.errors import headline
from .._util.patches import Patches
from .rescue import Rescue

# It gets the snapshot and the scratch folder, and returns what to save, or None if it has written the output itself.
Dump = Callable[[Rescue, Setup, revive.LoadedSnapshot, Path], dict[str, object] | None]


def main(dump: Dump) -> None:
    calls.serve(partial(_write, dump))


def _write(dump: Dump, rescue: Rescue, scratch: Path) -> str | None:
    """Write the checkpoint. Returns None, or the reason why it cannot be written."""
    try:
        imports = Imports(str(rescue.bundle), rescue.import_path, rescue.cwd)
        imports.load_framework(scratch)
        error = imports.load_users_code(for_cpu=True)
        if isinstance(error, BaseException):
            if spawn.are_gpus_hidden() and rescue.had_gpu:
                os._exit(spawn.NEEDS_GPUS)
            raise CannotResume(
                f"its model does not load here ({headline(error)}). Run this in the project's environment"
            )
        if checkpoint := _checkpoint(rescue, dump, scratch):
            _save(checkpoint, rescue.output)
    except CannotResume as refusal:
        return refusal.reason
    return None


def check_weights(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if not parameter.is_floating_point() or parameter.itemsize == 1:
            continue
        is_sound = parameter.isfinite() if parameter.requires_grad else ~parameter.isnan()  # a mask may hold -inf
        if not is_sound.all():
            raise CannotResume(f"its weights are non-finite: {name} holds NaN or infinity")


def _checkpoint(rescue: Rescue, dump: Dump, scratch: Path) -> dict[str, object] | None:
    setup = read_manifest(rescue.bundle).setup
    with Patches() as patches:
        join_group(setup, rescue.snapshot.step.rank, patches)
        patches.enter_context(redirected_to_cpu(setup))
        patches.enter_context(guard.in_runs_folder(setup.working_directory))
        patches.enter_context(guard.kept_alive())
        snapshot = revive.load_snapshot(rescue.bundle, rescue.snapshot)
        process_state.restore(snapshot.get("process", []))
        return dump(rescue, setup, snapshot, scratch)


def _save(checkpoint: dict[str, object], output: Path) -> None:
    def refuse(placeholder: revive.Placeholder, protocol: int) -> None:
        raise CannotResume(f"its state includes a {placeholder._kind}, which was not saved")

    with Patches() as patches:
        patches.set(revive.Placeholder, "__reduce_ex__", refuse)
        try:
            torch.save(checkpoint, output)
        except (CannotResume, pickle.PicklingError, AttributeError, TypeError) as error:
            # Hyperparameters that cannot be pickled are left out, as Lightning does.
            keys = [key for key in checkpoint if key.endswith(("hyper_parameters", "hparams_name", "hparams_type"))]
            if not keys:
                reason = error.reason if isinstance(error, CannotResume) else f"pickling raised {headline(error)}"
                raise CannotResume(reason) from error
            _save({key: part for key, part in checkpoint.items() if key not in keys}, output)
