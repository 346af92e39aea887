"""The private parts of Lightning that capture depends on, each with its reason."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .notes import FeedNote, Position, StepNote
from .patches import Patches

Tap = Callable[[Any, int, int, int], None]  # batch, batch_idx, dataloader_idx, number of loaders

_HOST_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


def lightning_package(trainer: Any) -> str:
    unified = any(base.__module__.startswith("lightning.pytorch") for base in type(trainer).__mro__)
    return "lightning.pytorch" if unified else "pytorch_lightning"


def tap_batches(trainer: Any, patches: Patches, tap: Tap) -> None:
    """Callbacks see a batch only once it is on the device, and after hooks that may have changed it."""

    fetches_itself = _takes_iterator(trainer.lightning_module.training_step)
    training = sys.modules[lightning_package(trainer)].trainer.states.RunningStage.TRAINING

    def before_training(convert_input: Callable[[Any], Any], batch: Any) -> Any:
        # The first thing that the training loop does with a batch. `trainer.training` is slow.
        if trainer.state.stage is training and not fetches_itself:
            tap(batch, trainer.fit_loop.epoch_loop.batch_idx + 1, 0, 1)
        return convert_input(batch)

    def before_evaluation(loop: Any, step: Callable[..., Any], batch: Any, index: int, loader: int, *rest: Any) -> Any:
        if not any(isinstance(argument, Iterator) for argument in rest):
            tap(batch, index, loader, _loader_count(loop))
        return step(batch, index, loader, *rest)

    patches.wrap(trainer.precision_plugin, "convert_input", before_training)
    for loop in _evaluation_loops(trainer):
        name = "_predict_step" if loop is trainer.predict_loop else "_evaluation_step"
        patches.wrap(loop, name, partial(before_evaluation, loop))


def tap_iterators(
    trainer: Any, patches: Patches, begin: Callable[[int, int, int], None], tap: Callable[[Any, int, int], None]
) -> None:
    """A step that takes `dataloader_iter` fetches its own batches, and no hook sees them."""

    def before_step(step: Callable[[Any], Any], iterator: Any) -> Any:
        fetcher = iterator.data_fetcher  # it knows the latest batch, which is all there is until the step fetches
        begin(
            fetcher._batch_idx, fetcher._dataloader_idx, 1 if trainer.training else _loader_count(trainer._active_loop)
        )
        return step(_TappedIterator(iterator, tap))

    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        if _takes_iterator(getattr(trainer.lightning_module, name)):
            patches.wrap(trainer.strategy, name, before_step)


class _TappedIterator(Iterator[Any]):
    def __init__(self, iterator: Any, tap: Callable[[Any, int, int], None]) -> None:
        self._iterator, self._tap = iterator, tap

    @torch.compiler.disable  # the step that calls it may be compiled
    def __next__(self) -> Any:
        fetched = next(self._iterator)
        self._tap(*fetched)
        return fetched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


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


def tap_trial_runs(trainer: Any, patches: Patches, run: Callable[[Callable[[], Any]], Any]) -> None:
    """The Tuner runs the loops itself, before the stage begins."""
    for loop in (trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        patches.wrap(loop, "run", run)


def position(trainer: Any, batch_idx: int, dataloader_idx: int) -> Position:
    stage = trainer.state.stage._value_
    return stage, trainer.current_epoch, batch_idx, dataloader_idx, trainer.global_step, trainer.global_rank


def note_step(
    trainer: Any, serial: int, at: Position, feeds: list[FeedNote], loaders: int, fetches: int | None = None
) -> StepNote:
    return serial, at, feeds, loaders, epoch_length(trainer), trainer.accumulate_grad_batches, fetches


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


def _takes_iterator(step: Callable[..., Any]) -> bool:
    return "dataloader_iter" in inspect.signature(step).parameters


def _loader_count(loop: Any) -> int:
    return int(loop.num_dataloaders) if getattr(loop, "_is_sequential", True) else 1


def _evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def _loaders_in_use(trainer: Any) -> list[Any]:
    combined = [loop._combined_loader for loop in (trainer.fit_loop, *_evaluation_loops(trainer))]
    return [loader for loaders in combined if loaders is not None for loader in loaders.flattened]
