"""One loader's batch in one step, and what is known of it while the checks examine it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch

from .._data.records import READINGS
from .._data.screening import Reread
from .._live.fields import holds
from .._ops.layout import Layout, is_same_batch, leaves_of
from .._ops.provenance import Hit
from .._replay.trial import Outcome, Trial
from .._report.model import Culprit
from .batches import PEERS, LoaderBatch
from .case import Case
from .proof import Proof, Prover
from .samples import Items, Samples, oddness
from .trials import Stopped

UNUSUAL = 0.5  # widths of the healthy range, outside it

_STEPS_SEARCHED_FOR_THE_VALUE = 64
_FEWEST_OF_A_WHOLE_BATCH = 4  # rows. If a smaller batch is all bad, its records could still be skipped


@dataclass(frozen=True)
class Accused:
    """One sample."""

    position: int  # its row in the batch, or where there are no rows its place in the sampler's list
    item: int | None  # its place in the sampler's list, if the row is shown to be that item
    has_row: bool = True


@dataclass(frozen=True)
class Suspect:
    """A batch under examination. The search in `isolate.py` fills in the last three fields.

    Two kinds of evidence meet here. The trace leads back to elements of the batch: those are `reached`, and the ones
    that hold the bad value itself are `holders`. Swaps then single out samples: those are `accused`, out of
    `prover.samples.size`, and `proof` has what the swaps showed. `controls` and `inputs` run trials, once.
    """

    case: Case
    trial: Trial
    batch: LoaderBatch
    reached: list[Hit]  # its elements that the trace reaches
    accused: list[Accused] = field(default_factory=list)
    proof: Proof | None = None  # None if the trace alone accuses them
    prover: Prover | None = None

    @property
    def holders(self) -> list[Hit]:
        """The elements of this batch that hold the bad value itself."""
        return [hit for hit in self.reached if hit.holds_the_value]

    @property
    def hits(self) -> list[Hit]:
        return self.holders or self.reached

    @property
    def is_certain(self) -> bool:
        """Whether the trace alone shows which elements are bad."""
        return bool(self.holders) and all(hit.exact for hit in self.holders)

    @cached_property
    def traced_rows(self) -> list[int] | None:
        """The rows that the trace reaches, or None if the value lies in a field that has no rows."""
        layout = self.batch.layout
        owners = [layout.samples_in(hit.path, hit.mask) if layout else None for hit in self.hits]
        return None if self.holders and None in owners else sorted({row for found in owners for row in found or ()})

    @property
    def are_all_in_the_operand(self) -> bool:
        """Whether each accused sample gave the failing call a bad value. Another might fail only in a later call."""
        return self.is_certain and len(self._rows) == len(self.accused) and self._rows == set(self.traced_rows or ())

    @property
    def has_only_bad_rows(self) -> bool:
        """Whether every row is bad and no batch has passed, so that there is nothing sound to compare with."""
        size = self.batch.layout.size if self.batch.layout else 0
        is_whole = size >= _FEWEST_OF_A_WHOLE_BATCH and len(self.traced_rows or ()) == size
        return is_whole and all(hit.exact for hit in self.hits) and not self.batch.healthy

    def holds_the_value(self, items: Items, item: int) -> bool:
        """Whether that item, by itself, has one of the bad values in the same field."""
        leaves = leaves_of(self.batch.batch)
        fields = items.fields(item)
        for hit in self.holders:
            own = fields.get(hit.path, fields.get(_as_alone(hit.path, self.batch.layout)))
            if own is None:
                continue
            if (~own.isfinite()).any() if hit.nonfinite else holds(own, leaves[hit.path][hit.mask]):
                return True
        return False

    def readings_of(self, items: Items, places: list[int]) -> list[Items]:
        """Return the bundle's readings of the items. If a random dataset needs more, the run reads these again."""
        saved = items.readings
        first = items.items
        is_steady = len(saved) > 1 and all(is_same_batch(saved[1].alone[at], items.alone[at]) for at in places)
        if is_steady or len(saved) >= READINGS or first is None or not items.is_collate_portable:
            return saved
        wanted = [items.indices[at] for at in places] * (READINGS - len(saved))
        again = self.case.trials.runner.ask_the_run(Reread(self.batch.feed.loader, wanted)) or []
        rounds = [dict(zip(places, again[start:], strict=False)) for start in range(0, len(again), len(places) or 1)]
        return [*saved, *(items.with_items([new.get(at, old) for at, old in enumerate(first)]) for new in rounds)]

    @property
    def may_be_a_total(self) -> bool:
        """Whether the bad index is computed from other samples than the accused too."""
        is_index = isinstance(self.case.failure.value, int) and not self.case.failure.is_nonfinite
        return is_index and not self.holders and not self._rows.issuperset(self.traced_rows or ())

    def run(self, batch: object, purpose: str) -> Outcome:
        """Run the trial with this batch in the suspect's place."""
        return self.case.trials.run(self.trial.with_batch(self.batch.info.serial, batch), purpose)

    def prover_for(self, samples: Samples) -> Prover:
        serial = self.batch.info.serial
        return Prover(self.case.trials, self.trial, self.case.failure, serial, samples, self._replacements(samples))

    @cached_property
    def controls(self) -> list[tuple[LoaderBatch, Outcome]]:
        """The outcomes of healthy batches in this one's place, up to the first that fails.

        Batches that hold the same value are tried first.
        """
        nearest = [peer for peer in self.batch.healthy if self._lacks_the_accused(peer)]
        if not self.accused:
            nearest = nearest or self.batch.healthy
        enough = 1 if self.accused and not self.is_ordinary else PEERS
        tried = []
        for peer in dict.fromkeys([*self.healthy_with_the_value, *nearest[:enough]]):
            tried.append((peer, self.run(peer.batch, "running the control")))
            if tried[-1][1].fails_like(self.case.failure):
                break
        return tried

    @property
    def healthy_with_the_value(self) -> list[LoaderBatch]:
        """The nearest two batches that passed with the same value in the same field."""
        found: list[LoaderBatch] = []
        for hit in [hit for hit in self.hits if hit.exact][:1]:
            value = leaves_of(self.batch.batch)[hit.path][hit.element]
            for peer in self.batch.healthy[:_STEPS_SEARCHED_FOR_THE_VALUE]:
                leaf = leaves_of(peer.batch).get(hit.path)
                if len(found) < 2 and leaf is not None and self._lacks_the_accused(peer) and (leaf == value).any():
                    found.append(peer)
        return found

    @property
    def is_the_batchs_doing(self) -> bool:
        return bool(self.accused or self.holders or (self.controls and all(each.passed for _, each in self.controls)))

    @cached_property
    def oddness(self) -> dict[str, float]:
        """How far the accused lie outside the range of the other samples, by field."""
        if self.proof is None or self.prover is None:
            return {}
        return oddness(self.prover.samples, self.proof.samples, self._replacements(self.prover.samples))

    @property
    def rarity(self) -> float:
        return max(self.oddness.values(), default=0)

    @property
    def is_ordinary(self) -> bool:
        """Whether the accused look like the others, in the fields that the trace reaches."""
        reached = {name for hit in self.hits for name in _names_of(hit.path, self.batch.layout)} & self.oddness.keys()
        return not self.holders and max((self.oddness[name] for name in reached or self.oddness), default=0) <= UNUSUAL

    @cached_property
    def inputs(self) -> list[str]:
        """The fields at fault, likeliest first. Where the trace leaves that open, trials replace one at a time."""
        if self.proof is None or self.prover is None:
            return [hit.path for hit in self.hits]
        theirs = [hit for hit in self.hits if self._is_the_accuseds(hit.path, hit.mask)]
        if (self.holders and theirs) or (len(theirs) == 1 and theirs[0].exact):
            return [hit.path for hit in theirs]
        layout = self.batch.layout
        rows = sorted(self._rows)
        odd = self.oddness
        parts = [pair for row in rows if layout for pair in layout.parts(row).items()]
        own = [path for path, part in parts if not isinstance(part, str)]
        fields = list(dict.fromkeys([hit.path for hit in theirs] or own or odd))
        fields.sort(key=lambda path: -odd.get(path, 0) or -odd.get(_as_alone(path, layout), 0))
        with suppress(Stopped):
            if len(fields) > 1 and self.batch.rows and set(fields) <= set(own):
                prover = self.prover if self.prover.samples is self.batch.rows else self.prover_for(self.batch.rows)
                if curing := prover.curing_fields(rows, fields):
                    return curing
        return [path for path in fields if theirs or len(fields) == 1 or odd.get(path, 0) > UNUSUAL]

    def lead_in(self, inputs: list[str]) -> Hit | None:
        """Choose the hit that the report shows. Its chain must not begin in a sample that is not accused."""
        for hit in self.hits:
            starts = list(hit.candidates or [hit])
            if self.proof is not None:
                starts = [each for each in starts if inputs[:1] == [hit.path] and self._starts_in_the_accused(each)]
            if len(starts) > 1:
                unusual = [each for each in starts if self._starts_at_an_unusual_value(each)]
                return unusual[0] if len(unusual) == 1 else hit
            if starts:
                return starts[0]
        return None

    def _starts_in_the_accused(self, hit: Hit) -> bool:
        start = torch.zeros_like(hit.mask)
        start[hit.element] = True
        return self._is_the_accuseds(hit.path, start)

    def _starts_at_an_unusual_value(self, hit: Hit) -> bool:
        """Whether it lies outside the healthy values of its column, since x and y may have different ranges."""
        leaf = leaves_of(self.batch.batch)[hit.path]
        if leaf.is_complex():
            return False
        column = (..., hit.element[-1]) if leaf.dim() > 1 else (...,)
        healthy = [leaf[column][~hit.mask[column]]]
        for peer in self.batch.healthy[:PEERS]:
            if (other := leaves_of(peer.batch).get(hit.path)) is not None:
                healthy.append(other[column] if other.shape[-1:] == leaf.shape[-1:] else other)
        values = torch.cat([each.double().flatten() for each in healthy])
        values = values[values.isfinite()]
        return len(values) > 0 and not values.min() <= leaf[hit.element].double() <= values.max()

    def as_culprit(self, inputs: list[str]) -> Culprit:
        batch = self.batch
        layout = self.batch.layout
        items = [each.item for each in self.accused if each.item is not None]
        if not batch.feed.indices or len(items) < len(self.accused):
            items = []
        labels = [
            layout.labels(each.position, inputs, not items) if layout and each.has_row else {} for each in self.accused
        ]
        indices = [(batch.feed.indices or [])[item] for item in items]
        samples = [each.position for each in self.accused]
        records = list(map(batch.record_of, items))
        return Culprit(batch.info.step, inputs, samples or None, indices or None, None, labels, records)

    @property
    def _rows(self) -> set[int]:
        return {each.position for each in self.accused if each.has_row}

    def _is_the_accuseds(self, path: str, mask: torch.Tensor) -> bool:
        owners = self.batch.layout.samples_in(path, mask) if self.batch.layout and self._rows else None
        if owners is None:
            return self.prover is not None and isinstance(self.prover.samples, Items)
        return bool(owners & self._rows)

    def _lacks_the_accused(self, peer: LoaderBatch) -> bool:
        """Whether a healthy batch lacks the accused records. One of an earlier epoch that has them shows nothing."""
        drawn = self.batch.feed.indices or []
        places = [each.item for each in self.accused]
        theirs = (
            {drawn[place] for place in places if place is not None} if places and None not in places else set(drawn)
        )
        return theirs.isdisjoint(peer.feed.indices or ())

    def _replacements(self, samples: Samples) -> list[Samples]:
        peers = (peer.items if isinstance(samples, Items) else peer.rows for peer in self.batch.healthy[:PEERS])
        return [peer for peer in peers if peer is not None]


def _as_alone(path: str, layout: Layout | None) -> str:
    return path if layout is None else layout.field_of(path).replace("[*]", "[0]")


def _names_of(path: str, layout: Layout | None) -> set[str]:
    """Return the names under which a sample's fields may hold that tensor of the batch."""
    return {path, _as_alone(path, layout), layout.field_of(path) if layout else path}
