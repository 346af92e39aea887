"""Connect a Recorder to those parts of a Trainer that no hook reaches."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..._record.place import Place
from ..._record.recorder import Recorder
from ..._util.patches import Patches

_HOST_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


class Taps:
    """Wraps a Trainer's methods to tell a Recorder of each run and step. Closing the recorder undoes the wrappers."""

    def __init__(self, trainer: Any, recorder: Recorder) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._last_update: int | None = None
        self._fetcher: Any = None  # of the latest step that takes `dataloader_iter`
        self._tap_runs(recorder.taps)
        self._tap_batches(recorder.taps)
        self._tap_loop_events(recorder.taps)
        tap_loaders(trainer, recorder.taps, recorder.watch_loader)

    def _tap_runs(self, patches: Patches) -> None:
        # on_exception does not run in spawned ranks, and any callback before ours could skip it by raising.
        patches.wrap(self._trainer, "_run_stage", self._run_stage)
        for loop in (self._trainer.fit_loop, *evaluation_loops(self._trainer)[1:]):  # the Tuner runs these itself
            patches.wrap(loop, "run", self._recorder.run)

    def _tap_batches(self, patches: Patches) -> None:
        """Record each batch as loaded. A callback sees it only on the device, after hooks that may change it."""
        trainer = self._trainer
        module = self._trainer.lightning_module
        steps = ("training_step", "validation_step", "test_step", "predict_step")
        fetching = [name for name in steps if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters]
        for name in fetching:
            patches.wrap(trainer.strategy, name, self._before_fetching_step)
        if "training_step" not in fetching:  # the first thing that the training loop does with a batch
            patches.wrap(trainer.precision_plugin, "convert_input", self._before_training)
        for loop in evaluation_loops(trainer):
            patches.wrap(loop, step_method(loop), partial(self._before_evaluation, loop))

    def _tap_loop_events(self, patches: Patches) -> None:
        """Note the starts and ends of epochs. A hook would be too late, since another callback's may fail first."""

        def loop_event(name: str, method: Callable[[], Any]) -> Any:
            self._recorder.loop_event(name)
            return method()

        fit = self._trainer.fit_loop
        (within_fit, *others) = evaluation_loops(self._trainer)
        patches.wrap(fit, "on_advance_start", partial(loop_event, "train_epoch_start"))
        patches.wrap(fit, "on_advance_end", partial(loop_event, "train_epoch_end"))
        patches.wrap(fit, "on_run_end", partial(loop_event, "train_end"))
        patches.wrap(within_fit, "on_run_start", partial(loop_event, "validation_start"))
        for loop, stem in zip([within_fit, *others], ("validation", "validation", "test", "predict"), strict=True):
            patches.wrap(loop, "on_run_end", partial(loop_event, f"{stem}_end"))

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        trainer = self._trainer
        owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
        hooks = [getattr(owner, name) for owner in owners for name in _HOST_HOOKS]
        leaves_batch_alone = all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)
        # Not for the Tuner's runs: it takes callbacks out, so nothing would wait for the writer before a fetch.
        self._recorder.may_defer = leaves_batch_alone and trainer.strategy.root_device.type != "cpu"
        try:
            return self._recorder.run(run)
        finally:
            self._recorder.close()

    def _before_training(self, convert_input: Callable[[Any], Any], batch: Any) -> Any:
        if (stage := self._trainer.state.stage) and stage._value_ == "train":  # `trainer.training` and `value` are slow
            self._recorder.begin_step(batch, *self._place(self._trainer.fit_loop.epoch_loop.batch_idx + 1, 0, 1))
        return convert_input(batch)

    def _before_evaluation(self, loop: Any, step: Any, batch: Any, index: int, loader: int, *rest: Any) -> Any:
        if not any(isinstance(argument, Iterator) for argument in rest):
            self._recorder.begin_step(batch, *self._place(index, loader, loader_count(loop)))
        return step(batch, index, loader, *rest)

    def _before_fetching_step(self, step: Callable[[Any], Any], iterator: Any) -> Any:
        fetcher = iterator.data_fetcher  # it knows the latest batch, which is all there is until the step fetches
        loaders = 1 if self._trainer.training else loader_count(self._trainer._active_loop)
        self._recorder.begin_fetching_step(*self._place(fetcher._batch_idx, fetcher._dataloader_idx, loaders))
        if self._fetcher is None:
            self._recorder.taps.wrap_all(type(iterator), "__next__", self._fetch)
        self._fetcher = fetcher
        return step(iterator)

    @torch.compiler.disable  # the step that calls it may be compiled
    def _fetch(self, fetch: Callable[[], Any], iterator: Any) -> Any:
        fetched = fetch()
        if iterator.data_fetcher is self._fetcher:
            self._recorder.add_fetched(*fetched)
        return fetched

    def _place(self, batch_idx: int, dataloader_idx: int, loaders: int) -> tuple[Place, bool]:
        """Return the place of the step that is about to run, and whether a snapshot may be taken there."""
        trainer = self._trainer
        stage = trainer.state.stage._value_
        update = trainer.global_step
        if stage == "train":  # no gradients are pending just after an optimizer step
            may_snapshot = update != self._last_update
            self._last_update = update
        else:  # within fit, a snapshot in eval mode would not serve the training steps after it
            may_snapshot = trainer.state.fn != "fit"
        rank = trainer.strategy.global_rank
        place = Place(
            stage,
            trainer.current_epoch,
            batch_idx,
            dataloader_idx,
            update,
            rank,
            loaders,
            epoch_length(trainer),
            trainer.accumulate_grad_batches,
        )
        return place, may_snapshot


def tap_loaders(trainer: Any, patches: Patches, watch: Callable[[Any, list[Any]], None]) -> None:
    """Give each loader to `watch` before it starts. By on_train_start, workers already have their first indices."""

    def in_use() -> list[Any]:
        combined = [loop._combined_loader for loop in (trainer.fit_loop, *evaluation_loops(trainer))]
        return [loader for loaders in combined if loaders is not None for loader in loaders.flattened]

    def process(process_dataloader: Callable[[Any], Any], loader: Any) -> Any:
        processed = process_dataloader(loader)
        watch(processed, in_use())
        return processed

    patches.wrap(trainer.strategy, "process_dataloader", process)
    for loader in in_use():  # a second fit reuses its loaders without processing them again
        watch(loader, in_use())


def evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def step_method(loop: Any) -> str:
    return "_predict_step" if hasattr(loop, "_predict_step") else "_evaluation_step"


def epoch_length(trainer: Any) -> int | None:
    length = trainer.fit_loop.max_batches
    return int(length) if math.isfinite(length) else None


def loader_count(loop: Any) -> int:
    return int(loop.num_dataloaders) if getattr(loop, "_is_sequential", True) else 1
