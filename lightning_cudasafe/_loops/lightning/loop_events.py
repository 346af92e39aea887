"""The hooks between two steps of a replay: the ends and starts of epochs."""

from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..._report.model import Step

if TYPE_CHECKING:
    from .annotations import Trainer

HOOK_STEMS = {"sanity_check": "validation", "validate": "validation", "test": "test", "predict": "predict"}


class LoopEvents:
    """Runs the hooks between steps. It remembers the module's training modes, and which loop has been started."""

    def __init__(self, trainer: "Trainer", pl: ModuleType, at: Step) -> None:
        self._trainer = trainer
        self._call = pl.trainer.call
        self._stages = pl.trainer.states.RunningStage
        self._training_modes: dict[nn.Module, bool] = {}
        self._is_training = at.stage == "train"
        self._started = ""  # the stage whose start hooks have run since the last step

    def take(self, loop_event: str, after: Step) -> None:
        """Run one of the LOOP_EVENTS, as it followed that step in the run."""
        stem, _, _ = loop_event.partition("_")
        if loop_event == "validation_start":
            self._start("validate")
        elif loop_event == "train_epoch_start":
            if after.stage == "sanity_check":  # that start lacks on_train_start, and has a snapshot
                return
            epochs = self._trainer.fit_loop.epoch_progress.current
            epochs.processed = epochs.completed = after.epoch + 1
            self._start("train")
        elif stem == "train":
            self._enter("train")
            self._trainer._logger_connector.epoch_end_reached()
            self._run_hooks(f"on_{loop_event}")
            self._compute_logged_metrics(f"on_{loop_event}")
        else:
            with torch.no_grad():
                self._trainer._logger_connector.epoch_end_reached()
                self._run_hooks(f"on_{stem}_epoch_end")
                self._compute_logged_metrics(f"on_{stem}_epoch_end")
                self._run_hooks(f"on_{stem}_end")

    def enter_loop(self, step: Step, previous: Step) -> None:
        """Enter the step's loop. If the trial has skipped that loop's start hooks, run them first."""
        if step.stage == "train":
            is_new = step.epoch != previous.epoch or previous.stage == "sanity_check"
        else:
            is_new = step.epoch != previous.epoch or previous.stage != step.stage
        if is_new and self._started != step.stage:
            self._start(step.stage)
        else:
            self._enter(step.stage)
        self._started = ""

    def _start(self, stage: str) -> None:
        self._enter(stage)
        self._started = stage
        if stage == "train":
            self._run_hooks("on_train_epoch_start")
            return
        with torch.no_grad():
            self._call._call_lightning_module_hook(self._trainer, f"on_{HOOK_STEMS[stage]}_model_eval")
            self._run_hooks(f"on_{HOOK_STEMS[stage]}_start")
            self._run_hooks(f"on_{HOOK_STEMS[stage]}_epoch_start")

    def _enter(self, stage: str) -> None:
        self._trainer.state.stage = self._stages(stage)
        if self._is_training and stage != "train":
            self._training_modes = {part: part.training for part in self._trainer.lightning_module.modules()}
        elif stage == "train" and not self._is_training:
            for part, mode in self._training_modes.items():
                part.training = mode
        self._is_training = stage == "train"

    def _run_hooks(self, name: str) -> None:
        self._call._call_callback_hooks(self._trainer, name)
        self._call._call_lightning_module_hook(self._trainer, name)

    def _compute_logged_metrics(self, hook: str) -> None:
        def compute() -> None:
            connector = self._trainer._logger_connector
            connector.on_epoch_end()
            connector.reset_results()

        if self._trainer._results is not None:
            self._trainer._user_hooks.run_if_it_can(hook, compute)
