"""What it costs when a bundle has lost a file that a replay can do without."""

from dataclasses import replace

from .._bundle.manifest import census_file, collate_file, items_file
from .._report.wording import listed
from .._trace.failure import Failure
from .batches import LoaderBatch
from .finding import Finding
from .out_of_range import is_near_miss


def unless_evidence_is_lost(finding: Finding, failure: Failure) -> Finding:
    """A sample is not confirmed if a lost file might have cleared it."""
    if not finding.confirmed or finding.batch is None:
        return finding
    lost = [name for name in _might_clear(finding.batch, failure) if finding.batch.has_lost(name)]
    if not lost:
        return finding
    doubt = f"But the bundle has lost {listed(lost)}, which might have shown that the record is sound."
    return replace(finding, confirmed=None, explanation=f"{finding.explanation} {doubt}")


def _might_clear(batch: LoaderBatch, failure: Failure) -> list[str]:
    names = [items_file(batch.record.serial)]  # The dataset may have given another record in this one's place.
    if not batch.feed.default_collate:  # The bad value may be the collate function's.
        names.append(collate_file(batch.feed.loader))
    if is_near_miss(failure):  # Many records may hold such a value, and then the model is at fault.
        names.append(census_file(batch.feed.loader))
    return names
