"""Set a process up for shape-only tensors, and a model up to run with them."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._util import shape_only_tensors
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from ..._util.shape_only_tensors import Unknown, is_shape_only
from .dispatch import ShapesOnly
from .triton import pass_over_triton

_READERS = ("tolist", "numpy", "__dlpack__", "__reduce_ex__")  # they read a tensor's memory without dispatching an op


@contextmanager
def without_weights() -> Iterator[None]:
    with Patches() as patches, shape_only_tensors.in_use(), ShapesOnly():
        for name in _READERS:
            patches.wrap_all(Tensor, name, _if_it_has_values)
        for name in ("__repr__", "__format__"):
            patches.wrap_all(Tensor, name, _shown)
        patches.set(Tensor, "is_cuda", property(_is_cuda))
        pass_over_triton(patches)
        yield


def prepare_model(module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
    for weight in module.parameters():
        if weight.requires_grad:  # a model that was built afresh has small ones with values
            shape_only_tensors.lose_values(weight)
    for optimizer in optimizers:
        optimizer.register_step_pre_hook(_with_no_update)
    # Hugging Face's loop over experts asks which of them have tokens. Its batched equivalent does not.
    for config in (vars(part).get("config") for part in module.modules()):
        if "_experts_implementation_internal" in getattr(config, "__dict__", {}):
            vars(config)["_experts_implementation_internal"] = "batched_mm"


@passes_on
def _if_it_has_values(read: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_shape_only(tensor):
        raise Unknown("it reads values that come from the weights")
    return read(*args, **kwargs)


@passes_on
def _shown(show: Callable[..., str], tensor: Tensor, *args: Any, **kwargs: Any) -> str:
    if is_shape_only(tensor):
        return f"tensor(<no values>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
    return show(*args, **kwargs)


def _is_cuda(tensor: Tensor) -> bool:
    """Stand in for `Tensor.is_cuda`. It is True in an `assert`, so that the wrapper of a kernel accepts the tensor."""
    frame, line = next(traceback.walk_stack(sys._getframe(1)))
    is_assert = linecache.getline(frame.f_code.co_filename, line).lstrip().startswith("assert")
    return is_assert or bool(torch._C.TensorBase.is_cuda.__get__(tensor))  # type: ignore[attr-defined]


def _with_no_update(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Drop the gradients before an optimizer's step, so that it makes no update.

    An update of shape-only weights takes more ops than the step, to no end.
    """
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)

    @passes_on
    def then_drop_gradients() -> object:
        loss = closure() if closure else None
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = None
        return loss

    if closure is None:
        return then_drop_gradients()
    return args[:1], kwargs | {"closure": then_drop_gradients}
