"""From a bundle to a report: reproduce the failure, trace it, find who is to blame."""

from contextlib import suppress
from dataclasses import replace

from .._bundle.deaths import Death
from .._bundle.manifest import Cause
from .._diagnose.failure import KERNEL_FAULT, Failure
from .._diagnose.picture import draw
from .._diagnose.provenance import Trace
from .._diagnose.summary import summarise, summarise_step
from .._replay.trial import BUSY, FULL, NO_DEVICE
from .._report.model import Advice, Comparison, Culprit, Origin, Picture, Report
from .._report.wording import command, position
from .bench import Bench, OutOfTime
from .blame import Finding, Inquiry
from .caveats import caveats
from .ladder import Attempt, anchors_before, attempt, climb, roll_from
from .launch import bare_report, failed_report


def diagnose(bench: Bench, device: str) -> Report:
    attempts = climb(bench, device)
    if attempts[-1].result != "reproduced":
        return _unreproduced(bench, attempts)
    found = attempts[-1]
    trace, finding = _inquire(bench, found)
    with suppress(OutOfTime):
        if (deeper := _from_older_anchor(bench, found, trace, finding)) is not None:
            found, (trace, finding) = deeper, _inquire(bench, deeper)
    return _reproduced(bench, found, trace, finding)


def _inquire(bench: Bench, found: Attempt) -> tuple[Trace | None, Finding]:
    failure, poisoned_at, trace = found.outcome.failure, found.outcome.poisoned_at, None
    assert failure is not None
    essential = {failure.serial}
    if poisoned_at is not None:  # with the steps whose gradients were accumulated into it
        update = bench.records[poisoned_at].step.global_step
        essential |= {r.serial for r in found.trial.steps if r.step.global_step == update and r.serial <= poisoned_at}
    with suppress(OutOfTime):
        traced = bench.run(replace(found.trial, traced=frozenset(essential)), "tracing the value", share_of_time=0.7)
        if traced.failure is not None and traced.failure.is_same(failure) and traced.failure.serial == failure.serial:
            trace = traced.trace
    if trace is None and poisoned_at is not None:  # an experiment would accuse the sample that met the NaN
        return None, Finding("state", f"The module held NaN from {position(bench.records[poisoned_at].step)} on.")
    return trace, Inquiry(bench, found.trial, failure, trace).find()


def _from_older_anchor(bench: Bench, found: Attempt, trace: Trace | None, finding: Finding) -> Attempt | None:
    """When the value came from the module's state, the batch that put it there may precede the anchor."""
    failure = found.outcome.failure
    assert failure is not None
    is_settled = trace is not None and any(hit.copied or hit.nonfinite for hit in trace.hits)
    if is_settled or not (finding.blame in (None, "model", "state") or (trace is not None and trace.state)):
        return None
    oldest = anchors_before(bench.manifest, bench.records[failure.serial])[0]
    longer = roll_from(bench.manifest, oldest).through(failure.serial)
    if len(longer.steps) <= len(found.trial.steps):
        return None
    again = attempt(bench, replace(found.trial, anchor=oldest, steps=longer.steps))
    same = again.outcome.failure is not None and again.outcome.failure.is_same(failure)
    return again if again.result == "reproduced" and same else None


def _with_failure(bench: Bench, report: Report, failure: Failure) -> Report:
    record, site = bench.records[failure.serial], failure.site
    return replace(
        report,
        step=record.step,
        module=site.module,
        op=site.op,
        rule=failure.rule,
        value=failure.value,
        problem=f"in its backward pass, {failure.problem}" if site.backward else failure.problem,
        fix=failure.fix,
        source=site.source,
        batch=summarise_step(bench.stage.folder / record.file),
    )


def _reproduced(bench: Bench, found: Attempt, trace: Trace | None, finding: Finding) -> Report:
    failure, trial = found.outcome.failure, found.trial
    assert failure is not None
    report = bare_report(bench.stage.folder, bench.manifest, "reproduced" if trial.device == "cpu" else "device_only")
    report = replace(
        _with_failure(bench, report, failure),
        blame=finding.blame,
        culprit=_culprit(finding),
        chain=finding.lead.chain if finding.lead else [],
        picture=_picture(failure, finding),
        explanation=finding.explanation,
        caveats=caveats(bench, found, finding),
    )
    if trace is not None and trace.origin is not None:
        site, step = trace.origin.site, bench.records[trace.origin.serial].step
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
    share, samples = finding.share, finding.samples
    if share is None:
        return None
    culprit = Culprit(share.record.step, finding.inputs, samples, confirmed=finding.confirmed)
    if samples is None or share.layout is None:
        return culprit
    indices = None if share.indices is None else [share.indices[sample] for sample in samples]
    return replace(culprit, dataset_indices=indices, labels=[share.layout.labels(sample) for sample in samples])


def _comparisons(found: Attempt, failure: Failure, finding: Finding) -> list[Comparison]:
    """The kernel's operands beside those of its healthy calls, and the accused samples beside the rest."""
    site, healthy = failure.site, found.outcome.healthy_operands
    places = [(operand, (site.op, site.module, operand.name)) for operand in failure.operands]
    pairs = [Comparison(operand, healthy[place]) for operand, place in places if place in healthy]
    layout, samples = finding.share and finding.share.layout, finding.samples
    if layout and samples and (others := [sample for sample in range(layout.size) if sample not in samples]):
        for path in finding.inputs:
            guilty, rest = (summarise(path, layout.values(path, group)) for group in (samples, others))
            pairs.append(Comparison(guilty, rest))
    return pairs


def _unreproduced(bench: Bench, attempts: list[Attempt]) -> Report:
    folder, manifest = bench.stage.folder, bench.manifest
    ran = [each for each in attempts if each.reason != NO_DEVICE] or attempts
    on_device = [each for each in ran if each.trial.device != "cpu" and each.result != "trouble"]
    best = on_device[-1] if on_device else min(ran, key=lambda each: _ORDER.index(each.result))
    best = next(each for each in reversed(ran) if each.result == "passed") if best.result == "passed" else best
    advice = _device_advice(bench, attempts)
    if best.result == "trouble":
        report = failed_report(folder, manifest, best.reason)
    elif best.result == "different":
        assert best.outcome.failure is not None
        explanation = _why_different(bench.manifest.cause)
        report = _with_failure(
            bench, bare_report(folder, manifest, "different_failure", explanation), best.outcome.failure
        )
    else:
        places = (
            "CPU and on the device"
            if on_device and ran[0].trial.device == "cpu"
            else best.trial.device.replace("cpu", "CPU")
        )
        explanation = f"The suspects pass on {places}, so nobody is accused."
        if bench.stage.model is not None:
            explanation = f"With the given model, the suspects pass on {places}."
        elif best.result == "cpu_only":
            explanation = f"Nobody is accused: {best.reason}."
        if trouble := next((each.reason for each in ran if each.result == "trouble"), None):
            explanation += f" Not every replay could run: {trouble}."
        report = bare_report(folder, manifest, "not_reproduced", explanation)
    if bench.stage.model is None and manifest.cause.device_died and manifest.cause.death is Death.OUTSIDE:
        advice = [Advice("No input causes this error. Look for Xid errors in dmesg, and at `nvidia-smi -q -d ECC`.")]
    elif bench.stage.model is None and report.verdict == "not_reproduced":
        advice += _what_else(bench, tried_device=bool(on_device))
    return replace(report, caveats=caveats(bench, best, None), advice=advice)


_ORDER = ("cpu_only", "passed", "different", "trouble")  # the most telling first


def _why_different(cause: Cause) -> str:
    if cause.device_died and cause.death in (Death.STRAY_KERNEL, Death.OUTSIDE):
        return "This failure cannot have given the error that the device died of, so nobody is accused."
    return "This is not the failure that the run had, so nobody is accused."


def _device_advice(bench: Bench, attempts: list[Attempt]) -> list[Advice]:
    last = attempts[-1]
    if last.trial.device == "cpu" or last.result != "trouble":
        return []
    text = {
        NO_DEVICE: "Some faults show only on the device. On a machine that has one, run:",
        BUSY: "The device was busy: it allows one process at a time. Once the training process has exited, run:",
        FULL: "The device had too little free memory. Once the training process has exited, run:",
    }.get(last.reason or "", f"The replay on the device failed ({last.reason}). To try again:")
    device = last.trial.device.partition(":")[0]
    return [Advice(text, command("cudasafe", "replay", str(bench.stage.folder), "--device", device))]


def _what_else(bench: Bench, tried_device: bool) -> list[Advice]:
    cause = bench.manifest.cause
    where = "Callbacks and end-of-epoch hooks are not replayed, so look at what they compute"
    if bench.manifest.setup.compiled and cause.device_died and tried_device:
        generated = "The fault may be in a kernel that torch.compile generated: rerun with TORCHDYNAMO_DISABLE=1 to see"
        return [Advice(f"{generated}."), Advice(f"{where}.")]
    if cause.kind == "abort":
        other = "The process may have died of something else, such as a collective that timed out or a native library"
        return [Advice(f"{other}: see what it printed last."), Advice(f"{where}.")]
    if not (cause.device_died and tried_device):
        return [Advice(f"{where}.")]
    hardware = "A fault that comes and goes may be a race or the hardware: look for Xid errors in dmesg."
    return [Advice(f"{where}, or rerun with CUDA_LAUNCH_BLOCKING=1. {hardware}")]
