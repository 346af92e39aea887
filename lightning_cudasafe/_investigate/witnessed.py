"""Make one report of what the witness saw in the run and what a replay found. Each checks the other."""

from dataclasses import replace
from pathlib import Path

from .._bundle.manifest import BARE, Manifest
from .._capture.triggers import saved_triggers
from .._live.fields import Match, find_in_batch, holds
from .._live.finding import Finding, find_fault, report_of
from .._report.model import NOT_WITNESSED, Advice, Caveat, Culprit, Link, Record, Step
from .._report.report import Report
from .._report.wording import command, counted
from .._trace.summary import draw

_FOUND = ("reproduced", "device_only")
_FEWEST_OF_A_MAJORITY = 3
_SEEN = "The op was given this value in the run itself."


def with_witness(report: Report, folder: Path, manifest: Manifest) -> Report:
    """Where they disagree the witness stands, and nobody is confirmed."""
    finding = find_fault(manifest.cause, manifest.setup)
    if finding is None:
        return report if report.verdict in _FOUND else _unwitnessed(report, manifest)
    step = next((record.step for record in manifest.steps if record.serial == finding.serial), None)
    if report.verdict in _FOUND and _agrees(report, finding, step):
        return report
    seen = replace(
        report_of(finding, report.bundle, report.error),
        step=step,
        surfaced_step=report.surfaced_step,
        suspects=report.suspects,
        device_error=report.device_error,
        error_code=report.error_code,
        batch=report.batch,
        caveats=report.caveats,
        divergence=report.divergence,
    )
    if report.divergence:
        seen = replace(seen, fix=report.fix)
    if match := find_in_batch(finding, folder, manifest):
        seen = _with_batch(seen, match, saved_triggers(folder))
    else:
        seen = replace(seen, explanation=f"{_SEEN} {_why_no_record(finding)}", leads=report.leads)
    if manifest.setup.loop == BARE:
        advice = [] if seen.blame == "sample" else [_to_debug(manifest), *report.advice]
        return replace(seen, advice=advice)
    if report.verdict in _FOUND:
        replayed = f"A replay failed elsewhere, at {report.op}: {report.problem}. So nobody is confirmed."
    else:
        replayed = report.explanation or ""
    return replace(seen, explanation=f"{seen.explanation} {replayed}".strip(), advice=report.advice)


def _agrees(report: Report, finding: Finding, step: Step | None) -> bool:
    """A computed value may differ, since a replay can have older weights and other draws."""
    if None not in (report.step, step) and report.step != step:
        return False
    is_compiled = any(caveat.code == "compiled" for caveat in report.caveats)  # a compiler puts other ops in its place
    is_same_op = report.op in finding.op.split() or (is_compiled and report.value == finding.violation.value)
    is_same_line = None in (report.source, finding.source) or report.source == finding.source
    is_same_module = finding.module is not None and report.module == finding.module
    if finding.backward_of:  # a replay gives the forward pass's line and module, which the witness does not know
        is_same_line = "backward" in (report.problem or "")
    if is_same_op + is_same_line + is_same_module < 2:
        return False
    is_copied = len(report.chain) == 1 and isinstance(report.value, int) and report.chain[0].value == report.value
    operand = finding.violation.operand
    return not is_copied or finding.reduction is not None or holds(operand, operand.new_tensor([report.value]))


def _why_no_record(finding: Finding) -> str:
    if finding.serial is None:
        return "No DataLoader gave the batch, so no record can be named."
    return "It is not a field of the batch as that was loaded, so no record is named."


def _with_batch(report: Report, match: Match, triggers: dict[int, Record] | None) -> Report:
    name, feed, rows = match.inputs[0], match.feed, match.rows
    place = ", ".join(map(str, match.offending.nonzero()[0].tolist()))
    explanation = f"{_SEEN} Its operand is {name}."
    indices = (feed and feed.indices) or []
    if triggers is None and rows and indices:  # as after an abort
        named = [indices[row] for row in rows]
        records = [_record(match, row) for row in rows]
    else:
        named = list(triggers or ())
        records = list((triggers or {}).values())
        rows = [row for row in rows if indices[row] in named] if rows and named else rows
        if named:
            explanation += " Read again, the record holds the value." if len(named) == 1 else " So do the records."
        elif triggers is not None:
            explanation += " Read again, none of its records holds the value: it may be padding, or drawn at random."
    if len(set(named)) >= _FEWEST_OF_A_MAJORITY and len(set(named)) > len(set(indices)) / 2:
        explanation = f"{_SEEN} Its operand is {name}. Most of the batch's records hold it, so none is singled out."
        named, records = [], []
    return replace(
        report,
        step=match.record.step,  # a prefetcher may have loaded a later one by then
        blame="sample" if named else "batch",
        culprit=Culprit(match.record.step, match.inputs, rows, named or None, None, [], records),
        chain=[Link(f"{name}[{place}]" if place else name, report.value)],
        picture=draw(name, match.offending),
        explanation=explanation,
        element=None,
    )


def _record(match: Match, row: int) -> Record:
    feed = match.feed
    assert feed and feed.indices
    datasets = feed.datasets or ["loader.dataset"]
    return Record((feed.within or feed.indices)[row], datasets[row % len(datasets)], {})


def _to_debug(manifest: Manifest) -> Advice:
    words = command("cudasafe", "run", "--pdb", manifest.setup.script or "SCRIPT")
    return Advice("To stop at that line with the tensors still readable, run this with your arguments:", words)


def _unwitnessed(report: Report, manifest: Manifest) -> Report:
    cause, script = manifest.cause, manifest.setup.script or "SCRIPT"
    if cause.testimony is None or cause.kind != "device_fault":
        return report
    if passed_over := cause.testimony.passed_over:
        message = f"To keep its cost low, the witness passed over the last {counted(passed_over, 'call')} of such ops."
        advice = Advice(
            "To check every one, run this with your arguments:", command("cudasafe", "run", "--strict", script)
        )
    else:
        message = "The fault may be in a custom, fused or compiled kernel, which the witness cannot see."
        blocking = f"CUDA_LAUNCH_BLOCKING=1 {command('python', script)}"
        advice = Advice("To find that kernel's line, run this with your arguments:", blocking)
    caveat = Caveat(NOT_WITNESSED, f"No op was seen to get a bad index, label or probability. {message}")
    has_next_step = manifest.setup.loop != BARE and report.advice and not passed_over
    advices = report.advice if has_next_step else [advice, *report.advice]
    return replace(report, caveats=[*report.caveats, caveat], advice=advices)
