"""Apply the rules to a crash's witnesses, and say which one was the fault."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._bundle.device_errors import DeviceErrorKind
from .._bundle.manifest import Cause, Setup
from .._bundle.witnesses import Witness, WitnessedTensor, WitnessLog
from .._ops.failure import Failure, checksum_of_places
from .._ops.ops import Arguments
from .._ops.rules import fixes
from .._ops.rules.checks import Violation, first_violation
from .._ops.rules.kernels import as_cuda_reads
from .._ops.summary import draw
from .._ops.table_fields import operands_with_range
from .._report.model import Source
from .._report.report import Report


@dataclass(frozen=True)
class WitnessedFault:
    """A rule that was broken in the run itself."""

    op: str
    violation: Violation  # on the host
    source: Source | None
    module: str | None
    backward_of: str | None
    serial: int | None = None
    reduction: Tensor | None = None  # what stands in for an operand that was too large to copy
    size: int = 0  # of that operand
    ignored: int | None = None

    @classmethod
    def of(
        cls, op: str, violation: Violation, source: Source | None, module: str | None, backward_of: str | None
    ) -> "WitnessedFault":
        on_host = replace(violation, operand=violation.operand.detach().cpu(), offending=violation.offending.cpu())
        if op == "scatter" and source and "one_hot(" in source.code:  # on a device it leaves its check to that op
            op = "scatter in one_hot"
        return cls(op, on_host, source, module, backward_of)

    @property
    def problem(self) -> str:
        words = self.violation.problem if self.reduction is None else self.violation.statement
        return f"in the backward pass, at {self.backward_of}, {words}" if self.backward_of else words

    @property
    def element(self) -> list[int] | None:
        """The place of the bad value in the operand."""
        offending = self.violation.offending
        if self.reduction is not None or self.violation.value is None or not offending.dim():
            return None
        return list(offending.nonzero()[0].tolist())

    def has_problem_of(self, failure: Failure) -> bool:
        """Whether a replay's operand breaks the same bounds in the same way. Two ops may word that differently."""
        violation = self.violation
        if violation.valid != failure.valid:
            return False
        if self.reduction is not None:
            return (self.size, tuple(self.reduction.tolist())) == (failure.elements, failure.reduction)
        if violation.valid is None:
            return violation.problem == failure.problem
        seen = violation.value, checksum_of_places(violation.offending), violation.operand.numel()
        return seen == (failure.value, failure.bad_places, failure.elements)


def find_fault(cause: Cause, setup: Setup) -> WitnessedFault | None:
    """Return the first witnessed call whose broken rule explains how the run ended, if there is one."""
    witnesses = cause.witness_log.witnesses if cause.witness_log else []
    for witness in witnesses:
        finding = _finding(witness, setup)
        if finding is not None and _explains(finding.violation, witness, cause):
            return finding
    return None


def report_of(finding: WitnessedFault, bundle: str, error: str) -> Report:
    """Make a report of the facts that need no batch."""
    violation = finding.violation
    is_whole = finding.reduction is None
    return Report(
        "witnessed",
        bundle,
        error,
        module=finding.module,
        op=finding.op,
        rule=violation.rule,
        value=violation.value,
        problem=finding.problem,
        fix=_fix(violation, finding.op),
        source=finding.source,
        picture=draw(f"the operand of {finding.op}", violation.offending) if is_whole else None,
        element=finding.element,
        valid=violation.valid,
        needed_size=_needed_size(violation),
        in_backward=finding.backward_of is not None,
    )


def unexpanded(violation: Violation) -> tuple[Tensor, Tensor]:
    """Return views of the operand and of its mask, without the repeats that `expand` made."""
    once = tuple(slice(1 if stride == 0 else None) for stride in violation.operand.stride())
    return violation.operand[once], violation.offending[once]


def print_unsaved(cause: Cause, setup: Setup) -> None:
    """Print the finding of a crash that gets no bundle, and so no other report."""
    if finding := find_fault(cause, setup):
        with suppress(OSError, ValueError):
            print(report_of(finding, "", cause.headline), file=sys.stderr, flush=True)


def _needed_size(violation: Violation) -> int | None:
    """Return the size of a table or a head that would take this operand, or None if a larger one would not help."""
    value = violation.value
    if violation.size is None or not isinstance(value, int) or value < violation.size:
        return None
    others = violation.operand[violation.offending].unique().tolist()
    return 1 + int(max([value, *(each for each in others if each not in fixes.MARKERS)]))


def _fix(violation: Violation, op: str) -> str | None:
    value = violation.value
    if isinstance(value, str):
        return fixes.NONFINITE
    if violation.size is None or not isinstance(value, int):
        return violation.fix
    needed = _needed_size(violation) or violation.size
    can_ignore = violation.ignored == fixes.DEFAULT_IGNORE_INDEX
    return fixes.out_of_range(violation.rule, op, value, violation.size, needed, can_ignore=can_ignore)


def _explains(violation: Violation, witness: Witness, cause: Cause) -> bool:
    if not cause.device_died:
        return witness.raised is not None and witness.raised in cause.message
    if witness.raised is not None:
        return False
    if cause.device_error_kind is DeviceErrorKind.UNKNOWN:
        return violation.asserts and bool(violation.device_error_kinds)
    return cause.device_error_kind in violation.device_error_kinds


def operands_like(fault: WitnessedFault, log: WitnessLog) -> Iterator[WitnessedFault]:
    """Yield the fault's operand and those of earlier calls to its table, each as if all its elements were bad."""
    violation = fault.violation
    if fault.reduction is not None or violation.valid is None or not isinstance(violation.value, (int, float)):
        return
    operands = [(fault.serial, violation.operand)]
    for witness in log.earlier:
        arguments, reductions = _rebuilt(witness)
        if witness.op in fault.op.split() and witness.module == fault.module and not reductions:
            found = operands_with_range(witness.op, arguments, violation.value, violation.valid)
            operands += [(witness.serial, operand) for operand in found]
    for serial, operand in operands:
        whole = replace(violation, operand=operand, offending=torch.ones_like(operand, dtype=torch.bool))
        yield replace(fault, violation=whole, serial=serial)


def _rebuilt(witness: Witness) -> tuple[Arguments, dict[int, tuple[Tensor, int]]]:
    """Return a call's arguments, and by the id of each reduced operand its whole reduction and its original size."""
    reductions: dict[int, tuple[Tensor, int]] = {}

    def rebuilt(value: object) -> object:
        if isinstance(value, list):
            return list(map(rebuilt, value))
        if not isinstance(value, dict):
            return value
        described = WitnessedTensor(**value)
        tensor = _tensor(described)
        if described.is_reduced:
            extremes = tensor[..., :2]
            reductions[id(extremes)] = tensor, torch.Size(described.shape).numel()
            return extremes
        return tensor

    return {name: rebuilt(value) for name, value in witness.arguments.items()}, reductions


def _finding(witness: Witness, setup: Setup) -> WitnessedFault | None:
    arguments, reductions = _rebuilt(witness)
    if witness.op == "embedding_bag" and reductions:  # its offsets are places in the whole operand
        arguments["offsets"] = arguments["offsets"][:0]
    if setup.device_type == "cuda":
        is_deterministic = setup.flags.get("deterministic", [False])[0]
        arguments = as_cuda_reads(witness.op, arguments, is_deterministic=is_deterministic)
    violation = first_violation(witness.op, arguments | {"capability": setup.gpu.get("major")})
    if violation is None:
        return None
    reduction, size = reductions.get(id(violation.operand), (None, 0))
    finding = WitnessedFault.of(witness.op, violation, witness.source, witness.module, witness.backward_of)
    return replace(
        finding, serial=witness.serial, reduction=reduction, size=size, ignored=arguments.get("ignore_index")
    )


def _tensor(described: WitnessedTensor) -> Tensor:
    """Rebuild a witnessed tensor. One whose values were not copied has only its shape."""
    dtype = getattr(torch, described.dtype)
    if described.data is None or described.stored_shape is None:
        place = "meta" if torch.Size(described.shape).numel() else "cpu"
        return torch.empty_strided(described.shape, described.stride, dtype=dtype, device=place)
    if described.is_reduced and not dtype.is_floating_point:
        dtype = torch.int64
    stored = torch.frombuffer(bytearray.fromhex(described.data), dtype=dtype).view(described.stored_shape)
    return stored if described.is_reduced else stored.expand(described.shape)
