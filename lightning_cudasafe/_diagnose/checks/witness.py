"""Checks of an operand that the witness has shown to be a field of the batch. They need no trial."""

from dataclasses import dataclass

from ..._record.triggers import Triggers
from ..._report.model import Culprit
from ..._report.skip_limit import ALWAYS_ALLOWED
from ..conclusion import PASSED, CheckResult, Discovery, failed, passed, unknown


@dataclass(frozen=True)
class Field:
    """The field, and the samples that hold the bad value in it."""

    candidate: Culprit
    batch_size: int | None
    is_first_batch: bool
    triggers: Triggers | None  # None after an abort


def some_samples_are_sound(field: Field) -> CheckResult:
    """Check that not every sample of the very first batch holds such a value."""
    bad = len(field.candidate.samples or field.candidate.dataset_indices or ())
    if field.is_first_batch and bad > ALWAYS_ALLOWED and bad == field.batch_size:
        return failed("mismatch", "Every sample holds such a value, so none is singled out.")
    return PASSED


def record_holds_it_again(field: Field) -> CheckResult:
    """Check that a record of the batch held the value when it was read again."""
    records = field.triggers and field.triggers.records
    has_rows = bool(field.candidate.samples)
    if records is None:
        return PASSED if has_rows else failed("batch", "Which sample holds the value is not known.")
    if records:
        return passed(f"Read again, the {'record holds' if len(records) == 1 else 'records hold'} the value.")
    reason = "Read again, none of its records holds the value: it may be padding, or drawn at random."
    return failed("sample" if has_rows else "batch", reason, cause=Discovery.NOT_GIVEN_AGAIN)


def trials_agree(field: Field) -> CheckResult:
    """Leave the record unconfirmed, since only trials could show that the other samples pass."""
    return unknown("")


CHECKS = (some_samples_are_sound, record_holds_it_again, trials_agree)
