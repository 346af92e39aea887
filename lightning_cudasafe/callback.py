"""The callback: Lightning's hooks on one side, capture and diagnosis on the other."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._capture.either_callback import Callback
from ._capture.ledger import FORWARD, OPTIMIZER
from ._capture.recording import Options
from ._capture.session import Session
from ._investigate.launch import DEFAULT_TIME_LIMIT, replay
from ._report import announce


class CudaSafeCallback(Callback):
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
        self._session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        announce.print_waiting()  # from an earlier run of a sweep that caught its exception
        self._close()
        if next(other for other in trainer.callbacks if isinstance(other, CudaSafeCallback)) is not self:
            return
        try:
            self._session = Session(trainer, self._options, self._on_bundle)
            self._session.start()
        except Exception as error:
            self._close()
            announce.warn(f"Recording could not start ({type(error).__name__}: {error}). Training goes on.")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    # Under manual optimization these two are called from inside the step, which may be compiled.
    @torch.compiler.disable
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._session:
            self._session.begin_backward(loss)

    @torch.compiler.disable
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._session:
            self._session.enter(OPTIMIZER)

    def _on_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.enter(FORWARD)

    def _on_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.end_step()

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_batch_start
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end

    def _on_bundle(self, folder: Path) -> None:
        if self._diagnose:
            announce.print_after_traceback(replay(folder, time_limit=self._time_limit))

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
