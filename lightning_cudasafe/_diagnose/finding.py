"""What the judge answers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from .._ops.layout import leaves_of
from .._ops.provenance import Hit, Trace
from .._report.model import BatchField, Culprit, Divergence, Source
from .conclusion import CheckResult, Conclusion, Discovery, Names, conclude
from .count import Count
from .suspect import Suspect

HEALTHY_STEPS = 16  # that the advice looks at


@dataclass(frozen=True)
class Finding:
    """The evidence. Blame and the culprit follow from it, so nothing can set them."""

    results: list[CheckResult]
    candidate: Culprit | None = None  # all that would be named if every check passed
    lead: Hit | None = None  # the batch elements to show
    suspect: Suspect | None = None  # the batch that trials have examined
    accomplices: list["Finding"] = field(default_factory=list)  # samples of other steps that the failure needs too
    trace: Trace | None = None
    divergence: Divergence | None = None
    count: Count | None = None
    forward_stack: list[Source] = field(default_factory=list)
    read_batches: Callable[[], list[dict[str, Tensor]]] = list  # gives `batches` if there is no suspect
    table_fields: list[BatchField] = field(default_factory=list)  # all that are known to index the failing table
    may_have_more_fields: bool = False  # no step was seen to its end, and the batch has other integers

    @cached_property
    def batches(self) -> list[dict[str, Tensor]]:
        """The tensors of the failing batch by their paths, and then those of some healthy batches."""
        if self.suspect is None:
            return self.read_batches()
        batch = self.suspect.batch
        return [leaves_of(each.batch) for each in (batch, *batch.healthy[:HEALTHY_STEPS])]

    @cached_property
    def conclusion(self) -> Conclusion:
        return conclude(self.results, self.count is not None and self.count.is_common)

    @property
    def culprit(self) -> Culprit | None:
        names = self.conclusion.names
        candidate = self.candidate
        if candidate is None or names is Names.NOBODY:
            return None
        if names is Names.BATCH:
            return Culprit(candidate.step, candidate.inputs)
        if names is Names.SAMPLES:
            return replace(candidate, dataset_indices=None, records=[])
        return replace(candidate, confirmed=self.conclusion.confirmed)

    @property
    def names_samples(self) -> bool:
        return self.conclusion.names >= Names.SAMPLES

    @property
    def holds_the_value(self) -> bool:
        """Whether the batch had the bad value itself, so that neither weights nor draws had a part in it."""
        return self.lead is not None and (self.lead.copied or self.lead.nonfinite)

    def has_found(self, cause: Discovery) -> bool:
        return any(result.cause is cause for result in self.results)

    def with_results(self, results: list[CheckResult]) -> "Finding":
        return replace(self, results=[*self.results, *results])
