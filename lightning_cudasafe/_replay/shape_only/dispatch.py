"""Run an op for real if all its operands have values and its result is small. Otherwise give only its shapes."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ..._ops.ops import (
    MASK_DTYPES,
    Arguments,
    Op,
    bind,
    is_higher_order,
    is_view,
    short_name,
    tensors_in,
    uses_only_shape,
    written_names,
)
from ..._util.bugs import PACKAGE, call_for_user
from ..._util.shape_only_tensors import Unknown, is_shape_only, lose_values
from .shapes import NoShape, Shape, each_shape, shapes_of

_LARGEST = 2**28  # bytes of a real result, as are the next two
_LARGEST_NEW_FLOATS = 2**22  # a larger tensor that is made from nothing is a weight, a cache or an activation
_LARGEST_LIKE_SHAPE_ONLY = 2**16
_RESIZING = (torch.ops.aten.resize_, torch.ops.aten.resize_as_)
# These packages read a tensor's value only to report it, so any value will do.
_ONLY_REPORT = ("pytorch_lightning.", "lightning.", "lightning_fabric.", "accelerate.", "torch.amp.", "torch.optim.")
_FORWARDING_MODULES = (f"{PACKAGE}.", "torch._", "torch.utils._", "torch.overrides")


class ShapesOnly(TorchDispatchMode):
    """Runs ops on shape-only tensors. It lies below the tracer, which sees them as it sees any other tensor."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[object, ...] = (), kwargs: Arguments | None = None
    ) -> object:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass unwraps its tensors, and their ops come here
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Op, args: tuple[object, ...], kwargs: Arguments) -> object:
        if op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        lacks_values = any(tensor.is_meta or is_shape_only(tensor) for tensor in tensors)
        if is_higher_order(op):
            if lacks_values:
                raise Unknown(f"{short_name(op)} has no shape function")
            return call_for_user(op, *args, **kwargs)
        kernel = _composite_kernel(op) if lacks_values else None
        if kernel is not None:
            with self:
                return call_for_user(op._op_dk, kernel, *args, **kwargs)
        if is_view(op) and not (lacks_values and op.overloadpacket in _RESIZING):
            return call_for_user(op, *args, **kwargs)
        if lacks_values and not _reads_no_values(op):
            return _without_values(op, args, kwargs)
        if lacks_values:
            limit = _LARGEST_LIKE_SHAPE_ONLY if op._schema.name.endswith("_like") else _LARGEST_NEW_FLOATS
        else:
            limit = _LARGEST if tensors else _LARGEST_NEW_FLOATS
        return _with_values(op, args, kwargs, limit)


def _composite_kernel(op: OpOverload) -> torch._C.DispatchKey | None:
    """Return the dispatch key of a kernel that makes this op out of other ops, if there is one.

    In inference mode such ops arrive undecomposed. `_pack_padded_sequence` is decomposed so that it reads real lengths.
    """
    keys = torch._C.DispatchKey
    if op is torch.ops.aten._pack_padded_sequence.default:
        return keys.CompositeExplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), keys.CompositeImplicitAutograd)
    return keys.CompositeImplicitAutograd if is_composite else None


def _reads_no_values(op: OpOverload) -> bool:
    name = short_name(op)
    return op.namespace == "aten" and uses_only_shape(name) and "empty" not in name


def _with_values(op: OpOverload, args: tuple[object, ...], kwargs: Arguments, float_limit: int) -> object:
    """Run the op, unless its result would be too large or the CPU has no kernel for it."""
    try:
        shapes = shapes_of(op, args, kwargs)
    except NoShape:
        return call_for_user(op, *args, **kwargs)
    if any(each.nbytes > (float_limit if each.dtype.is_floating_point else _LARGEST) for each in each_shape(shapes)):
        return _shape_only_result(op, bind(op, args, kwargs), shapes)
    try:
        return call_for_user(op, *args, **kwargs)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "not implemented for" in str(error):
            return _shape_only_result(op, bind(op, args, kwargs), shapes)
        raise


def _without_values(op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> object:
    name = short_name(op)
    if op is torch.ops.aten._local_scalar_dense.default:
        if _reader().startswith(_ONLY_REPORT):
            return torch.zeros((), dtype=args[0].dtype).item()
        raise Unknown("it reads a value that comes from the weights")
    if op is torch.ops.aten.index.Tensor:  # a real mask says how many it selects
        args = args[0], [part for index in args[1] for part in _as_positions(index)]
    if op is torch.ops.aten.masked_select.default and not is_shape_only(args[1]):
        count = int(args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape)).sum())
        return Shape(torch.Size([count]), (1,), args[0].dtype).shape_only_tensor()
    try:
        return _shape_only_result(op, bind(op, args, kwargs), shapes_of(op, args, kwargs))
    except NoShape:
        raise Unknown(f"the result of {name} has no known shape without the weights") from None


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    if index is not None and index.dtype in MASK_DTYPES and index.dim() and not is_shape_only(index):
        return index.nonzero(as_tuple=True)
    return (index,)


def _reader() -> str:
    """Return the name of the Python module that is reading a value."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((module for module in modules if not module.startswith(_FORWARDING_MODULES)), "")


def _shape_only_result(op: OpOverload, arguments: Arguments, shapes: Any) -> object:
    for tensor in tensors_in([arguments[name] for name in written_names(op, arguments)]):
        lose_values(tensor)
    returns = op._schema.returns
    results = []
    for declared, shape in zip(returns, shapes if len(returns) > 1 else [shapes], strict=False):
        if declared.alias_info is None:
            results.append(_as_tensors(shape))
            continue
        aliases = declared.alias_info.before_set
        given = next(
            arguments[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.before_set == aliases
        )
        if isinstance(shape, Shape) and given.shape != shape.size:  # an `out` that the op resizes
            given.set_(shape.shape_only_tensor())
        results.append(given)
    return tuple(results) if len(returns) > 1 else next(iter(results), None)


def _as_tensors(shape: object) -> object:
    if isinstance(shape, (list, tuple)):
        return list(map(_as_tensors, shape))
    return shape.shape_only_tensor() if isinstance(shape, Shape) else shape
