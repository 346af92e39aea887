"""From a bundle to a report: reproduce the failure, judge it, and count the records that share it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from .._bundle.device_errors import DeviceErrorKind
from .._data.screening import Question, in_dataset_sample
from .._ops.edits import others_than
from .._ops.failure import KERNEL_FAULT, Failure
from .._ops.summary import summarise, summarise_step
from .._ops.tracer import OperandKey
from .._report.model import UNFINISHED, Advice, Caveat, Comparison, Origin, Verdict
from .._report.report import Report
from .._report.wording import command
from .._util import secrets
from . import count
from .case import trace_failure
from .caveats import caveats
from .conclusion import Discovery, failed
from .divergence import DIVERGED, find_divergence, in_words
from .finding import Finding
from .judge import judge
from .modes import Mode, lacks_weights, modes_for, snapshots_before
from .reports import bare_report, out_of_time, with_finding
from .reproduce import Attempt, Result, attempt, reproduce, skipped_steps, trial_since
from .samples import Items
from .trials import Stopped, Trials
from .unreproduced import advise, explain

_UNJUDGED = Finding([failed(None, "The value has not been traced, so nobody is accused.")])
_SO_FAR = Caveat(UNFINISHED, "The diagnosis was ended before it had finished. Replay the bundle to finish it.")


def diagnose(
    trials: Trials, device: str, keep: Callable[[Report], object] = bool, earlier: Report | None = None
) -> Report:
    """Reproduce the bundle's failure, judge it, and count the records that share it.

    `keep` gets the best report so far after each stage. `earlier` is the bundle's own report, which may have a count.
    """
    needs_every_step = trials.manifest.is_reduced and not trials.has_fresh_model

    def report(attempts: list[Attempt], finding: Finding = _UNJUDGED) -> Report:
        is_found = attempts[-1].result is Result.REPRODUCED
        whole = _reproduced(trials, attempts[-1], finding) if is_found else _unreproduced(trials, attempts)
        return secrets.known().scrub_fields(whole)  # the replay has the user's modules and environment as they are

    def note(attempts: list[Attempt], finding: Finding = _UNJUDGED) -> Report:
        so_far = report(attempts, finding)
        keep(_with_caveats(so_far, [_SO_FAR]))
        return so_far

    modes = modes_for(trials.manifest, device, trials.runner.size)
    attempts = reproduce(trials, modes, note)
    found = attempts[-1]
    if found.result is not Result.REPRODUCED:
        return _with_caveats(report(attempts), _lateness(trials, is_confirmed=False))
    note(attempts)
    case = trace_failure(trials, found, needs_every_step)
    with trials.paused():
        note(attempts, judge(case))
    finding = judge(case)
    note(attempts, finding)
    with suppress(Stopped):
        deeper = None if needs_every_step else _from_older_snapshot(trials, found, finding)
        if deeper:
            further = judge(trace_failure(trials, deeper, needs_every_step))
            if further.trace and not trials.stop:
                found = deeper
                finding = further
                note([found], finding)
        if weighted := _with_weights(trials, modes, found, finding):
            found = weighted
            finding = judge(trace_failure(trials, weighted, needs_every_step))
            note([found], finding)
    lateness = _lateness(trials, finding.conclusion.confirmed)  # a count that runs out of time says so itself
    if finding.suspect and _can_be_counted(finding):
        with suppress(Stopped):
            if finding.suspect.holders:
                finding = replace(finding, table_fields=count.trace_table(finding.suspect))
        finding = replace(finding, count=_count(trials, finding, note([found], finding), earlier))
    return _with_caveats(report([found], finding), lateness)


def _lateness(trials: Trials, is_confirmed: bool | None) -> list[Caveat]:
    return [out_of_time(trials.cut_short)] if trials.cut_short and (trials.stop or not is_confirmed) else []


def _with_caveats(report: Report, more: list[Caveat]) -> Report:
    return replace(report, caveats=[*report.caveats, *more])


def _from_older_snapshot(trials: Trials, found: Attempt, finding: Finding) -> Attempt | None:
    """Reproduce the failure from the oldest snapshot, if its value may have come from the module's state.

    The batch that put it there may precede the latest snapshot.
    """
    failure = found.outcome.failure
    trace = finding.trace
    assert failure is not None
    is_settled = trace is not None and any(hit.holds_the_value for hit in trace.hits)
    if is_settled or not (finding.conclusion.blame in (None, "model", "state") or (trace is not None and trace.state)):
        return None
    oldest = snapshots_before(trials.manifest, trials.step_infos[failure.serial])[0]
    longer = trial_since(trials.manifest, oldest).through(failure.serial)
    if len(longer.steps) <= len(found.trial.steps):
        return None
    again = attempt(trials, replace(found.trial, snapshot=oldest, steps=longer.steps))
    is_better = again.outcome.fails_like(failure) or skipped_steps(found.trial)
    return again if again.result is Result.REPRODUCED and is_better else None


def _with_weights(trials: Trials, modes: list[Mode], found: Attempt, finding: Finding) -> Attempt | None:
    """Reproduce the failure with weights, if a shape-only replay has met it and cannot say whose it is."""
    is_open = finding.conclusion.blame is None or (finding.names_samples and not finding.conclusion.confirmed)
    if not (is_open and found.trial.shape_only and modes[0].shape_only and modes[1:]):
        return None
    if lacks_weights(found.trial.snapshot):
        return None
    last = reproduce(trials, modes[1:], bool)[-1]
    return last if last.result is Result.REPRODUCED else None


def _can_be_counted(finding: Finding) -> bool:
    """Whether the fault lies in records. Their values say nothing of one that a collate function or the loop adds."""
    culprit = finding.culprit
    is_in_records = culprit and (culprit.dataset_indices or finding.conclusion.blame == "mismatch")
    return bool(is_in_records) and not finding.has_found(Discovery.ADDED)


def _count(trials: Trials, finding: Finding, report: Report, earlier: Report | None) -> count.Count | None:
    """Count over the dataset while the crashed process has it, and otherwise over the records in the bundle."""
    suspect = finding.suspect
    culprit = finding.culprit
    assert suspect and culprit
    batch = suspect.batch
    items = suspect.batch.items
    failure = suspect.case.failure
    seconds = min(count.SECONDS, trials.seconds_left)
    if seconds <= 0 or trials.stop or not batch.feed.indices:
        return None
    deadline = time.monotonic() + seconds
    collate = trials.batches.collate(batch.feed.loader)
    # Trials cannot repeat what a loop did to its batch, and where every sample fails they would only be slow.
    has_trials = items is not None and culprit.dataset_indices and (finding.holds_the_value or not batch.feed.changed)
    question = Question(report, seconds, items.is_collate_portable if items and has_trials else None)
    screening = trials.runner.ask_the_run(question)
    dataset_sample = trials.batches.dataset_sample(batch.feed.loader) if screening is None else None
    if dataset_sample:
        screening = in_dataset_sample(dataset_sample, collate, trials.folder, question)
    if screening is None:
        return None if trials.has_fresh_model else count.earlier_count(earlier, report)
    records = Items(screening.items, collate, screening.items.get("indices", []), batch.batch, batch.root)
    trier = count.Trier(suspect, records, deadline) if has_trials else None
    return count.count_records(failure, culprit.dataset_indices or [], screening, trier)


def report_of(trials: Trials, verdict: Verdict, explanation: str | None, failure: Failure) -> Report:
    info = trials.step_infos[failure.serial]
    site = failure.site
    return replace(
        bare_report(trials.folder, trials.manifest, verdict, explanation),
        step=info.step,
        module=site.module,
        op=site.op,
        rule=failure.rule,
        value=failure.value,
        valid=failure.valid,
        problem=f"in its backward pass, {failure.problem}" if site.backward else failure.problem,
        hook=site.hook,
        in_backward=site.backward,
        source=site.source,
        batch=summarise_step(trials.folder / info.file),
    )


def _reproduced(trials: Trials, found: Attempt, finding: Finding) -> Report:
    failure = found.outcome.failure
    trial = found.trial
    assert failure is not None
    report = report_of(trials, "reproduced" if trial.device == "cpu" else "device_only", None, failure)
    report = replace(report, caveats=caveats(trials, found, finding), forward_stack=finding.forward_stack)
    report = with_finding(report, failure, finding)
    if finding.divergence and skipped_steps(trial) and len(trials.manifest.suspects) > 1:
        report = replace(report, step=None)  # with other weights, another step is the first to overflow
    if finding.trace is not None and finding.trace.origin is not None:
        start = finding.trace.origin
        site = start.site
        step = trials.step_infos[start.serial].step
        origin = Origin(site.module, site.forward_op or site.op or "", step, site.source, site.backward, start.given)
        report = replace(report, origin=origin)
    if failure.rule == KERNEL_FAULT:
        replay = command("cudasafe", "replay", report.bundle, "--device", trial.device, "--once")
        sanitizer = Advice(
            "To find the bad access inside the kernel, check that one step:",
            f"PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer {replay}",
        )
        report = replace(report, comparisons=_comparisons(found, failure, finding), advice=[sanitizer])
    return report


def _comparisons(found: Attempt, failure: Failure, finding: Finding) -> list[Comparison]:
    """Set the kernel's operands beside those of its healthy calls, and the accused samples beside the rest."""
    site = failure.site
    healthy = found.outcome.healthy_operands
    culprit = finding.culprit
    places = [(operand, OperandKey(site.op, site.module, operand.name)) for operand in failure.operands]
    pairs = [Comparison(operand, healthy[place]) for operand, place in places if place in healthy]
    rows = finding.suspect.batch.rows if finding.suspect else None
    if rows and culprit and culprit.samples:
        others = others_than(culprit.samples, rows.size)
        if not others:
            return pairs
        for path in culprit.inputs:
            field = rows.layout.field_of(path)
            groups = [[rows.fields(row).get(field) for row in each] for each in (culprit.samples, others)]
            values = [[part.flatten() for part in group if part is not None] for group in groups]
            if all(values):
                pairs.append(Comparison(*(summarise(path, torch.cat(each)) for each in values)))
    return pairs


def _unreproduced(trials: Trials, attempts: list[Attempt]) -> Report:
    best, verdict, explanation = explain(trials, attempts)
    if verdict == "different_failure" and best.outcome.failure:
        report = report_of(trials, verdict, explanation, best.outcome.failure)
    else:
        report = bare_report(trials.folder, trials.manifest, verdict, explanation)
    report = replace(report, caveats=caveats(trials, best, None), advice=advise(trials, attempts, verdict))
    if trials.has_fresh_model:
        return replace(report, leads=[])
    if trials.manifest.cause.device_error_kind is DeviceErrorKind.HARDWARE:
        return report
    if divergence := find_divergence(trials.manifest):
        return replace(report, divergence=divergence, explanation=f"{explanation} {in_words(divergence)}", fix=DIVERGED)
    return report
