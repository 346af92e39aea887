"""See each loss on its way into `backward`, in a loop that has no hook there."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ..._util.bugs import passes_on
from ..._util.patches import Patches
from ..._util.uncompiled import hidden_from_dynamo


class LossTap:
    """Calls `before` with each loss, as it was before any scaling, and `after` once its backward pass is over."""

    def __init__(
        self,
        patches: Patches,
        before: Callable[[Tensor], object],
        after: Callable[[], object] = bool,
        is_ours: Callable[[], bool] = lambda: True,
    ) -> None:
        """`is_ours` says whether the calling thread is the run's."""
        self._is_ours = hidden_from_dynamo(is_ours)  # the step may be compiled
        self._before = before
        self._after = after
        self._unscaled: tuple[weakref.ref[Tensor], Tensor] | None = None
        self._is_under_way = False  # activation checkpointing may run a backward pass within another
        patches.wrap(torch.autograd, "_engine_run_backward", self._backward)
        patches.wrap_all(GradScaler, "scale", self._scale)

    @hidden_from_dynamo
    @passes_on
    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(outputs)
        if self._is_ours():
            self._unscaled = (weakref.ref(scaled), outputs) if isinstance(scaled, Tensor) else None
        return scaled

    @passes_on
    def _backward(self, run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_under_way or not kwargs.get("accumulate_grad") or not self._is_ours():
            return run(outputs, *args, **kwargs)
        unscaled = self._unscaled
        self._unscaled = None
        self._is_under_way = True
        try:
            self._announce(outputs, unscaled)
            result = run(outputs, *args, **kwargs)
        finally:
            self._is_under_way = False
        self._after()
        return result

    @hidden_from_dynamo
    def _announce(self, outputs: Any, unscaled: tuple[weakref.ref[Tensor], Tensor] | None) -> None:
        for loss in outputs:
            if isinstance(loss, Tensor):
                self._before(unscaled[1] if unscaled and unscaled[0]() is loss else loss)
