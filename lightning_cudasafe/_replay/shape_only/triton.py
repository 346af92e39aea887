"""Pass over Triton's kernels, which the dispatcher never sees and the CPU cannot run."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from ..._ops.ops import tensors_in
from ..._ops.rules.kernels import in_fused_kernel
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from ..._util.shape_only_tensors import lose_values, shape_only_tensor


def pass_over_triton(patches: Patches) -> None:
    with suppress(ImportError, AttributeError):
        patches.set(import_module("triton.runtime.jit").KernelInterface, "__getitem__", _launcher)


def _launcher(kernel: Any, grid: object) -> Callable[..., None]:
    @passes_on
    def launch(*args: Any, **kwargs: Any) -> None:
        """Make every tensor argument shape-only, since nothing says which of them are the kernel's outputs."""
        function = kernel
        while hasattr(function, "fn"):
            function = function.fn
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        if function.__name__ == "liger_cross_entropy_kernel":
            _as_cross_entropy(arguments.pop("Y_ptr"), arguments["n_cols"], arguments["ignore_index"])
        for tensor in tensors_in(list(arguments.values())):
            lose_values(tensor)

    return launch


@passes_on
def _as_cross_entropy(labels: torch.Tensor, classes: int, ignored: int) -> None:
    """Dispatch the loss that Liger's kernel computes, so that the tracer checks its labels."""
    token = in_fused_kernel.set(True)
    try:
        scores = shape_only_tensor((len(labels), classes), None, torch.float32)
        torch.nn.functional.nll_loss(scores, labels.long(), ignore_index=ignored)
    finally:
        in_fused_kernel.reset(token)
