"""Put what a bundle says, and then a finding, into a Report."""

from dataclasses import replace
from pathlib import Path

from .._bundle.manifest import Manifest
from .._ops.failure import Failure
from .._ops.summary import draw, summarise_step
from .._report.model import TIME_LIMIT, Caveat, Lead, Verdict
from .._report.report import Report
from .._report.wording import listed
from .advice import advise_fix, model_fix, size_for, why_count_may_be_low
from .conclusion import Names
from .finding import Finding
from .leads import find_leads


def bare_report(folder: Path, manifest: Manifest, verdict: Verdict, explanation: str | None = None) -> Report:
    """Make a report of what is known without a replay."""
    return Report(
        verdict,
        str(folder),
        manifest.cause.headline,
        surfaced_step=manifest.cause.step,
        suspects=[info.step for info in manifest.suspects],
        explanation=explanation,
        device_error=manifest.cause.device_error,
        leads=find_leads(folder, manifest),
        error_code=manifest.cause.error_code,
        batch=summarise_step(folder / manifest.suspects[-1].file) if manifest.suspects else [],
    )


def with_finding(report: Report, failure: Failure, finding: Finding) -> Report:
    """Add a finding to a report. This is the one place where a report gets its blame, its culprit and its fix."""
    count = finding.count
    lead = finding.lead
    doubt = count and why_count_may_be_low(failure, finding)
    return replace(
        report,
        blame=finding.conclusion.blame,
        explanation=finding.conclusion.explanation,
        culprit=finding.culprit,
        fix=advise_fix(failure, finding),
        model_fix=model_fix(failure, finding),
        needed_size=size_for(failure, finding),
        prevalence=count.prevalence if count else None,
        triggers=count.triggers if count and finding.names_samples else [],
        other_values=list(count.other_values) if count else [],
        checked_fields=finding.checked_fields if failure.valid or failure.is_nonfinite else [],
        token=failure.token if finding.holds_the_value else None,
        divergence=finding.divergence,
        chain=lead.chain if lead else [],
        picture=draw(lead.path, lead.mask) if lead and finding.holds_the_value else failure.picture,
        leads=_leads(report, finding),
        caveats=[*report.caveats, Caveat("lower_bound", doubt)] if doubt else report.caveats,
    )


def _leads(report: Report, finding: Finding) -> list[Lead]:
    culprit = finding.culprit
    suspect = finding.suspect
    if culprit and suspect and finding.conclusion.names is Names.SAMPLES:
        drawn = suspect.batch.feed.indices or []
        message = f"The sampler drew dataset indices {listed(drawn)} for this batch."
        return [Lead(culprit.step, suspect.batch.root, None, drawn, message)]
    return [] if finding.names_samples or finding.divergence else report.leads


def out_of_time(doing: str | None) -> Caveat:
    when = f" while {doing}" if doing else ""
    return Caveat(TIME_LIMIT, f"The time limit cut the diagnosis short{when}. Raise `time_limit` (--time-limit).")
