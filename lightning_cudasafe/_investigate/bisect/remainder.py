"""The batches that an epoch would still have had after its crash. Lightning's private fetchers hold its place."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._bundle.manifest import StepRecord
from ..._report.model import Step

Batches = Iterator[tuple[Any, Step, int]]  # with the number of loaders


def remaining_batches(trainer: Any, recorded: list[StepRecord]) -> Batches:
    """Runs no step and makes no device call."""
    last = recorded[-1].step
    if last.stage != "train":
        yield from _evaluation(trainer._active_loop, last)
    trained = [record.step for record in recorded if record.step.stage == "train"]
    if not trained:
        return
    last = trained[-1]
    while last.batch_idx + 1 < trainer.num_training_batches:
        stepped = (last.batch_idx + 1) % trainer.accumulate_grad_batches == 0
        last = replace(last, batch_idx=last.batch_idx + 1, global_step=last.global_step + stepped)
        if 0 <= trainer.max_steps <= last.global_step:  # an endless stream has no other end
            break
        if (fetched := next(trainer.fit_loop._data_fetcher, None)) is None:
            break
        yield fetched[0], last, 1
    if len(trained) == len(recorded) and trainer.enable_validation:
        loop, trainer.validating = trainer.fit_loop.epoch_loop.val_loop, True
        loop.setup_data()
        if not loop.skip:
            loop.reset()
            yield from _evaluation(loop, replace(last, stage="validate", global_step=last.global_step + 1))


def _evaluation(loop: Any, like: Step) -> Batches:
    loaders = loop.num_dataloaders if getattr(loop, "_is_sequential", True) else 1
    while (fetched := next(loop._data_fetcher, None)) is not None:  # iter() would start it again
        batch, batch_idx, dataloader_idx = fetched
        yield batch, replace(like, batch_idx=batch_idx, dataloader_idx=dataloader_idx), loaders
