"""The ops whose compiled code accepts operands that their eager kernels reject. One entry per op.

A replay runs eagerly, so it would otherwise stop at a value that the run accepted, and accuse its record.
Inductor turns some index ops into plain indexing, where -1 is the last row, and others into arithmetic with no check.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch._decomp import decomposition_table  # It holds the arithmetic that the compiler puts in an op's place.
from torch._ops import OpOverload

from ..ops import Arguments
from .checks import Rule, Violations, along_dim, max_unpool


@dataclass(frozen=True)
class Compiled:
    """How an op behaves in compiled code."""

    rule: Rule  # what it still checks
    run: Callable[[OpOverload, Arguments], object]  # gives its result for operands that the eager kernel rejects


def _wrapped(index: Tensor, size: int) -> Tensor:
    return index.where(index >= 0, index + size)


def _checks_nothing(arguments: Arguments) -> Violations:
    return iter(())


def _index_reduce(arguments: Arguments) -> Violations:
    """Only a mean wraps its index, because the compiler makes it of `index_add`."""
    return along_dim(wraps=arguments["reduce"] == "mean")(arguments)


def _run_wrapping(op: OpOverload, arguments: Arguments) -> object:
    size = arguments["self"].shape[arguments["dim"]] if arguments["self"].dim() else 1
    return op(**arguments | {"index": _wrapped(arguments["index"], size)})


def _run_unpool(op: OpOverload, arguments: Arguments) -> object:
    return op(**arguments | {"indices": _wrapped(arguments["indices"], math.prod(arguments["output_size"]))})


def _run_bernoulli(op: OpOverload, arguments: Arguments) -> object:
    """Compiled code compares a uniform draw with the probability, so any value acts as if it were clamped."""
    name = "p" if "p" in arguments else "self"
    return op(**arguments | {name: arguments[name].nan_to_num(0).clamp(0, 1)})


def _run_decomposed(op: OpOverload, arguments: Arguments) -> object:
    return decomposition_table[op](**arguments)


COMPILED = {
    **dict.fromkeys(("index_select", "index_add", "index_copy"), Compiled(along_dim(wraps=True), _run_wrapping)),
    "index_reduce": Compiled(_index_reduce, _run_wrapping),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), Compiled(max_unpool(wraps=True), _run_unpool)),
    "bernoulli": Compiled(_checks_nothing, _run_bernoulli),
    "binary_cross_entropy": Compiled(_checks_nothing, _run_decomposed),
}
