"""Make the CPU's autocast choose the dtypes that CUDA's chose, and follow blocks that name the run's device.

The CPU's own lists leave `exp`, `sum` and `softmax` in float16, where they overflow on values that trained well.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._ops.ops import map_tensors, tensors_in
from .._ops.placement import is_on_host
from .._util.bugs import passes_on
from .._util.patches import Patches
from .spawn import are_gpus_hidden

# CUDA's lists, from ATen/autocast_mode.h. A name covers each overload that CUDA's autocast registers.
LOWER = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
_scaled_dot_product_flash_attention scaled_dot_product_attention"""
FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d
upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa"""
FLOAT32_UNLESS_TOLD = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm"
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_KEY = "AutocastCPU"
_LSTM = "mkldnn_rnn_layer"  # few CPUs can run it in float16
_LISTS = {name: names for names in (LOWER, FLOAT32, FLOAT32_UNLESS_TOLD, WIDEST) for name in names.split()}


def autocast_as_on(device_type: str, patches: Patches) -> None:
    _follow_blocks(device_type, patches)
    if are_gpus_hidden():
        _register_permanently()
    else:
        patches.callback(_register()._destroy)  # there is no public way to take kernels back at a known time


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # about overriding kernels
        for name, kernel in _kernels().items():
            library.impl(name, kernel, _KEY)
    return library


@cache
def _register_permanently() -> torch.library.Library:
    """Register the kernels once, for this process and its forks. With the GPUs hidden, all trials are on the CPU."""
    return _register()


def _follow_blocks(device_type: str, patches: Patches) -> None:
    """Give the CPU and the run's device one autocast state, since a block may name either of them."""
    try:
        torch.is_autocast_enabled(device_type)
    except RuntimeError:  # its backend is not installed
        return

    def set_both(setter: Callable[..., None], *args: Any) -> None:
        setter(*args)
        if len(args) == 1 or args[0] in ("cpu", device_type):
            setter("cpu", args[-1])
            setter(device_type, args[-1])

    patches.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype(device_type))
    patches.wrap(torch, "set_autocast_enabled", set_both)
    patches.wrap(torch, "set_autocast_dtype", set_both)
    # Without a GPU, autocast("cuda") would switch itself off, and `custom_fwd` would find nothing to cast.
    patches.set(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    patches.wrap(torch.amp.autocast_mode, "_cast", lambda cast, value, _, dtype: cast(value, "cpu", dtype))


@cache
def _kernels() -> dict[str, Callable[..., object]]:
    """Make a kernel for each op that either autocast casts. Only the dispatcher knows this release's overloads."""

    def registered(key: str) -> list[str]:
        return [op for op in torch._C._dispatch_get_registrations_for_dispatch_key(key) if op.startswith("aten::")]

    kernels: dict[str, Callable[..., object]] = dict.fromkeys(registered(_KEY), torch.library.fallthrough_kernel)
    for name in [*registered("AutocastCUDA"), f"aten::{_LSTM}"]:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        names = FLOAT32 if packet == _LSTM else _LISTS.get(packet)
        if names:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernels[name] = partial(_cast, op, names)
    return kernels


def _is_castable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _dtype_for(names: str, given: list[object]) -> torch.dtype | None:
    """Return the dtype to cast the operands to, for an op in the list `names`, or None to leave them."""
    tensors = tensors_in(given)
    lower = torch.get_autocast_dtype("cpu")
    if any(map(is_on_host, tensors)) or (names is FLOAT32_UNLESS_TOLD and torch.dtype in map(type, given)):
        return None
    if names is WIDEST:
        return reduce(torch.promote_types, (tensor.dtype for tensor in tensors if _is_castable(tensor)), lower)
    return lower if names is LOWER else torch.float32


@passes_on
def _cast(op: OpOverload, names: str, *args: Any, **kwargs: Any) -> Any:
    switched_off = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))
    with torch._C.DisableTorchFunction(), switched_off:
        dtype = _dtype_for(names, [*args, *kwargs.values()])

        def cast(value: object) -> object:
            return map_tensors(lambda tensor: tensor.to(dtype) if dtype and _is_castable(tensor) else tensor, value)

        return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
