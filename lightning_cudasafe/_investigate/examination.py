"""Examine one loader's batch. A sample is accused only when each link of the chain holds:

1. The replay is the run: every guard has run, and the weights are the run's own wherever they matter.
2. The model is innocent: healthy batches pass in this very place.
3. The sample is guilty wherever it stands.
4. The sample is that record.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from .._capture.records import ANOTHERS, SEVERAL
from .._replay.trial import Outcome, Trial
from .._report.wording import listed, position
from .._trace.failure import Failure
from .._trace.layout import Layout, leaves_of
from .._trace.provenance import Hit, Trace
from .batches import LoaderBatch
from .finding import Accused, Finding
from .ladder import anchors_before
from .out_of_range import OutOfRange
from .prevalence import with_count
from .proof import Proof, Prover, Shown
from .samples import Items, Samples, is_same_batch, oddness
from .trials import Stopped, Trials

UNUSUAL = 0.5  # widths of the healthy range, outside it
_PEERS = 4
_STEPS_SEARCHED_FOR_THE_VALUE = 64
_COLLATE_SEEDS = (0, 1, 2)


class Examination:
    """Owns one batch of one step, and the form in which its samples are exchanged."""

    def __init__(
        self, trials: Trials, trial: Trial, failure: Failure, trace: Trace, batch: LoaderBatch, hits: list[Hit]
    ) -> None:
        self._trials, self._trial, self._failure, self._trace, self._batch = trials, trial, failure, trace, batch
        self._holders = [hit for hit in hits if hit.copied or hit.nonfinite]  # they hold the bad value itself
        self._hits = self._holders or hits
        self._traced = Finding(None, "No sample could be shown to be the cause.", lead=next(iter(self._hits), None))
        if self._holders:
            self._traced = replace(self._traced, blame="batch", batch=batch, inputs=[hit.path for hit in self._holders])

    def find(self, hint: int | None = None, has_accomplices: bool = False) -> Finding:
        """`hint` is a row to try first. `has_accomplices`: the failure needs samples of a few other steps too."""
        self._has_accomplices = has_accomplices
        try:
            items = self._items_if_they_fail()
            finding = self._by_items(items, hint) if items else self._by_rows(hint)
        except Stopped:
            finding = self._by_trace_alone()
        # Last, so that the census's trials cannot take the time that the proof needs.
        return finding if finding.blame == "model" or self._trials.is_paused else self._after_the_census(finding)

    def _after_the_census(self, finding: Finding) -> Finding:
        batch, failure = self._batch, self._failure
        if not (self._hits or finding.accused):
            return finding
        if batch.feed.changed:  # the census is of the values as the dataset has them
            items = batch.items
            if not (items and any(self._has_bad_value(items, item) for item in range(items.size))):
                return finding
        names = {name for hit in self._holders if hit.copied for name in _names_of(hit.path, batch.layout)}
        field = OutOfRange(batch, names, failure, failure.size) if names and failure.size else None
        return with_count(finding, self._trials, batch, failure, field, self._run)

    def _items_if_they_fail(self) -> Items | None:
        """Torch's own rows are the items as the run had them, which is better than a second reading."""
        items = None if self._batch.feed.default_collate else self._batch.items
        for seed in _COLLATE_SEEDS if items else ():
            assert items is not None
            before, items.seed = items.with_seats({}), seed
            if (batch := items.with_seats({})) is None or (seed and is_same_batch(batch, before)):
                break
            if is_same_batch(batch, self._batch.batch):
                return items
            if self._batch.feed.changed:  # without the loop's work on them, sound items may fail too
                break
            if self._run(batch, "collating the items again").repeats(self._failure):
                return items
        return None

    def _by_items(self, items: Items, hint: int | None) -> Finding:
        prover, matcher = self._prover(items), self._batch.matcher
        suspected = [item for item in range(items.size) if self._has_bad_value(items, item)]
        if not suspected and matcher:
            rows = self._suspected_rows() if hint is None else [hint]
            suspected = [item for item in range(items.size) if matcher.row_of(item) in (rows or ())]
        proof = prover.prove(suspected, certain=False)
        if proof.shown is not Shown.SAMPLES:
            return self._without_samples(proof)
        if not is_same_batch(items.with_seats({}), self._batch.batch):
            again = items.as_read_again()
            if not (again and prover.fails_among_donors({item: (again, item) for item in proof.samples})):
                return self._by_rows(hint)  # that reading may have been unlucky, and the run's in another item
        found = [
            Accused(matcher.row_of(item) if matcher else item, item, matcher is not None) for item in proof.samples
        ]
        finding = self._checked(items, prover, proof, sorted(found, key=lambda each: each.position))
        holders = [item for item in proof.samples if self._has_bad_value(items, item) or not items.fields(item)]
        if not (finding.confirmed and self._holders and not holders):
            return finding
        explanation = f"{finding.explanation} But the value is the collate function's, so the record may be sound."
        return replace(finding, is_collates_doing=True, confirmed=None, explanation=explanation)

    def _by_rows(self, hint: int | None) -> Finding:
        rows, suspected = self._batch.rows, self._suspected_rows() if hint is None else [hint]
        if rows is None or (self._holders and suspected is None):
            unknown = "Which elements of this batch belong to which sample is not known."
            return self._by_whole_batch(replace(self._traced, explanation=unknown), unknown)
        if self._is_certain and not self._batch.healthy and _is_most(suspected or [], rows.size):
            return self._models_fault(len(suspected or []), rows.size)
        prover = self._prover(rows)
        proof = prover.prove(suspected or [], certain=self._is_certain)
        if proof.shown is Shown.SAMPLES:
            accused = [Accused(row, self._batch.item_in(row)) for row in proof.samples]
            return self._unless_the_loops_doing(self._checked(rows, prover, proof, accused))
        if proof.shown is Shown.NOTHING and self._is_certain:
            return self._healthy_batch_that_fails([], is_ordinary=False) or self._by_trace_alone()
        return self._without_samples(proof)

    def _unless_the_loops_doing(self, finding: Finding) -> Finding:
        """In a batch that the loop has worked on, the dataset must give the same values."""
        matcher, items = self._batch.matcher, self._batch.items

        def is_own(each: Accused) -> bool:
            if not (matcher and items) or each.item is None:
                return False
            return self._has_bad_value(items, each.item) or matcher.is_whole(each.position, each.item, finding.inputs)

        if not (self._batch.feed.changed and finding.confirmed) or all(map(is_own, finding.accused)):
            return finding
        doubt = "But the batch was changed after the DataLoader gave it, so the record may be sound."
        return replace(finding, is_collates_doing=True, confirmed=None, explanation=f"{finding.explanation} {doubt}")

    def _by_trace_alone(self) -> Finding:
        """Only torch's own rows: another collate function may have put one item's value into another's row."""
        rows, batch = self._suspected_rows(), self._batch
        if not (self._is_certain and rows and batch.layout and batch.feed.default_collate):
            return self._traced
        if _is_most(rows, batch.layout.size) or next(iter(self._seen_before()), None):
            return self._traced
        explanation = "Traced element by element. No trial could confirm or refute it."
        accused = [self._if_its_own(Accused(row, batch.item_in(row))) for row in rows]
        return replace(self._traced, blame="sample", accused=accused, explanation=explanation)

    def _without_samples(self, proof: Proof) -> Finding:
        if proof.shown is not Shown.BATCH:
            return self._by_whole_batch(
                self._traced, "A healthy batch passes in this step's place, but no sample could be singled out."
            )
        return self._batchs_fault("Healthy samples cure the step, but no one or two samples are the cause.")

    def _checked(self, samples: Samples, prover: Prover, proof: Proof, accused: list[Accused]) -> Finding:
        batch, accused = self._batch, list(map(self._if_its_own, accused))
        if not batch.healthy and _is_most(proof.samples, samples.size):
            return self._models_fault(len(proof.samples), samples.size)
        odd = oddness(samples, proof.samples, self._donors(samples))
        reached = {name for hit in self._hits for name in _names_of(hit.path, batch.layout)} & odd.keys() or odd
        is_ordinary = not self._holders and max((odd[name] for name in reached), default=0) <= UNUSUAL
        if (models := self._healthy_batch_that_fails(accused, is_ordinary)) is not None:
            return models
        if not (self._holders or proof.fails_anywhere):
            return self._batchs_fault(
                "The step fails only with these samples together and in this order. None is accused."
            )
        if is_ordinary and not self._has_accomplices and (earlier := self._passes_earlier()) is not None:
            return earlier
        inputs, lead = self._inputs(samples, prover, proof, accused, odd)
        noun = "sample" if len(accused) == 1 else "samples"
        then = "the step passes" if batch.record.serial == self._failure.serial else "the later step passes"
        then = "the step gets past this op, though it then fails in another way" if proof.then else then
        control = "; with the others replaced, it still fails" if len(accused) < samples.size else ""
        explanation = f"With {noun} {listed([each.position for each in accused])} replaced, {then}{control}."
        if batch.feed.indices and not batch.feed.changed and any(each.item is None for each in accused):
            drawn = listed(batch.feed.indices)
            explanation += f" Which record that is could not be shown. The sampler drew dataset indices {drawn}."
        return Finding("sample", explanation, batch, inputs, accused, True, lead, proof.then)

    def _if_its_own(self, accused: Accused) -> Accused:
        """A dataset may give another record for one that does not load, or mix others in, with their labels."""
        if (item := accused.item) is None or (items := self._batch.items) is None:
            return accused
        source, fields, layout = self._batch.source_of(item), items.fields(item), self._batch.layout
        own = [fields[name] for hit in self._holders for name in _names_of(hit.path, layout) if name in fields]
        is_label = any(each.numel() == 1 and not each.is_floating_point() for each in own)
        is_gone = own and self._batch.feed.default_collate and not self._has_bad_value(items, item)
        is_anothers = source == ANOTHERS or (is_gone and (is_label or source == SEVERAL))
        return replace(accused, item=None) if is_anothers else accused

    def _healthy_batch_that_fails(self, accused: list[Accused], is_ordinary: bool) -> Finding | None:
        """Those with the same value are tried first. One that holds the accused record itself shows nothing."""
        drawn, places = self._batch.feed.indices or [], [each.item for each in accused]
        theirs = (
            {drawn[place] for place in places if place is not None} if places and None not in places else set(drawn)
        )
        alike, nearest = self._seen_before(theirs), [peer for peer in self._batch.healthy if _lacks(peer, theirs)]
        for peer in dict.fromkeys([*alike, *nearest[: _PEERS if is_ordinary else 1]]):
            if self._run(peer.batch, "running the control").fails_like(self._failure):
                return self._models_fault_shown_by(peer)
        return None

    def _seen_before(self, apart_from: set[int] | None = None) -> list[LoaderBatch]:
        """Healthy batches with the same value in the same field."""
        found: list[LoaderBatch] = []
        theirs = set(self._batch.feed.indices or ()) if apart_from is None else apart_from
        for hit in [hit for hit in self._hits if hit.exact][:1]:
            value = leaves_of(self._batch.batch)[hit.path][hit.element]
            for peer in self._batch.healthy[:_STEPS_SEARCHED_FOR_THE_VALUE]:
                leaf = leaves_of(peer.batch).get(hit.path)
                if len(found) < 2 and leaf is not None and _lacks(peer, theirs) and (leaf == value).any():
                    found.append(peer)
        return found

    def _passes_earlier(self) -> Finding | None:
        """When the module drifts or fills up, some ordinary sample has to be the first to fail."""
        record = self._batch.record
        oldest = anchors_before(self._trials.manifest, record)[0]
        if record.serial != self._failure.serial or self._failure.site.hook or oldest.serial >= record.serial:
            return None
        if not self._trials.run(replace(self._trial, anchor=oldest, steps=[record]), "trying earlier weights").passed:
            return None
        explanation = (
            f"The model is at fault, not a sample: this batch is ordinary, and passes with the module as it was at "
            f"{position(oldest.step)}."
        )
        return Finding("model", explanation + self._from_state())

    def _inputs(
        self, samples: Samples, prover: Prover, proof: Proof, accused: list[Accused], odd: dict[str, float]
    ) -> tuple[list[str], Hit | None]:
        """The fields at fault, and the hit to show."""
        layout, rows = self._batch.layout, {each.position for each in accused if each.has_row}

        def is_theirs(path: str, mask: torch.Tensor) -> bool:
            owners = layout.samples_in(path, mask) if layout and rows else None
            return isinstance(samples, Items) if owners is None else bool(owners & rows)

        theirs = [hit for hit in self._hits if is_theirs(hit.path, hit.mask)]
        inputs = [hit.path for hit in theirs]
        if not (self._holders and theirs) and not (len(theirs) == 1 and theirs[0].exact):
            own = [
                path
                for row in sorted(rows)
                if layout
                for path, part in layout.parts(row).items()
                if not isinstance(part, str)
            ]
            fields = list(dict.fromkeys(inputs or own or odd))
            fields.sort(key=lambda path: -odd.get(path, 0) or -odd.get(_as_alone(path, layout), 0))
            inputs = inputs and fields
            with suppress(Stopped):
                if len(fields) > 1 and self._batch.rows and set(fields) <= set(own):
                    by_field = prover if samples is self._batch.rows else self._prover(self._batch.rows)
                    inputs = by_field.curing_fields(sorted(rows), fields) or inputs
            inputs = inputs or [path for path in fields if len(fields) == 1 or odd.get(path, 0) > UNUSUAL]
        shown = [hit for hit in theirs if inputs and hit.path == inputs[0] and is_theirs(hit.path, _start_of(hit))]
        return inputs, next(iter(shown), None)

    def _by_whole_batch(self, unknown: Finding, explanation: str) -> Finding:
        """Swapping samples leaves shapes and shared fields as they are, so it cannot clear the batch."""
        batch = self._batch
        peers = [peer for peer in batch.healthy if _lacks(peer, set(batch.feed.indices or ()))] or batch.healthy
        if not peers:
            if self._holders or batch.rows is None:
                return unknown
            return replace(
                unknown, explanation="The step fails whichever of its samples it is given, so no sample is accused."
            )
        for peer in peers[:_PEERS]:
            outcome = self._run(peer.batch, "swapping in a healthy batch")
            if outcome.fails_like(self._failure):  # in a hook, that may be the doing of any earlier step
                return (
                    unknown
                    if self._failure.site.hook and len(self._trial.steps) > 1
                    else self._models_fault_shown_by(peer)
                )
            if not outcome.passed:
                return unknown
        is_short = (batch.feed.size or 0) < min(peer.feed.size or 0 for peer in peers[:_PEERS])
        return replace(self._batchs_fault(explanation), is_short_batch=is_short and not self._holders)

    def _batchs_fault(self, explanation: str) -> Finding:
        inputs = [hit.path for hit in self._hits]
        return replace(self._traced, blame="batch", batch=self._batch, inputs=inputs, explanation=explanation)

    def _models_fault(self, count: int, size: int) -> Finding:
        explanation = (
            f"{count} of {size} samples break the rule, and no batch of this loader has passed: "
            "the model does not fit the data, and no one sample is at fault."
        )
        return Finding("model", explanation, lead=self._traced.lead)

    def _models_fault_shown_by(self, peer: LoaderBatch) -> Finding:
        explanation = (
            f"The model is at fault, not a sample: a healthy batch ({position(peer.record.step)}) fails here too."
        )
        return Finding("model", explanation + self._from_state())

    def _from_state(self) -> str:
        return f" The value comes from {listed(self._trace.state, 3)}." if self._trace.state else ""

    @property
    def _is_certain(self) -> bool:
        return bool(self._holders) and all(hit.exact for hit in self._holders)

    def _suspected_rows(self) -> list[int] | None:
        """None if the value lies in a field that has no rows."""
        layout = self._batch.layout
        owners = [layout.samples_in(hit.path, hit.mask) if layout else None for hit in self._hits]
        return None if self._holders and None in owners else sorted({row for found in owners for row in found or ()})

    def _has_bad_value(self, items: Items, item: int) -> bool:
        leaves, fields = leaves_of(self._batch.batch), items.fields(item)
        for hit in self._holders:
            own = fields.get(hit.path, fields.get(_as_alone(hit.path, self._batch.layout)))
            if own is not None and (~own.isfinite() if hit.nonfinite else own == leaves[hit.path][hit.element]).any():
                return True
        return False

    def _donors(self, samples: Samples) -> list[Samples]:
        peers = (peer.items if isinstance(samples, Items) else peer.rows for peer in self._batch.healthy[:_PEERS])
        return [peer for peer in peers if peer is not None]

    def _prover(self, samples: Samples) -> Prover:
        serial = self._batch.record.serial
        return Prover(self._trials, self._trial, self._failure, serial, samples, self._donors(samples))

    def _run(self, batch: object, purpose: str, share_of_time: float = 1) -> Outcome:
        batches = {**self._trial.batches, self._batch.record.serial: batch}
        return self._trials.run(replace(self._trial, batches=batches), purpose, share_of_time)


def _is_most(samples: Sequence[int], size: int) -> bool:
    return len(samples) > max(size / 2, 2)


def _lacks(batch: LoaderBatch, indices: set[int]) -> bool:
    return indices.isdisjoint(batch.feed.indices or ())


def _as_alone(path: str, layout: Layout | None) -> str:
    return path if layout is None else layout.field_of(path).replace("[*]", "[0]")


def _names_of(path: str, layout: Layout | None) -> set[str]:
    """What a sample's fields may call that leaf of the batch."""
    return {path, _as_alone(path, layout), layout.field_of(path) if layout else path}


def _start_of(hit: Hit) -> torch.Tensor:
    """The element that its chain begins with may be a bystander's."""
    mask = hit.mask.new_zeros(hit.mask.shape)
    mask[hit.element] = True
    return mask
