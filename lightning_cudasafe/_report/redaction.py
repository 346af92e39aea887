"""A report that can be shown to people who may not see the data."""

from dataclasses import replace
from pathlib import PurePath

from .model import Caveat
from .report import Report


def redacted(report: Report) -> Report:
    """Return a report with its code, shapes and positions, but no values, ids or free text that could quote them."""
    culprit = report.culprit and replace(report.culprit, dataset_indices=None, labels=[], records=[])
    quotes_an_error = report.verdict in ("replay_failed", "witnessed")
    return replace(
        report,
        bundle=PurePath(report.bundle).name,
        error=report.error.partition(":")[0],
        value=None,
        problem=report.problem and "(values left out)",
        fix=report.fix if report.value is None else None,
        explanation=None if quotes_an_error else report.explanation,
        origin=report.origin and replace(report.origin, given=None),
        culprit=culprit,
        chain=[replace(link, value=None) for link in report.chain],
        comparisons=[],
        batch=[replace(summary, low=None, high=None) for summary in report.batch],
        caveats=[_without_error(caveat) for caveat in report.caveats],
        advice=[],
        token=None,
        triggers=[],
        other_values=[],
        model_fix=None,
        needed_size=None,
        leads=[],
    )


def _without_error(caveat: Caveat) -> Caveat:
    """The caveat about a hook quotes the exception that the hook raised, and that may quote the data."""
    return replace(caveat, message="A hook could not run in the replay.") if caveat.code == "hooks" else caveat
