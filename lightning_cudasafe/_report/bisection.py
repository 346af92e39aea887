"""What a bisect found, and its text."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .model import SCHEMA_VERSION, Source, Step, Verdict
from .report import Report
from .skip_limit import disagreement, may_be_a_class
from .terminal import as_text, identity, place, print_report
from .wording import counted, position, printable

if TYPE_CHECKING:
    from rich.console import Console

_MOST_ROWS = 8


@dataclass(frozen=True)
class Sample:
    """A sample that a bisect accuses."""

    step: Step
    loader: str  # "train", "validate", "validate 1", or "train batch['a']" for one of several combined loaders
    position: int
    dataset_index: int | None
    labels: dict[str, str]


@dataclass(frozen=True)
class Fault:
    """The steps and samples that fail in one way."""

    module: str | None
    op: str | None
    rule: str
    problem: str
    source: Source | None
    steps: list[Step]
    samples: list[Sample]
    dataset_indices: list[int] | None
    flaky: bool


@dataclass(frozen=True)
class Bisection:
    """The result of a bisect. docs/reference/report.md describes each field."""

    verdict: Verdict
    explanation: str
    steps: list[Step] = field(default_factory=list)
    dataset_indices: list[int] | None = field(default_factory=list)
    by_loader: dict[str, list[int]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    minimal: bool = True
    flaky: bool = False
    trials: int = 0
    bundle: str | None = None
    report: Report | None = None
    schema_version: int = SCHEMA_VERSION
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)  # `skip=` checks by these that the list fits

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False)

    def __str__(self) -> str:
        return as_text(print_bisection, self)


def print_bisection(result: Bisection, console: "Console") -> None:
    from rich.text import Text

    report = result.report
    if report is not None:
        if any(_describes(report, fault) and _is_common(fault, result) for fault in result.faults):
            report = replace(report, fix=report.model_fix)  # the report knows of the first record only
        print_report(report, console)
    console.print()
    trials = f" ({counted(result.trials, 'trial')})" if result.trials else ""
    console.print(Text(printable(f"cudasafe: {result.explanation}{trials}"), style="bold"))
    for fault in result.faults:
        for line in _lines(fault):
            console.print(Text(printable(line)))
        if _is_common(fault, result):
            fix = report.model_fix if report and _describes(report, fault) else None
            console.print(Text(printable(f"    {disagreement(fix)}")))


def _describes(report: Report, fault: Fault) -> bool:
    return (report.module, report.op, report.rule) == (fault.module, fault.op, fault.rule)


def _is_common(fault: Fault, result: Bisection) -> bool:
    """Whether more records have this fault than a job may skip."""
    length = sum(mark.get("length") or 0 for mark in result.datasets.values())
    value = result.report.value if result.report and _describes(result.report, fault) else None
    return may_be_a_class(len(fault.dataset_indices or ()), length, fault.rule, value)


def _lines(fault: Fault) -> Iterator[str]:
    notes = ", ".join(filter(None, [fault.op, "flaky" if fault.flaky else None]))
    yield f"  {fault.rule.replace('_', ' ')} in {place(fault.module)}" + (f" ({notes})" if notes else "")
    rows = [row for step in fault.steps for row in _rows(step, fault.samples)]
    yield from rows[:_MOST_ROWS]
    if len(rows) > _MOST_ROWS:
        yield f"    and {len(rows) - _MOST_ROWS} more, in the JSON"


def _rows(step: Step, samples: list[Sample]) -> list[str]:
    named = [f": sample {s.position}{identity(s.dataset_index, s.labels)}" for s in samples if s.step == step]
    return [f"    {position(step)}{sample}" for sample in named or [""]]
