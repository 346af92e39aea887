"""The one policy of recovery, for every loop: whether a crash is skipped, retried, or ends the job."""

from collections.abc import Collection, Sequence

from .._bundle.manifest import BARE, Manifest
from .._report.model import Value
from .._report.report import Report
from .._report.skip_limit import MOST_WITH_ONE_VALUE, is_too_large, most_skipped
from .._report.wording import counted, listed

MAX_RESTARTS = 10

_MOST_LISTED = 20
_BETWEEN_TRANSIENTS = 1000  # steps; a fault that is back sooner has had its retry
_REASON_BY_BLAME = {
    "model": "the fault is the model's",
    "mismatch": "the model and the data disagree",
    "state": "the fault lies in the model's state",
    "shape": "the fault is a shape's",
    "random_draw": "the fault is a random draw's",
    "batch": "no record of the batch could be singled out",
}


def is_proven(report: Report) -> bool:
    culprit = report.culprit
    return bool(report.blame in ("sample", "mismatch") and culprit and culprit.dataset_indices and culprit.confirmed)


def needs_proof(manifest: Manifest, report: Report) -> bool:
    """Return whether the record must be proved with trial batches, as in a loop that has no step to replay."""
    return manifest.setup.loop == BARE and report.verdict == "witnessed" and not is_proven(report)


def against_skipping(
    report: Report,
    name: str,
    known: Collection[int],
    skipped: Sequence[Value | None],
    length: int | None,
    max_skipped: int | None,
) -> str | None:
    """Return why a proven crash stops the job, or None. `known` are the skipped records of its loader, `name`."""
    indices = (report.culprit and report.culprit.dataset_indices) or []
    new = set(indices).difference(known)
    if not new:
        return f"it makes no progress: {listed(indices)} of {name} failed although skipped"
    return refusal(report, skipped=skipped, new=len(new), length=length, max_skipped=max_skipped)


def against_retrying(manifest: Manifest, report: Report, last_transient: int | None) -> str | None:
    """Return why an unproven crash stops the job, or None. Only a fault that did not reproduce is retried."""
    is_witnessed = report.verdict == "witnessed" and not report.blame and manifest.setup.loop != BARE
    if (report.verdict == "not_reproduced" or is_witnessed) and not report.divergence:
        if last_transient is None or manifest.cause.step.global_step - last_transient >= _BETWEEN_TRANSIENTS:
            return None
        return "it makes no progress: a fault that does not reproduce has come back after its retry"
    if report.blame in ("sample", "mismatch") and report.culprit and report.culprit.samples:
        has_index = report.culprit.dataset_indices
        return "the accusation is not confirmed" if has_index else "no record could be named for the sample"
    blame = report.blame or ("model" if report.divergence else "")
    return _REASON_BY_BLAME.get(blame, "the cause is not known")


def against_restarting(restarts: int, max_restarts: int | None) -> str | None:
    if max_restarts is None or restarts < max_restarts:
        return None
    return f"it has reached the limit of {counted(max_restarts, 'restart')}"


def refusal(
    report: Report, *, skipped: Sequence[Value | None], new: int, length: int | None, max_skipped: int | None
) -> str | None:
    """Return why the job stops, in words that follow "because", or None if it may skip this crash's records.

    `skipped` has the value at fault for each record that the job already skips, and this crash adds `new` records.
    Only records that were seen to fail count, so an estimate never stops a job.
    """
    found = report.prevalence.records if report.prevalence else 0
    total = len(skipped) + max(new, found)
    allowed = most_skipped(length, max_skipped)
    with_value = sum(trigger.value == report.value for trigger in report.triggers)
    alike = skipped.count(report.value) + max(new, with_value)
    is_complete = report.prevalence is not None and report.prevalence.complete
    at_least = "" if is_complete else "at least "
    if total > allowed:
        already = f" ({len(skipped)} skipped so far)" if skipped else ""
        reason = f"it would have to skip {at_least}{counted(total, 'record')}{already}, and its limit is {allowed}"
    elif max_skipped is None and is_too_large(report.rule, report.value) and alike > MOST_WITH_ONE_VALUE:
        reason = f"{at_least}{alike} records give the same value, {report.value}, so the model may be too small for it"
    else:
        return None
    enough = str(total) if is_complete else f"{total} or more"
    sentences = [
        f"{reason}.",
        _known_records(report),
        report.model_fix or "If they are sound, change the model or the step so that it takes them.",
        f"If they are all wrong, set max_skipped (or --max-skipped) to {enough}",
    ]
    return " ".join(filter(None, sentences))


def _known_records(report: Report) -> str | None:
    indices = [trigger.dataset_index for trigger in report.triggers]
    if not indices and report.culprit:
        indices = report.culprit.dataset_indices or []
    if not indices:
        return None
    noun = "index" if len(indices) == 1 else "indices"
    return f"This fault was found at dataset {noun} {listed(indices, _MOST_LISTED)}."
