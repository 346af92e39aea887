"""Read where this rank is in its training loop. A snapshot needs that to become a checkpoint.

It is read from Lightning's private counters. No hook of the user's is called, so a healthy run cannot tell.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._bundle.resume import KEY
from ..._bundle.run_state import LoopPosition
from ..._data.places import read_samplers
from ..._record.place import Place
from ..._record.recorder import Recorder
from ..._record.run_state.changes import Changes, SavedChanges
from ..._report.announce import warn
from ..._util.bugs import passes_on
from ..._util.errors import explained
from ..._util.rng import StateReader
from .parts import bookkeeping_of, is_machinery, loaders_parts, loaders_variables, owners_of_state

if TYPE_CHECKING:
    from .annotations import FitLoop, Trainer

_SUMS = ("value", "cumulated_batch_size")  # of what is logged with on_epoch=True
_MOST_BYTES = 16 * 2**20  # of state that the snapshot would not hold anyway. Recovery sets no limit
_MOST_BYTES_OF_A_RANK = 4 * 2**20  # less, because a rank writes its state to disk while it trains


class LoopPositions:
    """Reads loop positions, with what has changed in the module and the callbacks since before the start hooks."""

    def __init__(self, trainer: "Trainer", recorder: Recorder, *, is_recovering: bool, is_sharded: bool) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._rng = StateReader(trainer.strategy.root_device)
        self._most_bytes = math.inf if is_recovering else _MOST_BYTES
        self._changes: Changes | None = None
        self._due = 0  # the count of batches at which the next snapshot is allowed
        self._was_taken = False
        if not is_sharded:  # No state is rescued then, and the weights carry the strategy's freed tensors.
            recorder.taps.wrap(trainer.strategy, "setup", self._begin)
            for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
                recorder.taps.wrap(loop, "setup_data", self._note_loaders)

    def share(self, every: int, keep: Callable[[LoopPosition, bool], None]) -> None:
        """Take snapshots only at steps that all ranks know, and give `keep` the loop position at each of those.

        Any rank's snapshot may be resumed from, and then each rank needs its loop position at that step. `keep` is
        also told whether a snapshot was taken.
        """

        def save_position() -> None:
            if loop_position := self._read(Changes.of_this_rank, _MOST_BYTES_OF_A_RANK):
                keep(loop_position, self._was_taken)

        def begin_step(
            begin: Callable[..., None], batch: object, place: Place, may_snapshot: bool, **more: Any
        ) -> None:
            batches = self._trainer.fit_loop.epoch_loop.batch_progress.total.ready
            is_due = may_snapshot and batches >= self._due
            self._was_taken = False
            begin(batch, place, is_due, **more)
            if is_due:
                self._due = batches + every
                self._recorder.safely(save_position)

        self._recorder.taps.wrap(self._recorder, "begin_step", begin_step)

    def take(self) -> LoopPosition | None:
        """Return the loop position for a snapshot."""
        self._was_taken = True
        return self._read(Changes.whole, self._most_bytes)

    def _read(self, read_changes: Callable[[Changes, float], SavedChanges], most_bytes: float) -> LoopPosition | None:
        """Read the loop position at the start of a training step, whose batch has been fetched."""
        trainer = self._trainer
        indices = self._recorder.indices
        if self._changes is None or not trainer.training:
            return None
        fit = trainer.fit_loop
        is_in_hand = not hasattr(trainer.fit_loop._data_fetcher, "iterator_wrapper")
        validation_loaders = getattr(fit.epoch_loop.val_loop._combined_loader, "flattened", [])
        return {
            "batches": fit.epoch_loop.batch_progress.total.ready,
            "loop": _progress(fit),
            "clock": time.monotonic(),
            "rank": trainer.global_rank,
            "world_size": trainer.world_size,
            "epoch_length": fit.max_batches,
            "reloaded": (fit._last_train_dl_reload_epoch, fit.epoch_loop.val_loop._last_val_dl_reload_epoch),
            "rng": self._rng.read(),
            "indices": self._recorder.feeds,
            "places": indices.places_of(fit._combined_loader.flattened, is_in_hand=is_in_hand),
            "samplers": [read_samplers(each) for each in fit._combined_loader.flattened],
            "validation": [(read_samplers(each), _has_workers(each)) for each in validation_loaders],
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "sums": _sums(fit.epoch_loop._results),
            "changes": read_changes(self._changes, most_bytes),
            "groups": _groups(trainer),
            "stateful": [has_state(each) and type(each).__name__ for each in trainer.callbacks],
        }

    def _begin(self, set_up: Callable[["Trainer"], None], trainer: "Trainer") -> None:
        set_up(trainer)
        rescued = trainer._checkpoint_connector._loaded_checkpoint.get(KEY, {})
        with self._stop_on_error():
            resumed = [
                path for each in rescued.get("bookmarks", ()) for path in each.get("changes", {}).get("nodes", ())
            ]
            self._changes = Changes(partial(owners_of_state, trainer), is_machinery, bookkeeping_of, resumed)

    @passes_on
    def _note_loaders(self, setup_data: Callable[[], None]) -> None:
        """Set up a loop's data, and note the new loaders' parts.

        A resumed run makes its loaders again, so only what happens to their parts from here on is a change.
        """
        before = loaders_parts(self._trainer)
        setup_data()
        remade = [name for name, part in loaders_parts(self._trainer).items() if before.get(name) is not part]
        if remade and self._changes:
            with self._stop_on_error():
                self._changes.note(remade, loaders_variables(self._trainer))

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a crash can still be diagnosed
            self._changes = None
            warn(f"The run's state cannot be followed ({explained(error)}), so a crash will give no checkpoint.")


def has_state(callback: object) -> bool:
    """Return whether the callback puts anything into a checkpoint."""
    methods = (getattr(type(callback), name, None) for name in ("state_dict", "on_save_checkpoint"))
    return any(not getattr(method, "__qualname__", "").startswith("Callback.") for method in methods)


def _progress(fit: "FitLoop") -> dict[str, Any]:
    """Return what `fit.state_dict()` would, without asking the loaders for their states."""
    state = fit.epoch_loop.state_dict(
        {"state_dict": {}, "epoch_progress": fit.epoch_progress.state_dict()}, "epoch_loop."
    )
    state["epoch_loop.batch_progress"]["is_last_batch"] = False  # it was set for the batch that has yet to run
    return dict(state)


def _sums(results: Any) -> dict[str, dict[str, Tensor]]:
    running = {
        key: each for key, each in results.items() if each.is_tensor and each.meta.on_epoch and not each.has_reset
    }
    return {key: {name: vars(each)[name] for name in _SUMS if name in vars(each)} for key, each in running.items()}


def _groups(trainer: "Trainer") -> list[list[list[str | None]]]:
    """Return the names of the weights in each group of each optimizer. A run may add groups as it unfreezes layers."""
    names = {id(weight): name for name, weight in trainer.lightning_module.named_parameters()}
    return [
        [[names.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


def _has_workers(loader: object) -> bool:
    """Return whether the loader has persistent workers, whose seed has already been drawn."""
    return getattr(loader, "__dict__", {}).get("_iterator") is not None
