"""Run recorded steps through the saved Trainer. Its own loop cannot be entered, so this does the optimizer's part."""

from typing import Any

import torch

from ..._bundle.manifest import Setup, StepInfo
from ..._bundle.revive import LoadedSnapshot
from ..._util.bugs import passes_on
from ..plain.runner import PlainRunner, Scope


class _TrainerSnapshot(LoadedSnapshot):
    """A snapshot of a Hugging Face run."""

    trainer: Any


class TrainerRunner(PlainRunner):
    """The StepRunner for a Hugging Face Trainer. Its callbacks do not run."""

    def __init__(self, setup: Setup, snapshot: _TrainerSnapshot, *others: Any) -> None:
        super().__init__(setup, snapshot, *others)
        trainer = snapshot["trainer"]
        self._trainer = trainer
        self.owners += [
            trainer,
            trainer.data_collator,
            Scope({"tokenizer": getattr(trainer, "processing_class", None)}),
        ]
        self._hooks.altering_hooks = snapshot["guards"]
        self._hooks.skipped |= dict.fromkeys(snapshot["guards"], "a Trainer's callbacks are not replayed")

    @passes_on
    def _step(self, info: StepInfo, batch: object) -> None:
        trainer = self._trainer
        call = self._call
        model = trainer.model_wrapped
        accelerator = trainer.accelerator
        trainer.state.global_step = info.step.global_step
        trainer.state.epoch = call["epoch"]
        if call["method"] == "prediction_step":
            trainer.prediction_step(model, batch, *call["args"], **call["kwargs"])
            return
        trainer.current_gradient_accumulation_steps = call["window"]
        accelerator.gradient_state.sync_gradients = call["is_last"]
        trainer.training_step(model, batch, *[each and self._label_count(batch) for each in call["counts_items"]])
        if call["is_last"]:
            if trainer.args.max_grad_norm:
                accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
            trainer.optimizer.step()
            is_by_metric = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            if not (accelerator.optimizer_step_was_skipped or is_by_metric):
                trainer.lr_scheduler.step()
            model.zero_grad()

    @passes_on
    def _label_count(self, batch: object) -> torch.Tensor | None:
        """Estimate the window's number of labels, which the run counted on the device, as if its batches were alike."""
        count = self._trainer.get_batch_samples(iter([batch]), 1, self.state.device)[1]
        window = self._call["window"]
        return count if count is None or window == 1 else (count * window).clamp(min=1)
