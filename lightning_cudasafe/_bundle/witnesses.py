"""A witness as a manifest holds it: one call of an op, with the values that its rule reads. Standard library only."""

from dataclasses import dataclass, field
from typing import Any

from .._report.model import Source


@dataclass(frozen=True)
class Witness:
    """A call that the device reached."""

    op: str  # the name of its rule
    arguments: dict[str, Any]  # numbers, lists, and for each tensor the fields of a WitnessedTensor
    source: Source | None
    module: str | None
    serial: int | None  # of its step, if the bundle's recorder was following one
    backward_of: str | None = None  # autograd's name for the node that it ran in
    raised: str | None = None  # the first line of its exception, if it failed on the host


@dataclass(frozen=True)
class WitnessedTensor:
    """A tensor among a call's arguments. Only an operand, whose values the rule reads, has `data`."""

    shape: list[int]
    stride: list[int]
    dtype: str
    stored_shape: list[int] | None = None  # a dim that only repeats is stored once
    is_reduced: bool = False  # `data` holds only extremes, and for integers a sum
    data: str | None = None  # in hexadecimal


@dataclass(frozen=True)
class WitnessLog:
    """What the witness knows at a crash."""

    witnesses: list[Witness] = field(default_factory=list)  # the last call of each stream and thread
    passed_over: int = 0  # calls since the last of those that it had no time or room for
    earlier: list[Witness] = field(default_factory=list)  # the latest other calls of the same ops and modules
