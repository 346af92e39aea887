"""Connect skipping, resuming and recovering to one stage of a Trainer."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..._bundle.resume import KEY
from ..._data.skip_list import SkipList
from ..._record.recorder import Recorder
from ..._recover.identity import Launch
from ..._report import delivery
from ..._util.patches import Patches
from .loaders import DatasetMarks, TrainerSkips
from .loop_position import LoopPositions
from .recovery import Recovery
from .resume import Resumption, keep_best_checkpoints, keep_live_secrets
from .state import TrainerState

if TYPE_CHECKING:
    from .annotations import Trainer

_BETWEEN_SHARED_STEPS = 50  # batches between the steps at which any rank may take a snapshot


class Continuation:
    """Sets up skipping, resuming and recovering for one stage.

    Make it before the recorder, which must see the indices as they are after skipping.
    """

    def __init__(self, trainer: "Trainer", given: SkipList, proven: SkipList, marks: DatasetMarks) -> None:
        self._trainer = trainer
        self._is_fit = trainer.state.fn == "fit"
        self._patches = Patches()
        self._recovering = Patches()
        self._skips = TrainerSkips(trainer, given, SkipList() if self._is_fit else proven, marks)
        self.recovery: Recovery | None = None
        if given.count or self._skips.proven.count:
            self._skips.begin(self._patches)
        if given.count and trainer.is_global_zero:
            delivery.tell(f"Skipping {given}.")

    def recover(self, dirpath: Path, launch: Launch | None, max_skipped: int | None) -> None:
        is_tuning = any(getattr(each, "_early_exit", False) for each in self._trainer.callbacks)
        if self._is_fit and not is_tuning and not self._trainer.fast_dev_run:
            if not self._skips.given.count:
                self._skips.begin(self._patches)
            self.recovery = Recovery(self._trainer, self._recovering, dirpath, self._skips, launch, max_skipped)

    def connect(self, loop: TrainerState, recorder: Recorder, anchor_every: int | None) -> None:
        trainer = self._trainer
        recovery = self.recovery

        connector = trainer._checkpoint_connector

        def restore_model(restore: Callable[[], None]) -> None:
            """Amend the loaded checkpoint here, because the model is the first part to be restored."""
            if KEY in connector._loaded_checkpoint:
                keep_live_secrets(trainer, connector._loaded_checkpoint)
            if KEY in connector._loaded_checkpoint or (recovery and recovery.has_crashed):
                keep_best_checkpoints(trainer, connector._loaded_checkpoint)
            restore()

        def restore_training_state(restore: Callable[[], None]) -> None:
            checkpoint = connector._loaded_checkpoint
            if KEY in checkpoint:
                Resumption(trainer, recorder, checkpoint, self._skips.holds).begin(restore)
            else:
                restore()

        if self._is_fit:
            loop.loop_positions = LoopPositions(
                trainer, recorder, is_recovering=recovery is not None, is_sharded=loop.sharded is not None
            )
            if recovery and trainer.world_size > 1:
                loop.loop_positions.share(anchor_every or _BETWEEN_SHARED_STEPS, recovery.save_loop_position)
            loop.job = recovery.describe_job if recovery else None
            recorder.taps.wrap(connector, "restore_model", restore_model)
            recorder.taps.wrap(connector, "restore_training_state", restore_training_state)

    def after_crash(self, diagnose: Callable[..., None], bundle: Path, *crash: object) -> None:
        diagnose(bundle, *crash)
        if self.recovery:
            self.recovery.after_crash(bundle)

    def stop_recovering(self) -> None:
        self._recovering.close()

    def close(self) -> tuple[SkipList, DatasetMarks]:
        """Return the records that recovery has proven, and the marks of the datasets that the given list is for."""
        self._recovering.close()
        self._patches.close()
        return self._skips.proven, self._skips.marks()
