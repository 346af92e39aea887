"""The private parts of Lightning that capture depends on, each with its reason."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .._report.model import Step
from .patches import Patches

Tap = Callable[[Any, int, int, int], None]  # batch, batch_idx, dataloader_idx, number of loaders

_HOST_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


def lightning_package(trainer: Any) -> str:
    unified = any(base.__module__.startswith("lightning.pytorch") for base in type(trainer).__mro__)
    return "lightning.pytorch" if unified else "pytorch_lightning"


def tap_batches(trainer: Any, patches: Patches, tap: Tap) -> None:
    """Callbacks see a batch only once it is on the device, and after hooks that may have changed it."""

    def before_training(convert_input: Callable[[Any], Any], batch: Any) -> Any:
        if trainer.training:  # the first thing that the training loop does with a batch
            tap(batch, trainer.fit_loop.epoch_loop.batch_idx + 1, 0, 1)
        return convert_input(batch)

    def before_evaluation(loop: Any, step: Callable[..., Any], batch: Any, index: int, loader: int, *rest: Any) -> Any:
        tap(batch, index, loader, loop.num_dataloaders if getattr(loop, "_is_sequential", True) else 1)
        return step(batch, index, loader, *rest)

    patches.wrap(trainer.precision_plugin, "convert_input", before_training)
    for loop in _evaluation_loops(trainer):
        name = "_predict_step" if loop is trainer.predict_loop else "_evaluation_step"
        patches.wrap(loop, name, partial(before_evaluation, loop))


def tap_loaders(trainer: Any, patches: Patches, watch: Callable[[Any, list[Any]], None]) -> None:
    """By on_train_start, workers have already been handed their first indices."""

    def process(process_dataloader: Callable[[Any], Any], loader: Any) -> Any:
        processed = process_dataloader(loader)
        watch(processed, _loaders_in_use(trainer))
        return processed

    patches.wrap(trainer.strategy, "process_dataloader", process)
    for loader in _loaders_in_use(trainer):  # a second fit reuses its loaders without processing them again
        watch(loader, _loaders_in_use(trainer))


def tap_stage(trainer: Any, patches: Patches, run: Callable[[Callable[[], Any]], Any]) -> None:
    """on_exception does not run in spawned ranks, and any callback before ours could skip it by raising."""
    patches.wrap(trainer, "_run_stage", run)


def current_step(trainer: Any, batch_idx: int, dataloader_idx: int) -> Step:
    stage = trainer.state.stage.value
    return Step(stage, trainer.current_epoch, batch_idx, dataloader_idx, trainer.global_step, trainer.global_rank)


def epoch_length(trainer: Any) -> int | None:
    length = trainer.num_training_batches
    return int(length) if math.isfinite(length) else None


def hooks_touch_host_batch(trainer: Any) -> bool:
    owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
    hooks = [getattr(owner, name) for owner in owners for name in _HOST_HOOKS]
    return not all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)


def close_progress_bar(trainer: Any) -> None:
    """Or it draws itself over our messages, and again at exit."""
    bar = trainer.progress_bar_callback
    if hasattr(bar, "_stop_progress"):
        bar._stop_progress()
    for stage in ("val", "train", "test", "predict"):
        if (line := getattr(bar, f"_{stage}_progress_bar", None)) is not None:
            line.close()


def guard_teardown(trainer: Any) -> None:
    """On a dead device each of these may raise, which would replace the user's exception and skip the rest."""
    patches = Patches()

    def quietly(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception:
            return

    def finally_undo(teardown: Callable[[], None]) -> None:
        with patches:
            teardown()

    hooked = [*trainer.callbacks, trainer.datamodule, trainer.strategy]
    torn_down = [trainer.strategy, trainer._active_loop, trainer._logger_connector]
    for owners, name in ((hooked, "on_exception"), (trainer.loggers, "finalize"), (torn_down, "teardown")):
        for owner in owners:
            if owner is not None:
                patches.wrap(owner, name, quietly)
    patches.wrap(trainer, "_teardown", finally_undo)


def _evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def _loaders_in_use(trainer: Any) -> list[Any]:
    combined = [loop._combined_loader for loop in (trainer.fit_loop, *_evaluation_loops(trainer))]
    return [loader for loaders in combined if loaders is not None for loader in loaders.flattened]
