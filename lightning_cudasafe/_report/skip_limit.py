"""Decide how many records with one fault pass for mistakes in the data, for the count, the advice and recovery.

No experiment on one record tells a typo from a class that the model lacks, so the answer rests on how many there are.
"""

from collections import Counter
from collections.abc import Sequence

from .model import Value

MOST_WITH_ONE_VALUE = 3  # records, if the value is too large
ALWAYS_ALLOWED = 3  # records

_ONE_IN = 10_000
_RULES_OF_SIZE = ("index_out_of_range", "label_out_of_range")


def most_skipped(length: int | None, max_skipped: int | None = None) -> int:
    """Return how many records a job may skip. `length` is the dataset's, and `max_skipped` is the user's own limit."""
    return max(ALWAYS_ALLOWED, (length or 0) // _ONE_IN) if max_skipped is None else max_skipped


def is_too_large(rule: str | None, value: Value | None) -> bool:
    """Whether a larger table or head would take the value."""
    return rule in _RULES_OF_SIZE and isinstance(value, int) and value >= 0


def is_common(rule: str | None, values: Sequence[Value | None], expected: float, length: int | None) -> bool:
    """Whether more records share a fault than a job may skip by default.

    `values` has one for each record that was found, and `expected` is the estimate for the whole dataset.
    """
    alike = Counter(value for value in values if is_too_large(rule, value))
    is_past_the_limit = len(values) > ALWAYS_ALLOWED and expected > most_skipped(length)
    return is_past_the_limit or max(alike.values(), default=0) > MOST_WITH_ONE_VALUE


def disagreement(model_fix: str | None) -> str:
    """Return what a command says when it has listed more records than the limit."""
    fix = model_fix or "Change the model or the step so that it takes these values."
    return f"So many records suggest that the model and the data disagree. {fix}"


def may_be_a_class(records: int, length: int | None, rule: str | None, value: Value | None) -> bool:
    """Whether a list of so many records is past the limit, when only one of their values is known."""
    return records > (MOST_WITH_ONE_VALUE if is_too_large(rule, value) else most_skipped(length))
