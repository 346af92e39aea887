"""A failure in a replay, as a value that can be compared and sent between processes."""

import re
from dataclasses import dataclass, field

from .._bundle.deaths import Death
from .._report.model import Picture, TensorSummary, Value
from .sites import Site

KERNEL_FAULT = "kernel_fault"  # the device died in a kernel that has no rule
KERNEL_CHECK = "kernel_check"  # a kernel that has no rule rejected its operands
NONFINITE_LOSS = "nonfinite_loss"  # a fault only under stop_on_nonfinite
EXCEPTION = "exception"  # raised outside any op
NAN_IN_COLLECTIVE = "nan_in_collective"  # a fault only under TORCH_NCCL_NAN_CHECK
ABOUT_VALUES = re.compile(r"out of (bounds|range)|ind(ex|ices)|between|negative|invalid(?! for)|nan", re.IGNORECASE)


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
    deaths: tuple[Death, ...] = ()  # how it could kill a device

    def is_same(self, other: "Failure") -> bool:
        if self.rule == EXCEPTION and self.site.source != other.site.source:
            return False
        return (self.site.op, self.site.module, self.rule) == (other.site.op, other.site.module, other.rule)
