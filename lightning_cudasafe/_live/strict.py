"""Strict mode: wait for an op's operands, and raise before its kernel if they break its rule."""

import linecache
import pdb
from types import FrameType
from typing import Any

import torch

from .._base.device import waits_allowed
from .._report.announce import say
from .._report.model import Source
from .._report.report import Report
from .._report.terminal import place
from .._trace.rules.checks import first_violation
from .._trace.rules.kernels import as_cuda_reads
from .callers import Callers
from .finding import Finding, report_of

_callers = Callers()


class OperandError(IndexError, RuntimeError):
    """An op was about to get a value that would have killed the device. Its kernel has not run.

    Attributes:
        report: The op, line, module and value.
    """

    report: Report


def check(op: str, arguments: dict[str, Any], device: torch.device, frame: FrameType | None, *, stops: bool) -> None:
    """If it `stops`, the debugger comes first."""
    with waits_allowed():
        if device.type == "cuda":
            arguments = as_cuda_reads(op, arguments, is_deterministic=torch.are_deterministic_algorithms_enabled())
            arguments = arguments | {"capability": torch.cuda.get_device_capability(device)[0]}
        violation = first_violation(op, arguments)
        if violation is None:
            return
        caller, module = _callers.find(frame)
        node = torch._C._current_autograd_node()
        finding = Finding.of(op, violation, _source(caller), module, node.name() if node else None)
    error = OperandError(f"{finding.op}: {finding.problem}" + (f", in {place(module)}" if module else ""))
    error.report = report_of(finding, "", f"OperandError: {error}")
    if stops and caller is not None:
        say(str(error))
        debugger = pdb.Pdb()
        debugger.reset()
        debugger.interaction(caller, None)
    try:
        raise error
    finally:
        del error  # or it and this frame would keep each other alive, and the step's tensors with them


def _source(frame: FrameType | None) -> Source | None:
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Source(file, line, linecache.getline(file, line).strip())
