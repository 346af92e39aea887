"""How many records a job may skip by itself. Imports no torch.

No experiment on one record tells a typo from a class that the model lacks, so the limit rests on how many there are.
"""

from collections.abc import Sequence

from .._report.model import Value
from .._report.report import Report
from .._report.wording import counted, listed

_ALWAYS_ALLOWED = 3  # records
_ONE_IN = 10_000
_MOST_WITH_ONE_VALUE = 3
_RULES_OF_SIZE = ("index_out_of_range", "label_out_of_range")


def refusal(
    report: Report, *, skipped: Sequence[Value | None], new: int, length: int | None, max_skipped: int | None
) -> str | None:
    """Why the job stops, in words that follow "because", or None if it may skip this crash's records.

    `skipped` has the value at fault for each record that the job already skips, and this crash adds `new` records.
    """
    found = max(new, report.prevalence.records if report.prevalence else 0)
    total = len(skipped) + found
    allowed = max(_ALWAYS_ALLOWED, (length or 0) // _ONE_IN) if max_skipped is None else max_skipped
    with_value = [each for each in report.triggers if each.value == report.value]
    alike = skipped.count(report.value) + max(new, len(with_value))
    is_too_large = report.rule in _RULES_OF_SIZE and isinstance(report.value, int) and report.value >= 0
    if total > allowed:
        reason = f"it would have to skip {counted(total, 'record')}, and its limit is {allowed}"
    elif max_skipped is None and is_too_large and alike > _MOST_WITH_ONE_VALUE:
        reason = f"{alike} records have the same value, {report.value}, which may be one that the model should take"
    else:
        return None
    known = [each.dataset_index for each in report.triggers] or (report.culprit and report.culprit.dataset_indices)
    which = f" The dataset indices are {listed(known)}." if known else ""
    fix = f" {report.fix}" if report.fix else ""
    return f"{reason}.{which}{fix} To skip them all the same, set max_skipped to {total} or more"
