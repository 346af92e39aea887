"""What the judge answers."""

from dataclasses import dataclass, field

from .._replay.trial import Outcome, Trial
from .._report.model import Blame, Divergence, Prevalence, Source, Trigger
from .._trace.provenance import Hit, Trace
from .batches import LoaderBatch


@dataclass(frozen=True)
class Accused:
    """One sample."""

    position: int  # its row in the batch, or where there are no rows its place in the sampler's list
    item: int | None  # its place in the sampler's list, if the row is shown to be that item
    has_row: bool = True


@dataclass(frozen=True)
class Count:
    """The records that were found to break the same rule."""

    prevalence: Prevalence
    triggers: list[Trigger]
    reach: int | None  # the largest index that a larger table would have to take
    is_many: bool  # the dataset has more than a job may skip, or probably has


@dataclass(frozen=True)
class Finding:
    """Nothing else may name a sample."""

    blame: Blame | None
    explanation: str
    batch: LoaderBatch | None = None  # None when no batch is to blame
    inputs: list[str] = field(default_factory=list)
    accused: list[Accused] = field(default_factory=list)
    confirmed: bool | None = None
    lead: Hit | None = None  # the batch elements to show
    then: tuple[Trial, Outcome] | None = None  # as in Proof
    accomplices: list["Finding"] = field(default_factory=list)  # samples of other steps that the failure needs too
    trace: Trace | None = None
    divergence: Divergence | None = None
    is_collates_doing: bool = False  # or the loop's: no item is seen to hold the bad value
    is_short_batch: bool = False
    forward_stack: list[Source] = field(default_factory=list)
    count: Count | None = None

    @property
    def serial(self) -> int:
        return self.batch.record.serial if self.batch else -1

    @property
    def samples(self) -> list[int]:
        return [each.position for each in self.accused]

    @property
    def dataset_indices(self) -> list[int] | None:
        indices = self.batch.feed.indices if self.batch else None
        known = [indices[each.item] for each in self.accused if indices and each.item is not None]
        return known if known and len(known) == len(self.accused) else None

    @property
    def labels(self) -> list[dict[str, str]]:
        layout = self.batch and self.batch.layout
        return [layout.labels(each.position) if layout and each.has_row else {} for each in self.accused]

    @property
    def holds_the_value(self) -> bool:
        """Whether the batch had the bad value itself, so that neither weights nor draws had a part in it."""
        return self.lead is not None and (self.lead.copied or self.lead.nonfinite)
