"""From a bundle to a report: reproduce the failure, trace it, find who is to blame."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from .._base import secrets
from .._bundle.deaths import Death
from .._report.model import UNFINISHED, Advice, Caveat, Comparison, Culprit, Origin, Picture, Verdict
from .._report.report import Report
from .._report.wording import command
from .._trace.edits import others_than
from .._trace.failure import KERNEL_FAULT, Failure
from .._trace.summary import draw, summarise, summarise_step
from .advice import DIVERGED, advise_fix, model_fix
from .blame import judge
from .caveats import caveats
from .divergence import find_divergence, in_words
from .effort import lacks_weights
from .finding import Finding
from .ladder import Attempt, Result, Rung, anchors_before, attempt, climb, roll_from, rungs, skipped_steps
from .launch import bare_report, out_of_time
from .trials import Stopped, Trials
from .unreproduced import advise, conclude

_UNJUDGED = Finding(None, "The value has not been traced, so nobody is accused.")
_READ_A_SECRET = Finding(
    None, "The replay read a value that was withheld, so it may have gone another way than the run. Nobody is accused."
)
_SO_FAR = Caveat(UNFINISHED, "The diagnosis was ended before it had finished. Replay the bundle to finish it.")


def diagnose(trials: Trials, device: str, keep: Callable[[Report], object] | None = None) -> Report:
    """`keep` gets the best report so far after each stage."""
    needs_every_step = trials.manifest.is_reduced and not trials.has_fresh_model

    def report(attempts: list[Attempt], finding: Finding = _UNJUDGED) -> Report:
        if trials.withheld:
            finding = _READ_A_SECRET
        is_found = attempts[-1].result is Result.REPRODUCED
        whole = _reproduced(trials, attempts[-1], finding) if is_found else _unreproduced(trials, attempts)
        return secrets.known().scrub_fields(whole)  # the replay has the user's modules and environment as they are

    def note(attempts: list[Attempt], finding: Finding = _UNJUDGED) -> None:
        if keep is not None:
            so_far = report(attempts, finding)
            keep(replace(so_far, caveats=[*so_far.caveats, _SO_FAR]))

    ladder = rungs(trials.manifest, device, trials.processes.size)
    attempts, finding = climb(trials, ladder, note), _UNJUDGED
    if (found := attempts[-1]).result is Result.REPRODUCED:
        note(attempts)
        finding = judge(trials, found.trial, found.outcome, needs_every_step, keep and partial(note, attempts))
        note(attempts, finding)
        with suppress(Stopped):
            deeper = None if needs_every_step else _from_older_anchor(trials, found, finding)
            if deeper and (further := judge(trials, deeper.trial, deeper.outcome)).trace and not trials.stop:
                attempts, finding = [deeper], further
                note(attempts, finding)
            if weighted := _with_weights(trials, ladder, attempts[-1], finding):
                attempts, finding = [weighted], judge(trials, weighted.trial, weighted.outcome, needs_every_step)
    final = report(attempts, finding)
    if trials.cut_short and (trials.stop or not finding.confirmed):
        return replace(final, caveats=[*final.caveats, out_of_time(trials.cut_short)])
    return final


def _from_older_anchor(trials: Trials, found: Attempt, finding: Finding) -> Attempt | None:
    """When the value came from the module's state, the batch that put it there may precede the anchor."""
    failure, trace = found.outcome.failure, finding.trace
    assert failure is not None
    is_settled = trace is not None and any(hit.copied or hit.nonfinite for hit in trace.hits)
    if is_settled or not (finding.blame in (None, "model", "state") or (trace is not None and trace.state)):
        return None
    oldest = anchors_before(trials.manifest, trials.records[failure.serial])[0]
    longer = roll_from(trials.manifest, oldest).through(failure.serial)
    if len(longer.steps) <= len(found.trial.steps):
        return None
    again = attempt(trials, replace(found.trial, anchor=oldest, steps=longer.steps))
    is_better = again.outcome.fails_like(failure) or skipped_steps(found.trial)
    return again if again.result is Result.REPRODUCED and is_better else None


def _with_weights(trials: Trials, ladder: list[Rung], found: Attempt, finding: Finding) -> Attempt | None:
    """When a replay without them has met the fault, and cannot say whose it is."""
    is_open = finding.blame is None or (finding.accused and not finding.confirmed)
    if not (is_open and found.trial.weightless and ladder[0].weightless and ladder[1:]):
        return None
    if lacks_weights(found.trial.anchor):
        return None
    last = climb(trials, ladder[1:], lambda _: None)[-1]
    return last if last.result is Result.REPRODUCED else None


def report_of(trials: Trials, verdict: Verdict, explanation: str | None, failure: Failure) -> Report:
    record, site = trials.records[failure.serial], failure.site
    return replace(
        bare_report(trials.folder, trials.manifest, verdict, explanation),
        step=record.step,
        module=site.module,
        op=site.op,
        rule=failure.rule,
        value=failure.value,
        problem=f"in its backward pass, {failure.problem}" if site.backward else failure.problem,
        hook=site.hook,
        source=site.source,
        batch=summarise_step(trials.folder / record.file),
    )


def _reproduced(trials: Trials, found: Attempt, finding: Finding) -> Report:
    failure, trial, trace = found.outcome.failure, found.trial, finding.trace
    assert failure is not None
    report = replace(
        report_of(trials, "reproduced" if trial.device == "cpu" else "device_only", finding.explanation, failure),
        blame=finding.blame,
        fix=advise_fix(failure, finding),
        model_fix=model_fix(failure, finding),
        prevalence=finding.count.prevalence if finding.count else None,
        triggers=finding.count.triggers if finding.count else [],
        token=failure.token if finding.holds_the_value else None,
        divergence=finding.divergence,
        forward_stack=finding.forward_stack,
        culprit=_culprit(finding),
        chain=finding.lead.chain if finding.lead else [],
        picture=_picture(failure, finding),
        caveats=caveats(trials, found, finding),
    )
    if finding.accused or finding.divergence:
        report = replace(report, leads=[])
    if finding.confirmed and found.is_branch_unchecked and report.culprit:
        report = replace(report, culprit=replace(report.culprit, confirmed=None))
    if finding.divergence and skipped_steps(trial) and len(trials.manifest.suspects) > 1:
        report = replace(report, step=None)  # with other weights, another step is the first to overflow
    if trace is not None and trace.origin is not None:
        site, step = trace.origin.site, trials.records[trace.origin.serial].step
        origin = Origin(site.module, site.forward_op or site.op or "", step, site.source, site.backward)
        report = replace(report, origin=origin)
    if failure.rule == KERNEL_FAULT:
        replay = command("cudasafe", "replay", report.bundle, "--device", trial.device, "--once")
        sanitizer = Advice(
            "To find the bad access inside the kernel, check that one step:",
            f"PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer {replay}",
        )
        report = replace(report, comparisons=_comparisons(found, failure, finding), advice=[sanitizer])
    return report


def _picture(failure: Failure, finding: Finding) -> Picture | None:
    lead = finding.lead
    return draw(lead.path, lead.mask) if lead and (lead.copied or lead.nonfinite) else failure.picture


def _culprit(finding: Finding) -> Culprit | None:
    if (batch := finding.batch) is None:
        return None
    indices = finding.dataset_indices
    records = [batch.record_of(each.item) for each in finding.accused if indices and each.item is not None]
    samples = finding.samples or None
    return Culprit(batch.record.step, finding.inputs, samples, indices, finding.confirmed, finding.labels, records)


def _comparisons(found: Attempt, failure: Failure, finding: Finding) -> list[Comparison]:
    """The kernel's operands beside those of its healthy calls, and the accused samples beside the rest."""
    site, healthy = failure.site, found.outcome.healthy_operands
    places = [(operand, (site.op, site.module, operand.name)) for operand in failure.operands]
    pairs = [Comparison(operand, healthy[place]) for operand, place in places if place in healthy]
    rows = finding.batch.rows if finding.batch and finding.accused else None
    if rows and (others := others_than(finding.samples, rows.size)):
        for path in finding.inputs:
            groups = [
                [rows.fields(row).get(rows.layout.field_of(path)) for row in each] for each in (finding.samples, others)
            ]
            values = [[part.flatten() for part in group if part is not None] for group in groups]
            if all(values):
                pairs.append(Comparison(*(summarise(path, torch.cat(each)) for each in values)))
    return pairs


def _unreproduced(trials: Trials, attempts: list[Attempt]) -> Report:
    best, verdict, explanation = conclude(trials, attempts)
    if verdict == "different_failure" and best.outcome.failure:
        report = report_of(trials, verdict, explanation, best.outcome.failure)
    else:
        report = bare_report(trials.folder, trials.manifest, verdict, explanation)
    report = replace(report, caveats=caveats(trials, best, None), advice=advise(trials, attempts, verdict))
    if trials.has_fresh_model:
        return replace(report, leads=[])
    if trials.manifest.cause.death is not Death.HARDWARE and (divergence := find_divergence(trials.manifest)):
        return replace(report, divergence=divergence, explanation=f"{explanation} {in_words(divergence)}", fix=DIVERGED)
    return report
