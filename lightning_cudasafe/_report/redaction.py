"""A report that can be shown to people who may not see the data."""

import re
from dataclasses import replace
from pathlib import PurePath

from .report import Report


def redacted(report: Report) -> Report:
    """Keeps code, shapes and positions. Drops values, ids, and any free text that could quote them."""
    culprit = report.culprit and replace(report.culprit, dataset_indices=None, labels=[], records=[])
    quotes_value = report.fix is not None and re.search(r"\d", report.fix) is not None and report.value is not None
    return replace(
        report,
        bundle=PurePath(report.bundle).name,
        error=report.error.partition(":")[0],
        value=None,
        problem=report.problem and "(values left out)",
        fix=None if quotes_value else report.fix,
        explanation=None
        if report.verdict in ("replay_failed", "witnessed") or "dataset ind" in str(report.explanation)
        else report.explanation,
        culprit=culprit,
        chain=[replace(link, value=None) for link in report.chain],
        comparisons=[],
        batch=[replace(summary, low=None, high=None) for summary in report.batch],
        advice=[],
        token=None,
        triggers=[],
        model_fix=None,
        leads=[],
    )
