"""Record a Trainer's current epoch for a bisect. Its private fetchers hold the loaders' place after a crash."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ... import _attach
from ..._launch.epoch_store import EpochStore, Upcoming, has_ended
from ..._record.recorder import Recorder
from ..._replay import guard
from ..._report.model import Step
from ..._util.errors import frames_of
from ..._util.patches import Patches
from .hooks import RecordingCallback
from .state import TrainerState
from .taps import evaluation_loops, loader_count, step_method, tap_loaders

if TYPE_CHECKING:
    from .annotations import Trainer

_permanent = Patches()


class RecordEpochs(RecordingCallback):
    """Records into an EpochStore. It takes over from a CudaSafeCallback of the script's own."""

    # These would end a step before the module's own hook has run. `run_step` ends it instead.
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = lambda *_, **__: None

    def __init__(self, folder: str, disk_limit: int, find_all: bool) -> None:
        self._folder = Path(folder)
        self._disk_limit = disk_limit
        self._find_all = find_all
        if _attach.option("scratch"):
            _let_ranks_start()

    def setup(self, trainer: "Trainer", pl_module: object, stage: str) -> None:
        _attach.take_over()
        if has_ended(self._folder):
            return
        others = [each for each in trainer.callbacks if isinstance(each, RecordingCallback) and each is not self]
        for other in others:
            other._give_way(trainer)
        stops = any(other._options.stop_on_nonfinite for other in others[:1])
        loop = _EpochState(trainer)
        recorder = Recorder(
            loop, lambda: EpochStore(loop, self._folder, self._disk_limit, self._find_all, stops), lambda *_: None
        )
        self._open(trainer, recorder)

        def run_step(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            recorder.end_step()
            return result

        def unpin(loader: object, in_use: object) -> None:  # pinning fails once the device is dead
            if isinstance(loader, DataLoader):
                recorder.taps.set(loader, "pin_memory", False)

        recorder.taps.wrap(trainer.fit_loop.epoch_loop, "advance", run_step)
        for evaluation in evaluation_loops(trainer):
            recorder.taps.wrap(evaluation, step_method(evaluation), run_step)
        if self._find_all:
            recorder.taps.set(trainer, "num_sanity_val_steps", 0)  # a crash there would hide the training data
            tap_loaders(trainer, recorder.taps, unpin)


@cache
def _let_ranks_start() -> None:
    """Let Lightning start its ranks, which the guard would take for commands. Each sets up a guard of its own."""
    for package in {"pytorch_lightning", "lightning.pytorch"} & sys.modules.keys():
        launcher = sys.modules[package].strategies.launchers._SubprocessScriptLauncher
        _permanent.wrap_all(launcher, "_call_children_scripts", lambda start, _: guard.unguarded(start))


class _EpochState(TrainerState):
    """A Trainer as an EpochLoop."""

    def is_raised_by_callback(self, error: BaseException) -> bool:
        return any(frame.f_code.co_name == "_call_callback_hooks" for frame, _ in frames_of(error))

    def remaining_batches(self, recorded: list[Step]) -> Iterator[Upcoming]:
        trainer = self.trainer
        if recorded[-1].stage != "train":
            yield from _evaluation(trainer._active_loop, recorded[-1])
        trained = [step for step in recorded if step.stage == "train"]
        if not trained:
            return
        last = trained[-1]
        while last.batch_idx + 1 < trainer.num_training_batches:
            has_stepped = (last.batch_idx + 1) % trainer.accumulate_grad_batches == 0
            global_step = last.global_step + 1 if has_stepped else last.global_step
            last = replace(last, batch_idx=last.batch_idx + 1, global_step=global_step)
            if 0 <= trainer.max_steps <= last.global_step:  # an endless stream has no other end
                break
            fetched = next(trainer.fit_loop._data_fetcher, None)
            if fetched is None:
                break
            batch, _, _ = fetched
            yield batch, last, 1
        if len(trained) == len(recorded) and trainer.enable_validation:
            loop = trainer.fit_loop.epoch_loop.val_loop
            trainer.validating = True
            loop.setup_data()
            if not loop.skip:
                loop.reset()
                yield from _evaluation(loop, replace(last, stage="validate", global_step=last.global_step + 1))


def _evaluation(loop: Any, like: Step) -> Iterator[Upcoming]:
    """Yield the batches that an evaluation loop has left, each with a step that is `like` but for its indices."""
    while (fetched := next(loop._data_fetcher, None)) is not None:  # iter() would start it again
        batch, batch_idx, dataloader_idx = fetched
        yield batch, replace(like, batch_idx=batch_idx, dataloader_idx=dataloader_idx), loader_count(loop)
