"""A failure in a replay, as a value that can be compared and sent between processes."""

import re
from dataclasses import dataclass, field

from torch import Tensor

from .._bundle.device_errors import DeviceErrorKind
from .._report.model import Picture, TensorSummary, ValidRange, Value
from .reduction import reduced
from .rules.checks import Violation
from .sites import Site

KERNEL_FAULT = "kernel_fault"  # the device died in a kernel that has no rule
KERNEL_CHECK = "kernel_check"  # a kernel that has no rule rejected its operands
NONFINITE_LOSS = "nonfinite_loss"  # a fault only under stop_on_nonfinite
EXCEPTION = "exception"  # raised outside any op
NAN_IN_COLLECTIVE = "nan_in_collective"  # a fault only under TORCH_NCCL_NAN_CHECK
_CAST_NAN = (-(2**63), 2**63 - 1, -(2**31), 2**31 - 1)  # what a NaN or an infinity becomes as an integer
ABOUT_VALUES = re.compile(r"out of (bounds|range)|ind(ex|ices)|between|negative|invalid(?! for)|nan", re.IGNORECASE)


def checksum_of_places(mask: Tensor) -> int:
    return hash(tuple(mask.flatten().nonzero().flatten().tolist()))  # integers hash alike in every process


@dataclass(frozen=True)
class Failure:
    """What went wrong in a trial, and where."""

    serial: int
    site: Site
    rule: str
    problem: str
    value: Value | None = None
    fix: str | None = None
    excess: int | None = None
    picture: Picture | None = None
    error: str | None = None  # the headline of the exception, if there was one
    operands: list[TensorSummary] = field(default_factory=list)
    device_error_kinds: tuple[DeviceErrorKind, ...] = ()  # how it could kill a device
    size: int | None = None  # this and the next three are as in Violation
    ignored: int | None = None
    also_holds: tuple[int, ...] = ()
    valid: ValidRange | None = None
    bad_places: int = 0  # a checksum of where the bad elements are
    elements: int = 0  # of the operand
    reduction: tuple[int, ...] | None = None  # of an operand of indices or labels, as the witness keeps a large one
    is_token_table: bool = False
    layers: tuple[str, ...] = ()  # the model's other layers that have `size` rows or outputs
    has_no_such_weight: bool = False  # a replay has found no weight with a dim of `size`
    token: str | None = None  # the value, as the module's tokenizer reads it

    @classmethod
    def of(cls, violation: Violation, serial: int, site: Site) -> "Failure":
        operand = violation.operand
        is_reducible = violation.size is not None and not operand.is_floating_point()
        return cls(
            serial,
            site,
            rule=violation.rule,
            problem=violation.problem,
            value=violation.value,
            fix=violation.fix,
            excess=violation.excess,
            device_error_kinds=violation.device_error_kinds,
            size=violation.size,
            ignored=violation.ignored,
            also_holds=violation.also_holds,
            valid=violation.valid,
            bad_places=checksum_of_places(violation.offending),
            elements=operand.numel(),
            reduction=tuple(reduced(operand, violation.ignored, by_row=False).tolist()) if is_reducible else None,
        )

    @property
    def is_nonfinite(self) -> bool:
        """Whether the value is a NaN or an infinity, or an integer that was cast from one."""
        return isinstance(self.value, str) or self.value in _CAST_NAN

    def is_same(self, other: "Failure") -> bool:
        """Whether both break the same rule at the same op and module, in whichever step."""
        if self.rule == EXCEPTION and self.site.source != other.site.source:
            return False
        return (self.site.op, self.site.module, self.rule) == (other.site.op, other.site.module, other.rule)
