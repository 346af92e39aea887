"""What the judge answers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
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
    table_fields: list[BatchField] = field(default_factory=list)  # those that were seen to index the failing table
    has_seen_a_whole_step: bool = True  # if not, a later call may index that table with another field

    @cached_property
    def batches(self) -> list[dict[str, Tensor]]:
        """The tensors of the failing batch by their paths, and then those of some healthy batches."""
        if self.suspect is None:
            return self.read_batches()
        batch = self.suspect.batch
        return [leaves_of(each.batch) for each in (batch, *batch.healthy[:HEALTHY_STEPS])]

    @property
    def failing_batch(self) -> dict[str, Tensor]:
        """The first of `batches`. A suspect has it at hand, and need not load the healthy ones."""
        return leaves_of(self.suspect.batch.batch) if self.suspect else next(iter(self.batches), {})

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
        return self.lead is not None and self.lead.holds_the_value

    @property
    def checked_fields(self) -> list[BatchField]:
        """The fields in which a count or a scan can look for such values. A computed value has none."""
        if self.lead is None or not self.lead.holds_the_value:
            return []
        layout = self.suspect and self.suspect.batch.layout
        path = layout.field_of(self.lead.path) if layout else self.lead.path
        return self.table_fields if any(each.path == path for each in self.table_fields) else [BatchField(path)]

    @property
    def may_have_more_fields(self) -> bool:
        """Whether integers of the batch that are not checked may index the failing table too."""
        fields = self.checked_fields
        if any(each.is_slice for each in fields):
            return True
        if not (fields and self.lead and self.lead.copied) or (self.table_fields and self.has_seen_a_whole_step):
            return False
        whole = {each.path for each in fields if each.columns is None}
        others = [tensor for path, tensor in self.failing_batch.items() if path not in whole]
        return any(tensor.dtype in (torch.int64, torch.int32) for tensor in others)

    def has_found(self, cause: Discovery) -> bool:
        return any(result.cause is cause for result in self.results)

    def with_results(self, results: list[CheckResult]) -> "Finding":
        return replace(self, results=[*self.results, *results])
