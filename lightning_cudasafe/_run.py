"""The callback that `cudasafe run` adds to a script's Trainers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _attach
from ._bundle.bundle import bundles_in
from ._capture.surroundings import default_dirpath
from .callback import CudaSafeCallback


class AttachedCallback(CudaSafeCallback):
    """Does nothing if the script has a CudaSafeCallback of its own, except tell the command where to look."""

    def __init__(self, notes: str, dirpath: str | None) -> None:
        super().__init__(dirpath)
        self._notes = Path(notes)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        active = next(callback for callback in trainer.callbacks if isinstance(callback, CudaSafeCallback))
        folder = active._options.dirpath or default_dirpath(trainer)
        with suppress(OSError):
            _attach.write_note(self._notes, folder, [bundle.name for bundle in bundles_in(folder)])
