"""Run torch's higher-order operators as the plain ops that they stand for, so that rules and provenance see inside.

Even in eager code they count on Dynamo to find the tensors that their functions capture, and a replay has none.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.rules.kernels import in_fused_kernel
from .._util.bugs import passes_on
from .._util.patches import Patches


def unfuse_operators(patches: Patches) -> None:
    for module, name, plain in (
        ("flex_attention", "FlexAttentionHOP", _flex_attention),
        ("cond", "CondOp", _cond),
        ("while_loop", "WhileLoopOp", _while_loop),
    ):
        with suppress(ImportError, AttributeError):  # should torch rename it, it is one opaque op
            operator = getattr(import_module(f"torch._higher_order_ops.{module}"), name)
            patches.set(operator, "__call__", staticmethod(passes_on(plain)))  # type: ignore[arg-type]
    # It refuses gradients on the CPU for want of a compiled kernel.
    patches.set(import_module("torch.nn.attention.flex_attention"), "_validate_device", lambda *tensors: None)


def use_plain_attention(module: nn.Module) -> None:
    """Switch Hugging Face models from flash attention, which has no CPU kernel, to torch's own."""
    for config in (vars(part).get("config") for part in module.modules()):
        if "flash" in str(getattr(config, "__dict__", {}).get("_attn_implementation_internal")):
            vars(config)["_attn_implementation_internal"] = "sdpa"


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else query.dtype
    dense = import_module("torch._higher_order_ops.flex_attention").sdpa_dense
    with torch.autocast(device_type, enabled=False), ExitStack() as undo:
        undo.callback(in_fused_kernel.reset, in_fused_kernel.set(True))
        return dense(query.to(dtype), key.to(dtype), value.to(dtype), *rest, **named)


def _cond(
    is_true: Tensor | bool, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[object]
) -> Any:
    return (if_true if is_true else if_false)(*operands)


def _while_loop(
    goes_on: Callable[..., Any],
    body: Callable[..., Any],
    carried: Sequence[object],
    fixed: Sequence[object],
    **_: object,
) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried
