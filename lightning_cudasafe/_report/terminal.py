"""The report as someone whose run just died reads it."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import PurePath
from typing import TYPE_CHECKING, TypeVar

from .model import (
    NO_STEP,
    Culprit,
    Diagnosis,
    Divergence,
    Lead,
    Link,
    Origin,
    Prevalence,
    Record,
    Source,
    Step,
)
from .wording import command, counted, listed, number, position, printable, share, spread

# Importing rich draws from Python's `random`, so it waits until there is something to print.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

T = TypeVar("T")
Row = tuple[str, str]  # a label and its text

_MOST_ROWS = 8
_MOST_FRAMES = 5
_ASSERT = "device-side assert"
_VERDICTS = {
    "reproduced": "reproduced on CPU",
    "device_only": "reproduced on the device",
    "witnessed": "seen in the run itself",
    "different_failure": "the replay failed in another way",
    "not_reproduced": "not reproduced",
    "replay_failed": "the replay could not run",
}
_PLOT_HEIGHT = 5


def print_report(report: Diagnosis, console: "Console") -> None:
    from rich.table import Table
    from rich.text import Text

    console.print()
    has_step = all(caveat.code != NO_STEP for caveat in report.caveats)
    words = _VERDICTS[report.verdict] if has_step or report.verdict == "witnessed" else "no step was recorded"
    verdict = "" if _is_cured(report) else f"  ({words})"
    title = Text(f"cudasafe: {printable(headline(report))}", style="bold green" if _is_cured(report) else "bold red")
    console.print(Text.assemble(title, (verdict, "dim")))
    table = Table.grid(padding=(0, 1))
    table.add_column(style="cyan", width=8, no_wrap=True)
    table.add_column(overflow="fold")
    for label, rows in groupby(_rows(report), key=lambda row: row[0]):
        for index, (_, text) in enumerate(rows):
            style = "bold" if label in ("record", "input", "sample") else ""
            table.add_row("" if index else label, Text(printable(text), style=style))
    _print_indented(table, console)
    for advice in report.advice:
        _print_indented(Text(printable(advice.text)), console)
        for line in advice.command.split("\n") if advice.command else ():
            _print_command(line, console)
    if report.resume and report.resume.global_step:
        console.print(Text("  To rescue the run's state as a checkpoint:"))
        _print_command(command("cudasafe", "checkpoint", report.bundle, "-o", "resume.ckpt"), console)
    if has_step and report.bundle and not _is_cured(report):
        can_debug = report.verdict == "reproduced"
        console.print(Text("  To stop at the failing op in a debugger:" if can_debug else "  To replay it again:"))
        options = ["--pdb"] if can_debug else []
        _print_command(command("cudasafe", "replay", report.bundle, *options), console)


def _print_indented(content: "Table | Text", console: "Console") -> None:
    """Print without the spaces that rich pads lines with, which would end up in log files."""
    from rich.padding import Padding
    from rich.text import Text

    for line in console.render_lines(Padding.indent(content, 2), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def _is_cured(report: Diagnosis) -> bool:
    return report.verdict == "not_reproduced" and any(caveat.code == "fresh_model" for caveat in report.caveats)


def as_text(print_to: Callable[[T, "Console"], None], result: T) -> str:
    from rich.console import Console

    buffer = io.StringIO()
    print_to(result, Console(file=buffer, width=80, color_system=None, force_jupyter=False))
    return buffer.getvalue().strip()


def _print_command(line: str, console: "Console") -> None:
    from rich.text import Text

    console.print(Text(f"    {printable(line)}", style="bold"), soft_wrap=True)  # unbroken, so that it can be pasted


def headline(report: Diagnosis) -> str:
    if report.rule is None or report.verdict == "different_failure":
        return "nothing fails with the given model" if _is_cured(report) else "no cause found"
    return f"{report.rule.replace('_', ' ')} in {place(report.module)}"


def place(module: str | None) -> str:
    if module is None:
        return "the step"
    if not module:
        return "the top-level module"
    return f"module {module}" if module.isdecimal() else module


def _rows(report: Diagnosis) -> Iterator[Row]:
    says_no_more = _ASSERT in report.error or report.error.endswith(f"{report.op}: {report.problem}")
    if _is_cured(report):
        yield "was", report.error
    elif report.verdict not in ("reproduced", "device_only", "witnessed") or not says_no_more:
        yield "crash", report.error
    if report.device_error and report.device_error not in report.error and not _is_cured(report):
        yield "crash", f"The device itself says: {report.device_error}"
    if report.problem:
        yield ("op", f"{report.op}: {report.problem}") if report.op else ("problem", report.problem)
    if report.source:
        yield "source", _source(report.source)
    if report.element is not None:
        yield "element", f"{report.element} of the operand"
    if report.hook:
        yield "hook", report.hook
    yield from _steps(report)
    if report.origin:
        yield from _origin(report.origin, report.step)
    yield from (("forward", _source(frame)) for frame in report.forward_stack[-_MOST_FRAMES:])
    if report.culprit:
        yield from _culprit(report.culprit, report)
    if len(report.chain) > 1 or (report.chain and not report.culprit):
        yield "chain", _chain(report.chain)
    if report.picture:
        yield "where", f"{report.picture.name}, shape {report.picture.shape}, # marks the bad elements"
        yield from (("where", row) for row in report.picture.rows)
    if report.explanation:
        yield ("proof" if report.culprit and report.culprit.confirmed else "finding"), report.explanation
    if report.prevalence:
        yield "count", _count(report.prevalence, report)
    for pair in report.comparisons[:_MOST_ROWS]:
        yield "ranges", f"{pair.guilty.name}: {spread(pair.guilty)} here, {spread(pair.healthy)} when healthy"
    if report.divergence:
        yield from ((report.divergence.growing, line) for line in plot(report.divergence))
    yield from (("lead", _lead(lead, report.step)) for lead in report.leads)
    if report.fix:
        yield "fix", report.fix
    resume = report.resume
    if resume and resume.global_step:  # resuming from step 0 would save no training
        yield "resume", f"from global step {resume.global_step}, with {counted(resume.steps_lost, 'step')} lost"
    yield from (("caveat", caveat.message) for caveat in report.caveats if caveat.matters)


def _count(prevalence: Prevalence, report: Diagnosis) -> str:
    fields = listed(report.checked_fields, 3)
    stage = report.culprit.step.stage.replace("sanity_check", "validate") if report.culprit else ""
    where = " in ".join(filter(None, [fields, stage and f"the {stage} loader"]))
    indices = [trigger.dataset_index for trigger in report.triggers]
    more = f" and {prevalence.records - _MOST_ROWS:,} more" if prevalence.records > _MOST_ROWS else ""
    which = f": dataset indices {listed(indices[:_MOST_ROWS])}{more}" if len(indices) > 1 else ""
    partial = "" if prevalence.complete else " There may be more."
    may_be_masked = report.verdict == "witnessed" or any(caveat.code == "hooks" for caveat in report.caveats)
    how = ", assuming that each record reaches this op" if may_be_masked else ""
    return f"{share(prevalence)}{which}.{partial}" + (f" Checked: {where}{how}." if where else "")


def _source(source: Source) -> str:
    return f"{PurePath(source.file).name}:{source.line}  {source.code}"


def _steps(report: Diagnosis) -> Iterator[Row]:
    surfaced = report.surfaced_step
    if report.step is None:
        for _, run in groupby(report.suspects, key=lambda step: replace(step, batch_idx=0, global_step=0)):
            first, *rest = run
            yield "suspects", position(first, through=rest[-1] if rest else None)
    elif surfaced in (None, report.step):
        yield "step", position(report.step)
    elif surfaced is not None:
        yield "step", f"{position(report.step)} (the error surfaced in {_relative(surfaced, report.step)})"


def _relative(step: Step, other: Step | None) -> str:
    return f"batch {step.batch_idx}" if other and step.in_loop_of(other) else position(step)


def _origin(origin: Origin, failing: Step | None) -> Iterator[Row]:
    op = "a cast" if origin.op == "to" else origin.op
    op = f"the backward pass of {op}" if origin.backward else op
    when = "" if origin.step == failing else f", earlier, in {_relative(origin.step, failing)}"
    given = f": {origin.given}" if origin.given else ""
    yield "origin", f"first non-finite in {op}, in {place(origin.module)}{when}{given}"
    if origin.source:
        yield "origin", _source(origin.source)


def _culprit(culprit: Culprit, report: Diagnosis) -> Iterator[Row]:
    yield from (
        ("record", _record(record)) for record in culprit.records[:_MOST_ROWS] if _adds_to_index(record, culprit)
    )
    if culprit.inputs:
        first = _link(report.chain[0]) if report.chain else culprit.inputs[0]
        others = f" (also {listed(culprit.inputs[1:], 3)})" if culprit.inputs[1:] else ""
        yield "input", first + (f", the token {report.token!r}" if report.token else "") + others
    when = "" if culprit.step == report.step else f" of {_relative(culprit.step, report.step)}"
    samples = culprit.samples or []
    for index, sample in enumerate(samples[:_MOST_ROWS]):
        dataset_index = culprit.dataset_indices[index] if culprit.dataset_indices else None
        labels = culprit.labels[index] if culprit.labels else {}
        yield "sample", f"sample {sample}{when}{identity(dataset_index, labels)}"
    if culprit.dataset_indices and not samples:  # the collate function may have moved their rows
        yield "sample", f"dataset index {listed(culprit.dataset_indices)}{when}"
    if len(samples) > _MOST_ROWS:
        yield "sample", f"and {len(samples) - _MOST_ROWS} more, in report.json"


def _adds_to_index(record: Record, culprit: Culprit) -> bool:
    """Whether a record's line would say more than the line for its sample."""
    shown = {text for labels in culprit.labels for text in labels.values()}
    is_inner = record.dataset != "loader.dataset" or record.index not in (culprit.dataset_indices or ())
    return is_inner or not shown.issuperset(record.fields.values())


def _record(record: Record) -> str:
    shown = [f"{name}={_shortened(v)!r}" if isinstance(v, str) else f"{name}={v}" for name, v in record.fields.items()]
    place = f"index {record.index} of {record.dataset}"
    return f"{listed(shown, 4)}, {place}" if shown else place


def _lead(lead: Lead, failing: Step | None) -> str:
    return lead.message if lead.step == failing else f"In {_relative(lead.step, failing)}, {lead.message}"


def identity(dataset_index: int | None, labels: dict[str, str]) -> str:
    """Return the words that follow a sample's position: its dataset index and its labels."""
    fields = listed([f"{name}={_shortened(label)!r}" for name, label in labels.items()], 4)
    return ("" if dataset_index is None else f", dataset index {dataset_index}") + (f" ({fields})" if fields else "")


def _shortened(label: str) -> str:
    return label if len(label) <= 120 else f"{label[:50]}...{label[-60:]}"


def _link(link: Link) -> str:
    return link.name if link.value is None else f"{link.name} = {number(link.value)}"


def _chain(chain: list[Link]) -> str:
    links = [_link(link) for link in chain]
    return " -> ".join(links if len(links) <= 7 else [*links[:3], f"({len(links) - 6} more)", *links[-3:]])


def plot(divergence: Divergence) -> list[str]:
    """Plot a divergence on a logarithmic scale. "!" marks a step at which it was not finite."""
    sizes = [None if isinstance(value, str) else max(abs(value), 1e-30) for value in divergence.values]
    low = min(filter(None, sizes))
    high = max(filter(None, sizes))
    span = math.log(high / low) or 1
    levels = [
        _PLOT_HEIGHT - 1 if size is None else round(math.log(size / low) / span * (_PLOT_HEIGHT - 1)) for size in sizes
    ]
    ends = {_PLOT_HEIGHT - 1: f"{high:.2g}", 0: f"{low:.2g}"}
    marks = ["*" if size else "!" for size in sizes]
    lines = []
    for level in reversed(range(_PLOT_HEIGHT)):
        row = "".join(mark if at == level else " " for at, mark in zip(levels, marks, strict=True))
        lines.append(f"{ends.get(level, ''):>8} |{row}")
    rates = [rate for rate in divergence.learning_rates if rate is not None]
    shown = " to ".join(dict.fromkeys(number(float(f"{rate:.3g}")) for rate in (*rates[:1], *rates[-1:])))
    return [
        *lines,
        f"steps {divergence.steps[0]} to {divergence.steps[-1]}" + (f", learning rate {shown}" if rates else ""),
    ]
