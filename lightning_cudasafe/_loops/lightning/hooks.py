"""The hooks through which a Trainer tells a Recorder how far a step has got."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from ... import _attach
from ..._record.recorder import Recorder
from ..._record.ring_buffer.index import FORWARD, OPTIMIZER
from ..._util.uncompiled import hidden_from_dynamo
from .taps import Taps


def _callback_class() -> Any:
    """Return a Callback of both of Lightning's packages, whose classes are unrelated. `lightning` is optional.

    Each package sends the other's messages to its own logger as it is imported, which would undo the user's log level.
    """
    shared = vars(import_module("lightning_utilities.core.rank_zero"))
    users = dict(shared) if {"pytorch_lightning", "lightning.pytorch"} & sys.modules.keys() else {}
    optional = []
    with suppress(ImportError):
        optional.append(import_module("lightning.pytorch").Callback)
    required = import_module("pytorch_lightning").Callback  # last, since sorted imports put it after this package
    shared.update(users)
    return type("Callback", (required, *optional), {})


_Callback: Any = _callback_class()


class RecordingCallback(_Callback):
    """Holds a Recorder from a subclass's `setup` to the stage's end. The Trainers of both packages accept it."""

    _recorders: Mapping[int, Recorder] = {}  # by the Trainer's id: a hook may run another Trainer with these callbacks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recorders": {}}

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and trainer.received_sigterm:
            _attach.tell_of_sigterm()
        self._close(trainer)

    # Under manual optimization these two are called from inside the step, which may be compiled.
    @hidden_from_dynamo
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if recorder := self._recorders.get(id(trainer)):
            scale = getattr(getattr(trainer.precision_plugin, "scaler", None), "_scale", None)
            recorder.begin_backward(loss if scale is None or type(loss) is not torch.Tensor else loss.detach() / scale)

    @hidden_from_dynamo
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if recorder := self._recorders.get(id(trainer)):
            recorder.enter(OPTIMIZER)

    def _on_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if recorder := self._recorders.get(id(trainer)):
            recorder.enter(FORWARD)

    def _on_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if recorder := self._recorders.get(id(trainer)):
            recorder.end_step()

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_batch_start
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end

    def _open(self, trainer: Any, recorder: Recorder) -> None:
        self._recorders = {**self._recorders, id(trainer): recorder}
        Taps(trainer, recorder)

    def _give_way(self, trainer: Any) -> None:
        """Stop recording, because a bisect has a recorder of its own."""
        self._close(trainer)

    def _close(self, trainer: Any) -> None:
        others = dict(self._recorders)
        recorder = others.pop(id(trainer), None)
        self._recorders = others
        if recorder:
            recorder.close()
