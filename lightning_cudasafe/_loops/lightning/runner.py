"""Run recorded steps through a real Trainer, with its counters pinned and its loggers muted.

`fit` would run setup hooks and build new optimizers, so the Trainer is wired by hand, through private names.
"""

import math
import pickle
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..._bundle.manifest import BundleError, Setup, StepInfo
from ..._bundle.revive import LoadedSnapshot, Placeholder
from ..._record.run_state.attributes import apply_attributes
from ..._replay.fresh_model import with_saved_weights
from ..._replay.runner import HookLog, fit_optimizers
from ..._report.model import Step
from .loop_events import HOOK_STEMS, LoopEvents
from .ranks import trainer_of_rank
from .state import QUIET, TrainerState
from .user_hooks import UserHooks


class LightningRunner:
    """The StepRunner for Lightning, which builds a Trainer from a snapshot."""

    def __init__(
        self,
        setup: Setup,
        snapshot: LoadedSnapshot,
        at: Step,
        device: torch.device,
        autocast: bool,
        model: nn.Module | None,
        hooks: HookLog,
    ) -> None:
        if model is not None and not hasattr(model, "training_step"):
            raise BundleError(f"the given model is a {type(model).__name__}, not a LightningModule")
        self._pl = import_module(setup.lightning)
        self._previous = at
        self._is_fresh = model is not None
        self.module: Any = snapshot["module"] if model is None else with_saved_weights(model, snapshot)
        arguments = self._precision(setup.precision, device, snapshot.get("scaler"), autocast) | setup.trainer_arguments
        # The accelerator is never set up; the strategy's device is what counts.
        arguments |= QUIET | {"accelerator": "cpu", "logger": setup.has_logger and self._logger()}
        trainer = trainer_of_rank(self._pl, setup, at.rank, device, **arguments)
        self.trainer = trainer
        self._loop_events = LoopEvents(trainer, self._pl, at)
        UserHooks(trainer, setup.lightning, hooks)  # it attaches itself to the Trainer
        self.state = TrainerState(trainer)
        self.owners = [*self.module.modules(), snapshot.get("datamodule")]
        self._take_on_callbacks_and_plugins(snapshot, hooks)
        trainer.save_checkpoint = _do_nothing
        trainer.fit_loop.setup_data = _do_nothing  # estimated_stepping_batches would ask for the loader
        trainer.state.fn = self._pl.trainer.states.TrainerFn(setup.entry)
        trainer.state.status = self._pl.trainer.states.TrainerStatus.RUNNING
        trainer.strategy.connect(self.module)
        trainer._data_connector.attach_data(self.module, datamodule=snapshot.get("datamodule"))
        trainer._callback_connector._attach_model_logging_functions()
        loops = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        for loop, loaders in zip(loops, snapshot.get("loaders", ()), strict=False):
            loop._combined_loader = None if loaders is None else SimpleNamespace(iterables=loaders, flattened=[])
        for part in (*self.module.modules(), *trainer.callbacks):
            for name, value in vars(part).items():
                if isinstance(value, Placeholder) and value._kind == "Trainer":
                    vars(part)[name] = trainer
        if self._is_fresh or (setup.device == "cpu" and device.type != "cpu"):
            trainer.precision_plugin.convert_module(self.module).to(device)
        self._set_up_optimizers(snapshot, device)
        if self._is_fresh:
            self.module.train(at.stage == "train")

    def before_backward(self, see: Callable[[torch.Tensor], None]) -> None:
        prepare = self.trainer.precision_plugin.pre_backward

        def pre_backward(loss: torch.Tensor, module: nn.Module) -> Any:
            see(loss)
            return prepare(loss, module)

        self.trainer.precision_plugin.pre_backward = pre_backward

    def before_reduction(self, see: Callable[[], None]) -> None:
        def post_backward(loss: torch.Tensor) -> None:
            if not (self.module.automatic_optimization and self.trainer.fit_loop._should_accumulate()):
                see()

        self.trainer.strategy.post_backward = post_backward

    def prepare(self, info: StepInfo, attributes: bytes) -> None:
        step = info.step
        loop = self.trainer.fit_loop.epoch_loop
        self.trainer.state.stage = self._pl.trainer.states.RunningStage(step.stage)
        self.trainer.accumulate_grad_batches = info.accumulate
        self.trainer.fit_loop.max_batches = info.epoch_length or math.inf
        epochs = self.trainer.fit_loop.epoch_progress.current
        epochs.processed = epochs.completed = step.epoch
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step.global_step
        loop.manual_optimization.optim_step_progress.total.completed = step.global_step
        if step.stage == "train":
            loop.batch_progress.current.ready = step.batch_idx
        if not step.in_loop_of(self._previous):
            self._loop_events.enter_loop(step, self._previous)
            apply_attributes(self.module, pickle.loads(attributes), modes_only=self._is_fresh)
        self._previous = step

    def run(self, info: StepInfo, batch: object) -> None:
        if info.step.stage == "train":
            is_last = info.step.batch_idx + 1 == info.epoch_length
            fetcher = _OneBatch(batch, is_last) if info.fetches is None else self._fetcher(info, batch)
            with suppress(StopIteration):  # on_train_batch_start may end the epoch
                self.trainer.fit_loop.epoch_loop.advance(fetcher)
        else:
            with torch.no_grad():  # inference mode would hand us ops that are not yet decomposed
                if info.fetches is None:
                    self._evaluate(info, batch)
                else:
                    self._evaluate_fetching(info, batch)
        for loop_event in info.then:
            self._loop_events.take(loop_event, info.step)

    def _fetcher(self, info: StepInfo, batch: Any) -> Any:
        """Make the fetcher for a step that takes `dataloader_iter`.

        The loops know such a step by its fetcher's class.
        """
        step = info.step
        fetchers = self._pl.loops.fetchers
        batches = [batch] if info.fetches == 1 else batch
        fetcher = fetchers._DataLoaderIterDataFetcher()
        fetcher.iterator = ((each, step.batch_idx + i, step.dataloader_idx) for i, each in enumerate(batches))
        fetcher.iterator_wrapper = fetchers._DataFetcherWrapper(fetcher)
        fetcher.fetched = step.batch_idx
        fetcher.length = info.epoch_length if step.stage == "train" else None
        return fetcher

    def _evaluate_fetching(self, info: StepInfo, batch: object) -> None:
        step = info.step
        if step.stage != "predict":
            self.trainer._logger_connector.on_batch_start(None, step.dataloader_idx if info.loaders > 1 else None)
        with suppress(StopIteration):
            iterator = next(self._fetcher(info, batch))
            self._pl.trainer.call._call_strategy_hook(self.trainer, f"{HOOK_STEMS[step.stage]}_step", iterator)

    def _evaluate(self, info: StepInfo, batch: object) -> None:
        trainer = self.trainer
        step = info.step
        call = self._pl.trainer.call
        batch = trainer.precision_plugin.convert_input(batch)
        batch = self.module._on_before_batch_transfer(batch, dataloader_idx=step.dataloader_idx)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=step.dataloader_idx)
        loader = [step.dataloader_idx] if info.loaders > 1 else []
        stem = HOOK_STEMS[step.stage]
        arguments = [batch, step.batch_idx, *loader]
        if step.stage != "predict":
            trainer._logger_connector.on_batch_start(batch, *loader)
        call._call_callback_hooks(trainer, f"on_{stem}_batch_start", *arguments)
        call._call_lightning_module_hook(trainer, f"on_{stem}_batch_start", *arguments)
        loop = trainer.predict_loop if step.stage == "predict" else trainer._evaluation_loop
        named = loop._build_kwargs(batch, step.batch_idx, step.dataloader_idx if loader else None)
        step_arguments = loop._build_step_args_from_hook_kwargs(named, f"{stem}_step")
        output = call._call_strategy_hook(trainer, f"{stem}_step", *step_arguments)
        call._call_callback_hooks(trainer, f"on_{stem}_batch_end", output, *arguments)
        call._call_lightning_module_hook(trainer, f"on_{stem}_batch_end", output, *arguments)

    def _take_on_callbacks_and_plugins(self, snapshot: LoadedSnapshot, hooks: HookLog) -> None:
        """Give the Trainer the saved callbacks. The replay's plugin and strategy take on the user's subclasses."""
        trainer = self.trainer
        saved = snapshot.get("callbacks", ())
        trainer.callbacks = [self._pl.Callback() if isinstance(each, Placeholder) else each for each in saved]
        present = {type(each).__name__ for each in trainer.callbacks if hooks.runs_callbacks}
        for kind, settings in snapshot.get("plugins", ()):
            for own in (trainer.precision_plugin, trainer.strategy):
                if isinstance(kind, type) and issubclass(kind, type(own)) and _is_only_own_kind(kind, type(own)):
                    own.__class__ = kind
                    own.__dict__ = settings | vars(own)
                    present.add(kind.__name__)
        hooks.altering_hooks = snapshot.get("guards", {})
        hooks.skipped |= {
            name: "it could not be rebuilt" for name in hooks.altering_hooks if name.partition(".")[0] not in present
        }

    def _logger(self) -> object:
        """Make a mute logger whose folders are the guard's temporary one, where even native code can save files."""
        folders = dict.fromkeys(("log_dir", "save_dir", "root_dir"), tempfile.gettempdir())
        return type("Logger", (self._pl.loggers.logger.DummyLogger,), folders)()

    def _precision(
        self, precision: str, device: torch.device, saved: dict[str, object] | None, autocast: bool
    ) -> dict[str, Any]:
        plugins = [import_module(f"{self._pl.__name__}.plugins.environments").LightningEnvironment()]
        if precision not in ("16-mixed", "bf16-mixed"):
            return {"plugins": plugins, "precision": precision if precision.endswith("-true") else "32-true"}
        # The scaler stays even without autocast: the steps that it skipped must not poison the replay's weights.
        scaler = torch.amp.GradScaler(device.type) if precision == "16-mixed" else None
        if scaler is not None and saved:
            vars(scaler).update(saved)
        mixed = self._pl.plugins.MixedPrecision(precision, device.type, scaler)  # the flag would give bfloat16 on CPU
        if not autocast:
            mixed.autocast_context_manager = nullcontext
        return {"plugins": [*plugins, mixed]}

    def _set_up_optimizers(self, snapshot: LoadedSnapshot, device: torch.device) -> None:
        strategy = self.trainer.strategy
        if not self._is_fresh and snapshot["optimizers"] is None:  # they were sharded
            self._build_stand_in_optimizers()
        elif not self._is_fresh:
            strategy.optimizers = snapshot["optimizers"]
            strategy.lr_scheduler_configs = snapshot["schedulers"]
            for parameter, gradient in snapshot["gradients"]:
                parameter.grad = gradient.to(parameter.device)
        elif self.trainer.state.fn == "fit":
            strategy.setup_optimizers(self.trainer)
        if snapshot.get("optimizers") is None:  # a sharded run's plugin clips for a fused optimizer; ours refuses to
            for optimizer in strategy.optimizers:
                optimizer._step_supports_amp_scaling = False
        fit_optimizers(strategy.optimizers, device)

    def _build_stand_in_optimizers(self) -> None:
        if self.trainer.state.fn != "fit":
            return
        try:
            self.trainer.strategy.setup_optimizers(self.trainer)
        except Exception:  # it may need the device or the loader, or DeepSpeed's configuration may have supplied it
            self.trainer.strategy.optimizers = [torch.optim.SGD(self.module.parameters(), lr=0)]


def _is_only_own_kind(kind: type, own: type) -> bool:
    """Return whether `kind` has no base in Lightning that `own` lacks.

    A subclass of FSDP's plugin, say, needs what a replay does not have.
    """
    return all(
        base in own.__mro__ or not base.__module__.startswith(("pytorch_lightning.", "lightning."))
        for base in kind.__mro__
    )


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _OneBatch:
    """As much of a data fetcher as the training loop asks for."""

    def __init__(self, batch: object, is_last: bool) -> None:
        self._batch = batch
        self.done = is_last

    def __next__(self) -> tuple[object, int, int]:
        return self._batch, 0, 0
