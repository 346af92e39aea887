"""Strict mode: wait for an op's operands, and raise before its kernel if they break its rule."""

import linecache
import pdb
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.ops import Arguments
from .._ops.rules.checks import Violation, first_violation
from .._ops.rules.kernels import as_cuda_reads
from .._report.announce import say
from .._report.model import Source
from .._report.report import Report
from .._report.terminal import place
from .._util.device import waits_allowed
from .callers import Callers
from .fault import WitnessedFault, report_of, unexpanded

# Called after each check with the fault, or None. It returns whether to overwrite the bad values instead of raising.
Forgiver = Callable[[WitnessedFault | None], bool]

_MOST_OPERANDS = 3  # of one op, that may each break a rule


class _Overwritten(NamedTuple):
    """The bad elements of an operand, as they were."""

    operand: Tensor
    mask: Tensor
    values: Tensor


_callers = Callers()
_overwritten: deque[_Overwritten] = deque(maxlen=1024)


class OperandError(IndexError, RuntimeError):
    """An op was about to get a value that would have killed the device. Its kernel has not run.

    Attributes:
        report: The op, line, module and value.
    """

    report: Report


def check(
    op: str,
    arguments: Arguments,
    device: torch.device,
    frame: FrameType | None,
    *,
    stops: bool,
    forgiver: Forgiver | None,
) -> None:
    """Raise `OperandError` if the call breaks its op's rule. With `stops`, enter the debugger first."""
    with waits_allowed():
        if device.type == "cuda":
            arguments = as_cuda_reads(op, arguments, is_deterministic=torch.are_deterministic_algorithms_enabled())
            arguments = arguments | {"capability": torch.cuda.get_device_capability(device)[0]}
        violation = first_violation(op, arguments)
        if violation is None:
            if forgiver is not None:
                forgiver(None)
            return
        caller, module = _callers.find(frame)
        node = torch._C._current_autograd_node()
        finding = WitnessedFault.of(op, violation, _source(caller), module, node.name() if node else None)
        if forgiver is not None and forgiver(finding) and _overwrite(op, arguments, violation):
            return
    error = OperandError(f"{finding.op}: {finding.problem}" + (f", in {place(module)}" if module else ""))
    error.report = report_of(finding, "", f"OperandError: {error}")
    if stops and caller is not None:
        say(str(error))
        debugger = pdb.Pdb()
        debugger.reset()
        debugger.interaction(caller, None)
        if debugger.quitting:
            raise SystemExit(1)
    try:
        raise error
    finally:
        del error  # or it and this frame would keep each other alive, and the step's tensors with them


def _overwrite(op: str, arguments: Arguments, violation: Violation | None) -> bool:
    """Overwrite the bad elements, and return whether the rule then holds.

    It works in place, since the backward pass has saved that very tensor.
    """
    for _ in range(_MOST_OPERANDS):
        if violation is not None:
            operand, offending = unexpanded(violation)
            _overwritten.append(_Overwritten(operand, offending, operand[offending]))
            operand.masked_fill_(offending, 1 if violation.rule == "bad_sampling_weights" else 0)
            violation = first_violation(op, arguments)
    return violation is None


def restore_operands() -> None:
    """Put back what was overwritten, between steps. An operand may be a model's buffer or a view of the dataset."""
    while _overwritten:
        operand, offending, values = _overwritten.pop()
        with torch.inference_mode(operand.is_inference()):
            operand.data.copy_(operand.detach().masked_scatter(offending, values))


def _source(frame: FrameType | None) -> Source | None:
    if frame is None:
        return None
    file = frame.f_code.co_filename
    line = frame.f_lineno
    return Source(file, line, linecache.getline(file, line).strip())
