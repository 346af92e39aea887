"""What a bisect found, and its text."""

import io
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from rich.console import Console
from rich.text import Text

from .model import SCHEMA_VERSION, Report, Source, Step, Verdict
from .terminal import print_report
from .wording import counted, listed, position, printable

_MOST_ROWS = 8


@dataclass(frozen=True)
class Sample:
    step: Step
    loader: str  # "train", "validate", "validate 1", or "train batch['a']" for one of several combined loaders
    position: int
    dataset_index: int | None
    labels: dict[str, str]


@dataclass(frozen=True)
class Fault:
    """Everything that fails in one way."""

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
    """The result of a bisect. docs/bisecting.md describes each field."""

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

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False)

    def __str__(self) -> str:
        buffer = io.StringIO()
        print_bisection(self, Console(file=buffer, width=80, color_system=None, force_jupyter=False))
        return buffer.getvalue().strip()


def healthy() -> Bisection:
    return Bisection("not_reproduced", "No step failed.")


def print_bisection(result: Bisection, console: Console) -> None:
    if result.report is not None:
        print_report(result.report, console)
    console.print()
    trials = f" ({counted(result.trials, 'trial')})" if result.trials else ""
    console.print(Text(printable(f"cudasafe: {result.explanation}{trials}"), style="bold"))
    for fault in result.faults:
        for line in _lines(fault):
            console.print(Text(printable(line)))


def _lines(fault: Fault) -> Iterator[str]:
    place = "the step" if fault.module is None else fault.module or "the LightningModule"
    notes = ", ".join(filter(None, [fault.op, "flaky" if fault.flaky else None]))
    yield f"  {fault.rule.replace('_', ' ')} in {place}" + (f" ({notes})" if notes else "")
    rows = [row for step in fault.steps for row in _rows(step, fault.samples)]
    yield from rows[:_MOST_ROWS]
    if len(rows) > _MOST_ROWS:
        yield f"    and {len(rows) - _MOST_ROWS} more, in the JSON"


def _rows(step: Step, samples: list[Sample]) -> list[str]:
    return [f"    {position(step)}: {_named(sample)}" for sample in samples if sample.step == step] or [
        f"    {position(step)}"
    ]


def _named(sample: Sample) -> str:
    index = "" if sample.dataset_index is None else f", dataset index {sample.dataset_index}"
    labels = listed([f"{name}={label[:120]!r}" for name, label in sample.labels.items()], 4)
    return f"sample {sample.position}{index}" + (f" ({labels})" if labels else "")
