"""The result of a check, and the one function that turns such results into blame and `confirmed`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from .._report.model import Blame


class Status(Enum):
    """How a check ended."""

    PASSED = auto()
    FAILED = auto()
    UNKNOWN = auto()  # it could not be made


class Discovery(Enum):
    """Something that a check has found, which calls for advice of its own."""

    TOO_LONG = auto()  # a size of the batch, and not a value
    TOGETHER = auto()  # the samples pass a limit only together
    ADDED = auto()  # the collate function or the loop has made the value
    NOT_GIVEN_AGAIN = auto()  # the dataset gives something else for the same index


@dataclass(frozen=True)
class CheckResult:
    """Each check tests one thing that must hold before a record may be confirmed."""

    status: Status
    reason: str = ""  # a sentence for the report
    blame: Blame | None = None  # where the fault lies instead, if it failed
    fix: str | None = None  # if the check knows better than the usual advice
    cause: Discovery | None = None
    check: str = ""  # its name


PASSED = CheckResult(Status.PASSED)


def passed(reason: str) -> CheckResult:
    return CheckResult(Status.PASSED, reason)


def failed(blame: Blame | None, reason: str, fix: str | None = None, cause: Discovery | None = None) -> CheckResult:
    return CheckResult(Status.FAILED, reason, blame, fix, cause)


def unknown(reason: str) -> CheckResult:
    return CheckResult(Status.UNKNOWN, reason)


class Names(IntEnum):
    """How much a report may name. Each includes those before it."""

    NOBODY = auto()
    BATCH = auto()
    SAMPLES = auto()
    RECORDS = auto()


_NAMED_AFTER_A_FAILURE: dict[Blame | None, Names] = {
    "sample": Names.SAMPLES,
    "batch": Names.BATCH,
    "shape": Names.BATCH,
    "mismatch": Names.BATCH,
}


@dataclass(frozen=True)
class Conclusion:
    """What the checks add up to."""

    blame: Blame | None
    names: Names
    confirmed: bool | None
    explanation: str
    fix: str | None = None


def conclude(results: Sequence[CheckResult], is_common: bool) -> Conclusion:
    """Turn the checks' results into blame, and confirm a record only if every check has passed.

    The last failure decides, because the last checks ask whether the trials for the others can be trusted at all.
    `is_common` says that the count has found the fault in more records than a job may skip.
    """
    failures = [result for result in results if result.status is Status.FAILED]
    explanation = " ".join(dict.fromkeys(result.reason for result in results if result.reason))
    if failures:
        decisive = failures[-1]
        names = _NAMED_AFTER_A_FAILURE.get(decisive.blame, Names.NOBODY)
        # What the other checks said of the samples would accuse them.
        explanation = explanation if names is Names.SAMPLES else decisive.reason
        return Conclusion(decisive.blame, names, None, explanation, decisive.fix)
    is_shape = any(result.cause is Discovery.TOO_LONG for result in results)
    blame: Blame = "shape" if is_shape else "sample"
    if is_common:
        blame = "mismatch"
    is_proved = all(result.status is Status.PASSED for result in results)
    return Conclusion(blame, Names.RECORDS, True if is_proved else None, explanation)
