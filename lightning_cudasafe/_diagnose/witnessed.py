"""Make one report of what the witness saw in the run and what a replay found. Each checks the other."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from .._bundle import tensorfile
from .._bundle.bundle import earlier_report
from .._bundle.containers import ROOT
from .._bundle.manifest import BARE, Manifest, StepInfo
from .._data.screening import Question, Screening
from .._live.fault import WitnessedFault, find_fault, report_of
from .._live.fields import Match, fields_given, find_in_batch, holds
from .._ops.failure import Failure
from .._ops.provenance import Hit
from .._ops.sites import Site
from .._ops.summary import summarise_step
from .._record.triggers import Triggers, saved_triggers
from .._report.model import NOT_WITNESSED, Advice, Caveat, Culprit, Lead, Link, Step
from .._report.report import Report
from .._report.wording import command, number
from . import count
from .advice import for_a_long_sequence, is_position_table
from .checks import witness as checks
from .finding import HEALTHY_STEPS, Finding
from .judge import make_checks
from .leads import index_in_words
from .reports import with_finding

Ask = Callable[[Question], Screening | None]

_FOUND = ("reproduced", "device_only")
_SEEN = "The op was given this value in the run itself."


def with_witness(
    report: Report, folder: Path, manifest: Manifest, ask: Ask | None = None, seconds: float = 0
) -> Report:
    """Add what the witness saw to a replay's report. `ask` reaches the dataset, for the count.

    Where the two disagree, the witness stands and nobody is confirmed.
    """
    fault = find_fault(manifest.cause, manifest.setup)
    if fault is None:
        return report if report.verdict in _FOUND else _unwitnessed(report, manifest)
    step = next((info.step for info in manifest.steps if info.serial == fault.serial), None)
    is_doubted = report.blame is None and any(caveat.code == "hooks" for caveat in report.caveats)
    if report.verdict in _FOUND and not is_doubted and _agrees(report, fault, step):
        return report
    kept = ("surfaced_step", "suspects", "device_error", "error_code", "caveats", "leads", "advice")
    seen = replace(report_of(fault, report.bundle, report.error), step=step, **{n: getattr(report, n) for n in kept})
    match = find_in_batch(fault, folder, manifest)
    if match is None or match.may_be_chance:
        seen = _without_a_field(seen, fault, match)
    else:
        seen = _with_the_field(seen, fault, match, folder, manifest, ask, seconds)
        seen = replace(seen, explanation=f"{_SEEN} Its operand is {match.inputs[0]}. {seen.explanation}".strip())
    failing = next((info for info in manifest.steps if info.step == seen.step), None)
    seen = replace(seen, batch=summarise_step(folder / failing.file) if failing else [])
    if report.divergence:
        seen = replace(seen, divergence=report.divergence, fix=report.fix)
    if manifest.setup.loop == BARE:
        return replace(seen, advice=_next_steps(seen, failing, manifest))
    if report.verdict in _FOUND and is_doubted:
        replayed = "A replay had to leave out some of the run's code, so nobody is confirmed."
    elif report.verdict in _FOUND:
        replayed = f"A replay failed elsewhere, at {report.op}: {report.problem}. So nobody is confirmed."
    else:
        replayed = report.explanation or ""
    return replace(seen, explanation=f"{seen.explanation} {replayed}".strip())


def _next_steps(report: Report, failing: StepInfo | None, manifest: Manifest) -> list[Advice]:
    """Advise what to run next, for a script that gave no step to replay."""
    if report.culprit is not None and report.culprit.dataset_indices:
        to_list = _run_again("To list every record that fails", manifest, "bisect", "--all")
        return [] if report.prevalence else [to_list]
    has_indices = failing is not None and any(feed.indices for feed in failing.feeds)
    to_prove = [_run_again("To find the record by trial", manifest, "bisect")] if has_indices else []
    to_debug = _run_again("To stop at that line with the tensors still readable", manifest, "run", "--pdb")
    return [*to_prove, to_debug, *report.advice]


def _agrees(report: Report, fault: WitnessedFault, step: Step | None) -> bool:
    """Whether the replay failed where the witness saw the fault.

    A computed value may differ, since a replay can have older weights and other draws.
    """
    if None not in (report.step, step) and report.step != step:
        return False
    is_compiled = any(caveat.code == "compiled" for caveat in report.caveats)  # a compiler puts other ops in its place
    is_same_op = report.op in fault.op.split() or (is_compiled and report.value == fault.violation.value)
    is_same_line = None in (report.source, fault.source) or report.source == fault.source
    is_same_module = fault.module is not None and report.module == fault.module
    if fault.backward_of:  # a replay gives the forward pass's line and module, which the witness does not know
        is_same_line = report.in_backward
    if is_same_op + is_same_line + is_same_module < 2:
        return False
    if not (report.is_copied and isinstance(report.value, int)):
        return True
    operand = fault.violation.operand
    if fault.reduction is not None:  # only its extremes are known
        return report.value != fault.ignored and bool(operand.min() <= report.value <= operand.max())
    bad = operand[fault.violation.offending]
    return holds(bad, bad.new_tensor([report.value]))


def _without_a_field(report: Report, fault: WitnessedFault, match: Match | None) -> Report:
    size = fault.violation.size
    is_past_the_end = size is not None and isinstance(report.value, int) and report.value >= size
    if size and is_past_the_end and is_position_table(fault.module):
        report = replace(report, fix=for_a_long_sequence(size, " to the longest sequence plus that offset"))
    if fault.serial is None:
        reason = "No DataLoader gave the batch in the main thread, so no record can be named."
        return replace(report, explanation=f"{_SEEN} {reason}")
    if match is None:
        reason = "It could not be shown to be a field of the batch as that was loaded, so no record is named."
        return replace(report, explanation=f"{_SEEN} {reason}")
    drawn = (match.feed and match.feed.indices) or []
    indices = [drawn[row] for row in match.rows or () if drawn] or None
    where = f" in {index_in_words(match.feed, match.rows[0])}" if indices and match.feed and match.rows else ""
    message = f"{match.inputs[0]} is {number(report.value)} too{where}."
    lead = Lead(match.info.step, match.inputs[0], match.rows, indices, message)
    explanation = f"{_SEEN} One number may equal a field of the batch by chance, so no record is named."
    return replace(report, explanation=explanation, leads=[lead])


def _with_the_field(
    report: Report,
    fault: WitnessedFault,
    match: Match,
    folder: Path,
    manifest: Manifest,
    ask: Ask | None,
    seconds: float,
) -> Report:
    failure = Failure.of(fault.violation, match.info.serial, Site(fault.op, fault.module, fault.source))
    if fault.reduction is None:
        failure = replace(failure, picture=report.picture)
    finding = _judge(match, saved_triggers(folder), manifest, report)
    finding = replace(
        finding,
        read_batches=partial(_recorded_batches, match, folder, manifest),
        table_fields=fields_given(fault, match, folder, manifest),
        has_seen_a_whole_step=bool(_earlier(match, manifest)),
    )
    # A prefetcher may have loaded a later step by the time of the fault.
    first = with_finding(replace(report, step=match.info.step, element=None), failure, finding)
    named = (first.culprit and first.culprit.dataset_indices) or []
    if not (named or first.blame == "mismatch"):
        return first
    screening = ask(Question(first, min(seconds, count.SECONDS))) if ask and seconds > 0 else None
    if screening is None or screening.values is None:
        counted_records = count.earlier_count(earlier_report(folder), first)
    else:
        counted_records = count.count_records(failure, named, screening)
    return with_finding(first, failure, replace(finding, count=counted_records))


def _recorded_batches(match: Match, folder: Path, manifest: Manifest) -> list[dict[str, Tensor]]:
    """Read the failing batch, and then earlier ones of the same loader. This runs none of the bundle's code."""
    steps = [match.info, *_earlier(match, manifest)[-HEALTHY_STEPS:]]
    stored = (tensorfile.read(folder / info.file)[0] for info in steps)
    return [{path: tensor for path, tensor in each.items() if path.startswith(ROOT)} for each in stored]


def _earlier(match: Match, manifest: Manifest) -> list[StepInfo]:
    return [info for info in manifest.steps if info.serial < match.info.serial and info.loop == match.info.loop]


def _judge(match: Match, triggers: Triggers | None, manifest: Manifest, report: Report) -> Finding:
    """Make the witness's checks of a field. `triggers` is None if the records could not be read again."""
    name = match.inputs[0]
    rows = match.rows
    drawn = (match.feed and match.feed.indices) or []
    records = {drawn[row]: match.feed.record_at(row) for row in rows or () if match.feed and drawn}
    if triggers and triggers.records is not None:
        records = triggers.records
    named_rows = [row for row in rows or () if not records or drawn[row] in records]
    labels = [triggers.labels.get(row, {}) for row in named_rows] if triggers else []
    indices = [drawn[row] for row in named_rows] if rows and records else list(records)
    candidate = Culprit(
        match.info.step,
        match.inputs,
        named_rows or None,
        indices or None,
        None,
        labels,
        [records[i] for i in indices],
    )
    is_first = not _earlier(match, manifest)
    field = checks.Field(candidate, match.feed.size if match.feed else None, is_first, triggers)
    element = tuple(match.offending.nonzero()[0].tolist())
    chain = [Link(f"{name}{list(element) or ''}", report.value)]
    is_nan = isinstance(report.value, str)
    lead = Hit(match.info.serial, name, match.offending, True, True, is_nan, chain, element)
    return Finding(make_checks(checks.CHECKS, field), candidate, lead)


def _run_again(purpose: str, manifest: Manifest, *arguments: str) -> Advice:
    """Advise running the script under `cudasafe` with these arguments."""
    words = command("cudasafe", *arguments, manifest.setup.script or "SCRIPT")
    return Advice(f"{purpose}, run this with your arguments:", words)


def _unwitnessed(report: Report, manifest: Manifest) -> Report:
    cause = manifest.cause
    script = manifest.setup.script or "SCRIPT"
    if cause.witness_log is None or cause.kind != "device_fault":
        return report
    if passed_over := cause.witness_log.passed_over:
        message = "To keep its cost low, the witness passed over some of the last calls of such ops."
        advice = _run_again("To check every one", manifest, "run", "--strict")
    else:
        message = "The fault may be in a custom, fused or compiled kernel, which the witness cannot see."
        blocking = f"CUDA_LAUNCH_BLOCKING=1 {command('python', script)}"
        advice = Advice("To find that kernel's line, run this with your arguments:", blocking)
    caveat = Caveat(NOT_WITNESSED, f"No op was seen to get a bad index, label or probability. {message}")
    has_next_step = manifest.setup.loop != BARE and report.advice and not passed_over
    advices = report.advice if has_next_step else [advice, *report.advice]
    return replace(report, caveats=[*report.caveats, caveat], advice=advices)
