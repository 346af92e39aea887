"""Make `fit` run one chosen epoch, in the order that a run from epoch 0 would have given it.

Lightning can only resume where a checkpoint left off, with its samplers at epoch 0, so this sets private counters.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..._util.patches import Patches
from . import taps

if TYPE_CHECKING:
    from .annotations import FitLoop, Trainer


def run_one_epoch(trainer: "Trainer", patches: Patches, epoch: int | None) -> None:
    """Make `fit` run only this epoch, or with None the one that the checkpoint had reached."""
    loop = trainer.fit_loop
    generators: dict[torch.Generator, torch.Tensor] = {}

    def note_generators(loader: object, in_use: object) -> None:
        batch_sampler = getattr(loader, "batch_sampler", None)
        owners = (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
        for generator in (torch.default_generator, *(getattr(owner, "generator", None) for owner in owners)):
            if isinstance(generator, torch.Generator):
                generators.setdefault(generator, generator.get_state())

    def run_stage(run: Callable[[], object]) -> object:
        _set_epoch(loop, _next_epoch(loop) if epoch is None else epoch)
        return run()

    def start(on_run_start: Callable[[], None]) -> None:
        on_run_start()
        if trainer.current_epoch > 0:  # then Lightning makes a new iterator, so the first one's draws are undone
            for generator, state in generators.items():
                generator.set_state(state)
            _skip_epochs(trainer)

    def end(on_advance_end: Callable[[], None]) -> None:
        on_advance_end()
        raise StopIteration

    taps.tap_loaders(trainer, patches, note_generators)
    patches.wrap(trainer, "_run_stage", run_stage)
    patches.wrap(loop, "on_run_start", start)
    patches.wrap(loop, "on_advance_end", end)
    patches.set(loop, "on_run_end", lambda: None)  # on_train_end is where models export themselves


def _next_epoch(loop: "FitLoop") -> int:
    done = loop.epoch_progress.current
    is_at_its_end = done.started > done.processed and loop.epoch_loop.batch_progress.is_last_batch
    return int(done.processed + 1 if is_at_its_end else done.processed)


def _set_epoch(loop: "FitLoop", epoch: int) -> None:
    for counter in (loop.epoch_progress.current, loop.epoch_progress.total):
        counter.ready = counter.started = counter.processed = counter.completed = epoch
    loop.epoch_loop.batch_progress.reset_on_run()
    if hasattr(loop, "on_iteration_done"):  # Lightning 2.4 lacks it
        loop.on_iteration_done()  # forgets that it is resuming
    loop.restarting = False
    if loop.max_epochs is not None and 0 <= loop.max_epochs <= epoch:
        loop.max_epochs = epoch + 1


def _skip_epochs(trainer: "Trainer") -> None:
    """Make the random draws that the loaders made in the epochs before, without loading any data."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    if trainer.enable_validation:
        trainer.validating = True
        validation.setup_data()
        trainer.training = True
    validation_loaders = [] if validation._combined_loader is None else validation._combined_loader.flattened
    validations = 0
    for epoch in range(trainer.current_epoch):
        _draw(trainer.fit_loop._combined_loader.flattened, trainer.num_training_batches, is_first=epoch == 0)
        if validation_loaders and (epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0:
            for _ in range(_validations_per_epoch(trainer)):
                for loader, batches in zip(validation_loaders, trainer.num_val_batches, strict=False):
                    _draw([loader], batches, is_first=validations == 0)
                validations += 1


def _draw(given: Iterable[object], batches: float, is_first: bool) -> None:
    loaders = [loader for loader in given if isinstance(loader, DataLoader)]
    for loader in loaders:
        if is_first or not loader.persistent_workers:  # the workers' seed
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    for loader in loaders:
        if not isinstance(loader.dataset, IterableDataset) and batches != float("inf"):
            ahead = loader.num_workers * (loader.prefetch_factor or 0)
            for _ in islice(loader._index_sampler, int(batches) + ahead):
                pass


def _validations_per_epoch(trainer: "Trainer") -> int:
    length = taps.epoch_length(trainer)
    return max(int(length // trainer.val_check_batch), 1) if length and trainer.val_check_batch else 1
