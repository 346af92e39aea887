"""Run an op on the CPU as the run's device ran it, where their kernels differ.

Products in half precision, and half kernels that the CPU lacks, are computed in float32 and rounded. TF32 is not
imitated. A float that is cast to an integer saturates, and integer division by zero passes. Some negative labels and
indices are accepted, as CUDA's kernels accept them. These facts are from torch's source, and have not been checked on a
real GPU.
"""

import sys
import traceback
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..._bundle.manifest import Setup
from ..._util.bugs import call_for_user
from ..._util.memory import is_dense
from ..._util.shape_only_tensors import is_shape_only
from ..ops import Arguments, Op, is_higher_order, map_tensors, tensors_in
from .compiled import COMPILED, Compiled

# True while plain ops stand in for a fused kernel, whose generated code may check no index.
in_fused_kernel = ContextVar("in_fused_kernel", default=False)

_HALVES = (torch.float16, torch.bfloat16)
# A GPU adds these products up in float32 too, and the CPU's own half-precision kernels are 10 to 20 times slower.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "convolution_backward"}
_THROUGH_INDEX_PUT = {"index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"}  # in deterministic mode


class Kernels:
    """Runs the ops of one trial as the run did. If the run was on the CPU, only compiled code makes a difference."""

    def __init__(self, setup: Setup, *, is_on_cpu: bool) -> None:
        self.imitates_device = is_on_cpu and setup.device_type != "cpu"
        self.facts = {"capability": setup.gpu.get("major")}  # for the rules
        self.divided_by_zero = False
        self._was_cuda = setup.device_type == "cuda"
        self._compiled_functions = setup.compiled_functions if setup.compiled else []

    def if_compiled(self, name: str, is_backward: bool) -> Compiled | None:
        """Return how the op that is being called behaves in compiled code, if the run may have compiled it."""
        functions = self._compiled_functions
        if functions == [] or name not in COMPILED:
            return None
        if functions is None or is_backward:  # The backward pass has none of the user's frames.
            return COMPILED[name]
        callers = {frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe())}
        return None if callers.isdisjoint(functions) else COMPILED[name]

    def as_read(self, name: str, arguments: Arguments) -> Arguments:
        """Apply `as_cuda_reads` if the run was on CUDA and the operands have values."""
        operands = [arguments.get("target"), arguments.get("index")]
        if not self._was_cuda or any(map(is_shape_only, tensors_in(operands))):
            return arguments
        return as_cuda_reads(name, arguments, is_deterministic=torch.are_deterministic_algorithms_enabled())

    def call(self, op: Op, name: str, args: tuple[object, ...], kwargs: Arguments, arguments: Arguments) -> Any:
        if not self.imitates_device or is_higher_order(op) or op.namespace != "aten":
            return call_for_user(op, *args, **kwargs)
        half = _only_half(op, arguments) if name in _PRODUCTS else None
        if half and not any(map(is_shape_only, tensors_in(args))):
            return _in_float32(op, arguments, half)
        try:
            result = call_for_user(op, *args, **kwargs)
        except RuntimeError as error:
            if "ZeroDivisionError" in str(error):
                self.divided_by_zero = True
                divisor = arguments["other"]
                safe = divisor.masked_fill(divisor == 0, 1) if isinstance(divisor, Tensor) else 1
                return op(**arguments | {"other": safe})
            half = _only_half(op, arguments) if "not implemented for" in str(error) else None
            if half:
                return _in_float32(op, arguments, half)
            raise
        if self._was_cuda and name in ("to", "copy"):
            _saturate(result, arguments.get("src", arguments["self"]))
        return result


def as_cuda_reads(name: str, arguments: Arguments, *, is_deterministic: bool) -> Arguments:
    """Rewrite operands that only CUDA accepts into ones that the rules and the CPU accept.

    If nothing changes, the result is `arguments` itself.
    """
    if name.startswith("multilabel_margin_loss"):  # any negative label ends its row
        labels = arguments["target"]
        return _with(arguments, "target", labels.masked_fill((labels < 0).long().cumsum(-1) > 0, -1))
    if name in _THROUGH_INDEX_PUT and is_deterministic and _is_sum_or_copy(arguments):
        index = arguments["index"]
        size = arguments["self"].shape[arguments["dim"]]
        return _with(arguments, "index", index.where((index >= 0) | (index < -size), index + size))
    return arguments


def _with(arguments: Arguments, name: str, value: Tensor) -> Arguments:
    return arguments if value.equal(arguments[name]) else arguments | {name: value}


def _is_sum_or_copy(arguments: Arguments) -> bool:
    has_source = "value" not in arguments and -arguments["self"].dim() <= arguments["dim"] < arguments["self"].dim()
    return has_source and arguments.get("reduce") in (None, "add", "sum", "mean")


def _only_half(op: OpOverload, arguments: Arguments) -> torch.dtype | None:
    """Return the half-precision dtype that all the op's floating operands share, unless it writes to one."""
    dtypes = {tensor.dtype for tensor in tensors_in(list(arguments.values())) if tensor.is_floating_point()}
    is_plain = len(dtypes) == 1 and not op._schema.is_mutable and arguments.get("out_dtype") is None
    return next((dtype for dtype in _HALVES if is_plain and dtype in dtypes), None)


def _in_float32(op: OpOverload, arguments: Arguments, half: torch.dtype) -> object:
    def cast(value: object, old: torch.dtype, new: torch.dtype) -> Any:
        return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value)

    widened = {name: cast(value, half, torch.float32) for name, value in arguments.items()}
    result = cast(call_for_user(op, **widened), torch.float32, half)
    return tuple(result) if len(op._schema.returns) > 1 else result


def _saturate(result: Tensor, source: object) -> None:
    """Correct, in place, a cast of floats to integers.

    On the CPU a float that does not fit becomes the most negative integer. CUDA takes the nearest, and 0 for NaN. For
    64 bits on either side, NaN does become the most negative integer.
    """
    if not (isinstance(source, Tensor) and is_dense(source) and source.is_floating_point() and source.itemsize > 1):
        return
    if result.dtype in (torch.int32, torch.int64):
        limits = torch.iinfo(result.dtype)
        result.masked_fill_(source.double() >= float(limits.max), limits.max)
        result.masked_fill_(source.isnan(), limits.min if 8 in (source.itemsize, result.itemsize) else 0)
