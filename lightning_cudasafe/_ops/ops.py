"""Names and arguments of dispatched ops."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload  # torch has no public names for the types of its ops

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Op = OpOverload | HigherOrderOperator  # what a dispatch mode is given
Arguments = dict[str, Any]  # of one call, by name

MASK_DTYPES = (torch.bool, torch.uint8)  # an index of these dtypes is a mask

# Kernels that differ by device, rank or need for gradients, but are one op to the user.
_ALIASES = {
    "nll_loss_forward": "nll_loss",
    "nll_loss2d_forward": "nll_loss",
    "multilabel_margin_loss_forward": "multilabel_margin_loss",
    "embedding_bag_forward_only": "embedding_bag",
    "cudnn_ctc_loss": "ctc_loss",
    "index_put_impl": "index_put",
    "unsafe_index": "index",
    "unsafe_index_put": "index_put",
    "native_batch_norm": "batch_norm",
    "cudnn_batch_norm": "batch_norm",
    "native_layer_norm": "layer_norm",
    "scaled_grouped_mm_v2": "scaled_grouped_mm",
    "to_copy": "to",
}


def is_higher_order(op: Op) -> "TypeIs[HigherOrderOperator]":
    """Whether the op takes functions, as flex_attention and cond do. Such an op has no schema."""
    return isinstance(op, HigherOrderOperator)


def is_embedding(name: str | None) -> bool:
    return "embedding" in str(name)


def is_view(op: Op) -> bool:
    return not is_higher_order(op) and (op.is_view or torch.Tag.inplace_view in op.tags)


@cache
def short_name(op: Op) -> str:
    """Return the name that the rule table and the report use for the op."""
    if is_higher_order(op):
        return str(op.name())
    name = op._schema.name.rpartition("::")[2]
    return rule_name(name) if op.namespace == "aten" else name.strip("_")


def uses_only_shape(name: str) -> bool:
    """Whether the op uses only its operand's shape, as `zeros_like` and `new_ones` do."""
    return name.endswith("_like") or name.startswith("new_")


def rule_name(aten_name: str) -> str:
    return _ALIASES.get(aten_name.strip("_"), aten_name.strip("_"))


@cache
def _defaults(op: OpOverload) -> Arguments:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def bind(op: Op, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
    """Return the arguments of a call by name, with their defaults."""
    if is_higher_order(op):
        return {f"argument {at}": value for at, value in enumerate(args)} | kwargs
    return _defaults(op) | dict(zip(_defaults(op), args, strict=False)) | kwargs


def written_names(op: Op, arguments: Arguments) -> list[str]:
    """Return the names of the arguments that the op changes in place."""
    if short_name(op) == "batch_norm" and arguments.get("training"):  # its schema does not mark them as written
        return ["running_mean", "running_var"]
    if is_higher_order(op):
        return []
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def draws(op: Op, arguments: Arguments) -> bool:
    """Whether the call draws random numbers. Attention and RNN kernels are tagged as random even with no dropout."""
    is_random = not is_higher_order(op) and torch.Tag.nondeterministic_seeded in op.tags
    return is_random and 0 not in (arguments.get("dropout_p"), arguments.get("dropout"))


def map_tensors(function: Callable[[Tensor], object], value: object) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return [map_tensors(function, item) for item in value] if isinstance(value, (list, tuple)) else value


def with_tensor_replaced(arguments: Arguments, old: Tensor, new: Tensor) -> Arguments:
    return {name: map_tensors(lambda each: new if each is old else each, value) for name, value in arguments.items()}


def tensors_in(value: object) -> list[Tensor]:
    """List the tensors in nested lists and tuples.

    It runs several times for every op, so it makes no call for a number or a flag.
    """
    if not isinstance(value, (list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found
