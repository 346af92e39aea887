"""Whether a job may skip a crash's records by itself. Imports no torch."""

from collections.abc import Sequence

from .._report.model import Value
from .._report.report import Report
from .._report.skip_limit import MOST_WITH_ONE_VALUE, is_too_large, most_skipped
from .._report.wording import counted, listed

_MOST_LISTED = 20


def refusal(
    report: Report, *, skipped: Sequence[Value | None], new: int, length: int | None, max_skipped: int | None
) -> str | None:
    """Why the job stops, in words that follow "because", or None if it may skip this crash's records.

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
