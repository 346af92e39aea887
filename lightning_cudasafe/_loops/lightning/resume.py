"""Make `fit` go on from a loop position as if it had never stopped.

Lightning alone would start the epoch's loader from its first batch, with other random states, and would leave out
the epoch's start hooks and its step of a plateau scheduler. So this reaches into its private loops.
"""

import warnings
from collections.abc import Callable, Collection
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._bundle.migrate import upgraded_loop_position
from ..._bundle.resume import KEY
from ..._bundle.revive import CPU
from ..._data.datasets import has_indices
from ..._data.places import collator_of, set_attributes, set_samplers
from ..._record.recorder import Recorder
from ..._record.run_state.apply_changes import apply_changes
from ..._report.announce import say
from ..._util import rng
from ..._util.patches import Patches
from ..._util.secrets import is_withheld
from .parts import loaders_parts, owners_of_state
from .state import lightning_package

if TYPE_CHECKING:
    from .annotations import Trainer


class Resumption:
    """Takes a run from loading our checkpoint to its first step. `is_skipped` says which indices were replaced."""

    def __init__(
        self, trainer: "Trainer", recorder: Recorder, checkpoint: dict[str, Any], is_skipped: Callable[[int], bool]
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._checkpoint = checkpoint
        self._is_skipped = is_skipped
        loop_positions = {each["rank"]: upgraded_loop_position(each) for each in checkpoint[KEY]["bookmarks"]}
        self._crashed = next(iter(loop_positions.values()))  # the loop position of the rank whose state was rescued
        self._has_own_position = trainer.global_rank in loop_positions
        self._loop_position = loop_positions.get(trainer.global_rank, self._crashed)
        if _holds_pickles(checkpoint[KEY]):
            raise ValueError(f"The checkpoint's {KEY!r} is damaged. Write it again with `cudasafe checkpoint`.")
        self._until_step = recorder.taps.enter_context(Patches())  # none of these outlasts the first step
        self._until_end = recorder.taps.enter_context(Patches())  # nor these its epoch
        fit = trainer.fit_loop
        wrap = self._until_step.wrap
        wrap(fit, "setup_data", self._without_loading)
        wrap(fit, "on_advance_start", self._start_epoch)
        wrap(fit.epoch_loop, "reset", _without_warning)
        wrap(fit.epoch_loop, "on_run_start", self._go_to_batch)

    def begin(self, restore_training_state: Callable[[], None]) -> None:
        """Restore the training state.

        A start hook may be what adds a group to an optimizer, and then the optimizers' state waits until those hooks
        have run.
        """
        trainer = self._trainer
        groups = self._loop_position.get("groups")
        with Patches() as patches:
            if groups and list(map(len, groups)) != [len(each.param_groups) for each in trainer.optimizers]:
                patches.set(trainer._checkpoint_connector, "restore_optimizers_and_schedulers", lambda: None)
            restore_training_state()

    def _without_loading(self, setup_data: Callable[[], None]) -> None:
        """Set up the data, but hold the loaders back: their workers would load the epoch's first batches."""
        with Patches() as patches:
            patches.set(self._recorder.indices, "is_holding", True)
            setup_data()

    def _start_epoch(self, on_advance_start: Callable[[], None]) -> None:
        """Run the epoch's start hooks, and then load the checkpoint once more.

        The hooks set up what no checkpoint holds, such as a dataset's epoch. Their other changes are already in the
        checkpoint, so loading it again keeps those from being applied twice.
        """
        trainer = self._trainer
        checkpoint = self._checkpoint
        loop_position = self._loop_position
        call = import_module(f"{lightning_package(trainer)}.trainer.call")
        module = trainer.lightning_module
        with Patches() as patches:
            for name in ("_call_callback_hooks", "_call_lightning_module_hook"):  # Lightning 2.4 calls them itself
                patches.wrap(call, name, _unless_epoch_start)
            on_advance_start()
        device = trainer.strategy.root_device
        trainer._logger_connector._callback_metrics.update(
            {k: v.to(device) for k, v in loop_position["metrics"].items()}
        )
        call._call_callback_hooks(trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        connector = trainer._checkpoint_connector
        with Patches() as patches:
            patches.set(connector, "_loaded_checkpoint", checkpoint)
            trainer.strategy.load_model_state_dict(checkpoint, strict=False)
            self._regroup()
            connector.restore_optimizers_and_schedulers()
            call._call_callbacks_load_state_dict(trainer, checkpoint)
        self._apply_changes()
        for name, parameter in module.named_parameters():
            if name in checkpoint[KEY]["gradients"]:
                parameter.grad = checkpoint[KEY]["gradients"][name].to(parameter.device)

    def _apply_changes(self, only: Collection[str] | None = None) -> None:
        """Apply what the run had changed, to all owners or `only` to those of these names."""
        trainer = self._trainer
        changes = self._loop_position["changes"]
        nodes = {path: node for path, node in changes["nodes"].items() if only is None or path[0] in only}
        tensors = self._crashed["changes"]["tensors"] | changes["tensors"]  # a rank omits its large ones
        apply_changes(nodes, tensors, owners_of_state(trainer), trainer.strategy.root_device)

    def _regroup(self) -> None:
        """Give the optimizers the groups that they had. Loading their state then sets each group's options."""
        weights: dict[str | None, Tensor] = dict(self._trainer.lightning_module.named_parameters())
        for optimizer, groups in zip(self._trainer.optimizers, self._loop_position.get("groups", ()), strict=False):
            is_grown = list(map(len, groups)) != [len(group["params"]) for group in optimizer.param_groups]
            if is_grown and all(name in weights for group in groups for name in group):
                optimizer.param_groups[:] = [{"params": [weights[name] for name in group]} for group in groups]

    def _go_to_batch(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        fit = trainer.fit_loop
        loop_position = self._loop_position
        self._until_step.close()
        loaders = fit._combined_loader.flattened
        done = fit.epoch_loop.batch_progress.current.ready
        shape = trainer.world_size, fit.max_batches, len(loaders)
        if shape != (loop_position["world_size"], loop_position["epoch_length"], len(loop_position["places"])):
            say("The ranks or the loaders are not those of the checkpoint, so its epoch goes on with other batches.")
            iter(fetcher)
        else:
            self._prepare_validation()
            self._seek(fetcher, loaders, done)
            if hasattr(fetcher, "iterator_wrapper"):
                self._until_step.wrap(trainer.strategy, "training_step", self._first_step)
            else:  # this is the first thing that is done with a batch
                self._until_step.wrap(trainer.precision_plugin, "convert_input", self._first_step)
        on_run_start(fetcher)
        fit._last_train_dl_reload_epoch, _ = loop_position["reloaded"]
        for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
            if hasattr(loop, "on_iteration_done"):  # Lightning 2.4 lacks it
                loop.on_iteration_done()
            loop._restarting = False
        if loop_position["sums"] and self._has_own_position:
            self._until_end.wrap(fit.epoch_loop._results, "update_metrics", self._add_to_sum)
            self._until_end.wrap(fit, "on_advance_end", self._end_epoch)

    def _prepare_validation(self) -> None:
        """Start the validation loaders, so that what they drew when they were first used is not drawn again later."""
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop.val_loop
        saved = self._loop_position["validation"]
        if not saved:
            return
        trainer.validating = True
        if loop._combined_loader is None:
            known = owners_of_state(trainer).values()
            loop.setup_data()
            self._apply_changes(owners_of_state(trainer).values().keys() - known)
        _, loop._last_val_dl_reload_epoch = self._loop_position["reloaded"]
        loaders = getattr(loop._combined_loader, "flattened", [])
        for loader, (samplers, has_workers) in zip(loaders, saved, strict=False):
            if has_workers:
                iter(loader)
            if self._has_own_position:
                set_samplers(loader, samplers)
        trainer.training = True

    def _seek(self, fetcher: Any, loaders: list[Any], done: int) -> None:
        """Start the loaders after the epoch's first `done` batches."""
        places = self._loop_position["places"]
        can_seek = all(places) and all(map(has_indices, loaders)) and fetcher.length is not None
        for loader, place in zip(loaders, places, strict=True):
            if place and not self._has_own_position:  # its sampler is taken to depend on the epoch and the rank alone
                place = {"moments": {}, "given": place["given"], "before_fetch": rng.StateReader(CPU).read()}
            if place and not can_seek:
                place = place | {"given": 0}
            self._recorder.indices.seek(loader, place)
        if not self._has_own_position:
            say(f"The checkpoint has no random states of rank {self._trainer.global_rank}, so that draws anew.")
        iter(fetcher)
        if not can_seek and done:
            say(f"The loader has no indices, so the epoch's first {done} batches are loaded and passed over.")
            is_ahead = bool(getattr(fetcher, "batches", None))
            for _ in range(done):
                next(fetcher if is_ahead else fetcher.iterator, None)
            if is_ahead:
                fetcher.fetched -= done
            self._apply_changes(loaders_parts(self._trainer))  # collating those has changed them again
        for loader, place in zip(loaders, places, strict=True):
            if place and self._has_own_position:  # the batch in hand is about to be collated once more
                set_attributes(collator_of(loader), place.get("collator", {}))

    def _first_step(self, step: Callable[..., Any], *args: Any) -> Any:
        """Set the random states for the first step, and check that its batch is the run's.

        If a loader without workers has just fetched the batch, only the device's state is set. That fetch has left the
        host's states as in the run, or as they should be after a skipped record's replacement was loaded.
        """
        self._until_step.close()
        loop_position = self._loop_position
        loaders = self._trainer.fit_loop._combined_loader.flattened
        if not self._has_own_position:
            return step(*args)
        device = self._trainer.strategy.root_device
        states = loop_position["rng"]
        has_fetched = bool(args) and not hasattr(args[0], "data_fetcher")
        if has_fetched and all(map(has_indices, loaders)) and any(loader.num_workers == 0 for loader in loaders):
            states = rng.StateReader(CPU).read() | {"device": states["device"]}
        rng.set_states(states, device)
        for loader, samplers in zip(loaders, loop_position["samplers"], strict=True):
            set_samplers(loader, samplers)
        result = step(*args)
        pairs = zip(loop_position["indices"], self._recorder.feeds, strict=False)
        moved = [old for olds, news in pairs for old, new in zip(olds or (), news or (), strict=False) if old != new]
        if not all(map(self._is_skipped, moved)):
            say("The sampler's order could not be made again, so the rest of this epoch has other batches.")
        return result

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        self._until_end.close()
        on_advance_end()

    def _add_to_sum(self, update: Callable[..., None], key: str, value: Tensor, batch_size: int) -> None:
        """Put a metric's saved sums back at its first update, because Lightning clears them at its first batch."""
        for name, total in self._loop_position["sums"].pop(key, {}).items():
            setattr(self._trainer.fit_loop.epoch_loop._results[key], name, total.to(value.device))
        update(key, value, batch_size)


def keep_best_checkpoints(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Make each ModelCheckpoint keep its best scores.

    It forgets them if its folder is another, as it is with each new version of a logger. It deletes no file outside
    its present folder.
    """
    states = checkpoint.get("callbacks", {})
    for callback in trainer.checkpoint_callbacks:
        if "dirpath" in states.get(callback.state_key, ()):
            states[callback.state_key]["dirpath"] = callback.dirpath


def keep_live_secrets(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Replace a rescued state's placeholders for secrets with the values of the job that loads it."""

    def with_live(saved: object, live: object) -> object:
        if type(saved) is dict and isinstance(live, dict):
            return {key: with_live(part, live[key]) if key in live else part for key, part in saved.items()}
        return live if _has_placeholder(saved) else saved

    def amend(states: dict[str, object], key: str, owner: Any) -> None:
        if _has_placeholder(states.get(key)):
            states[key] = with_live(states[key], owner.state_dict())

    for callback in trainer.callbacks:
        amend(checkpoint.get("callbacks", {}), callback.state_key, callback)
    amend(checkpoint, type(trainer.datamodule).__qualname__, trainer.datamodule)


def _has_placeholder(state: Any) -> bool:
    if type(state) in (dict, list, tuple):
        return any(map(_has_placeholder, state.values() if type(state) is dict else state))
    return is_withheld(state)


def _unless_epoch_start(call: Callable[..., Any], trainer: object, hook: str, *args: Any, **kwargs: Any) -> Any:
    return None if hook == "on_train_epoch_start" else call(trainer, hook, *args, **kwargs)


def _without_warning(reset: Callable[[], None]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        reset()


def _holds_pickles(value: object) -> bool:
    """Return whether any random state is a pickle, as it may be in a bundle. It would get past `weights_only`."""
    if isinstance(value, dict):
        is_pickled = any(isinstance(value.get(name), bytes) for name in ("python", "numpy"))
        return is_pickled or any(map(_holds_pickles, value.values()))
    return isinstance(value, (list, tuple)) and any(_holds_pickles(part) for part in value if type(part) is not int)
