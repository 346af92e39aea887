"""The callback: Lightning's hooks on one side, capture and diagnosis on the other."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _attach
from ._base.errors import explained
from ._bundle.seal import bundles_in
from ._capture.recent import Options, RecentStore
from ._capture.recorder import Recorder
from ._investigate.launch import DEFAULT_TIME_LIMIT, replay
from ._loops.lightning.hooks import RecordingCallback
from ._loops.lightning.state import TrainerState
from ._loops.lightning.taps import Taps
from ._report import announce


class CudaSafeCallback(RecordingCallback):
    """Record enough that the first device-side assert can be explained, and explain it.

    Args:
        dirpath: Where bundles go. The default is `cudasafe` under the Trainer's `default_root_dir`.
        diagnose: Whether to replay the bundle and print the report at once. If not, use `cudasafe replay`.
        time_limit: Seconds that this diagnosis may take.
        memory_budget: Bytes of host memory for all ranks of a machine. The default is a quarter of the job's limit.
        anchor_every: Save the model every so many steps, instead of as often as 0.5% of the time allows.
        max_bundles: Once `dirpath` holds this many bundles, no more are saved. None is ever deleted.
        stop_on_nonfinite: Treat a NaN or infinite training loss as a fault: raise a RuntimeError, and explain it.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        diagnose: bool = True,
        time_limit: float = DEFAULT_TIME_LIMIT,
        memory_budget: int | None = None,
        anchor_every: int | None = None,
        max_bundles: int = 10,
        stop_on_nonfinite: bool = False,
    ) -> None:
        for name, value in {
            "time_limit": time_limit,
            "memory_budget": memory_budget,
            "anchor_every": anchor_every,
            "max_bundles": max_bundles,
        }.items():
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be positive, got {value}")
        folder = None if dirpath is None else Path(dirpath).expanduser().absolute()
        self._options = Options(
            folder, memory_budget and int(memory_budget), anchor_every, max_bundles, stop_on_nonfinite
        )
        self._diagnose, self._time_limit = diagnose, time_limit

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        announce.print_waiting()  # from an earlier run of a sweep that caught its exception
        self._close()
        if _first_in(trainer) is not self:
            return
        try:
            loop = TrainerState(trainer)
            self._recorder = Recorder(loop, lambda: RecentStore(loop, self._options), self._on_bundle)
            Taps(trainer, self._recorder)
        except Exception as error:
            self._close()
            announce.warn(f"Recording could not start ({explained(error)}). Training goes on.")

    def _on_bundle(self, folder: Path) -> None:
        if self._diagnose:
            announce.print_after_traceback(replay(folder, time_limit=self._time_limit))


class _AttachedCallback(CudaSafeCallback):
    """What `cudasafe run` adds. If the script has a CudaSafeCallback, it only tells the command where to look."""

    def __init__(self, notes: str, dirpath: str | None) -> None:
        super().__init__(dirpath)
        self._notes = Path(notes)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        folder = _first_in(trainer)._options.dirpath or TrainerState(trainer).default_dirpath
        with suppress(OSError):
            _attach.write_note(self._notes, folder, [bundle.name for bundle in bundles_in(folder)])


def _first_in(trainer: Any) -> CudaSafeCallback:
    return next(callback for callback in trainer.callbacks if isinstance(callback, CudaSafeCallback))
