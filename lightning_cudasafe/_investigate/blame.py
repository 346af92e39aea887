"""Decide who is to blame for a reproduced failure: samples, a shape, a draw, the model, or nobody that we can name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from .._bundle.containers import is_within
from .._diagnose.edits import others_than
from .._diagnose.failure import Failure
from .._diagnose.layout import Layout
from .._diagnose.provenance import Hit, Trace
from .._replay.trial import Trial
from .._report.model import Blame
from .._report.wording import listed
from .bench import Bench, OutOfTime, Share
from .ladder import needs_draw
from .proof import Proof, Prover
from .shape import find_too_long

_OUTLIER = 10  # times the spread of the other samples
_STEPS_SEARCHED_FOR_OUTLIERS = 64
_MOST_OUTLIERS = 4


@dataclass(frozen=True)
class Finding:
    blame: Blame | None
    explanation: str
    share: Share | None = None  # None when no batch is to blame
    inputs: list[str] = field(default_factory=list)
    samples: list[int] | None = None
    confirmed: bool | None = None
    lead: Hit | None = None  # the batch elements to show


class Inquiry:
    def __init__(self, bench: Bench, trial: Trial, failure: Failure, trace: Trace | None) -> None:
        self._bench, self._trial, self._failure = bench, trial, failure
        self._trace = trace or Trace([], None, [], False, False)

    def find(self) -> Finding:
        trace = self._trace
        if trace.poisoned:
            return Finding("state", f"{listed(trace.state, 3)} held NaN before the steps that could be traced.")
        with suppress(OutOfTime):
            if self._is_chance():
                return Finding(
                    "random_draw", "A random draw is at fault, not the batch: with other seeds the step passes."
                )
            if not trace.hits and (found := self._too_long()) is not None:
                return found
        findings = []
        for serial in self._candidate_steps():
            for share in self._shares(serial):
                findings.append(self._unless_weights_overflow(self._examine(share, self._hits(share))))
                if findings[-1].share is not None:
                    break
        if accusing := [finding for finding in findings if finding.share is not None]:
            # If samples of two steps fail only together, the one that is unlike the rest of the data is named.
            return max(accusing, key=lambda finding: (bool(finding.samples), len(accusing) > 1 and _rarity(finding)))
        with suppress(OutOfTime):
            if (found := self._earlier_outlier()) is not None:
                return found
        return next((finding for finding in findings if finding.blame), findings[0])

    def _is_chance(self) -> bool:
        """A bad value that lies in the batch is the batch's, even if a draw decides whether it is picked."""
        hits = self._trace.hits
        if any(hit.copied or hit.nonfinite for hit in hits) or (hits and not self._trace.random):
            return False
        # With no hits it may be Python's or NumPy's draw, which the tape does not show.
        return needs_draw(self._bench, self._trial)

    def _unless_weights_overflow(self, finding: Finding) -> Finding:
        """When weights diverge, some ordinary sample has to be the first to overflow."""
        origin, layout = self._trace.origin, finding.share and finding.share.layout
        if origin is None or not origin.is_overflow or finding.share is None:
            return finding
        samples = finding.samples
        if (
            layout
            and samples
            and (layout.size == 1 or any(_oddness(layout, path, samples) > 1 for path in layout.fields_of(samples)))
        ):
            return finding
        return Finding("model", "The step overflows on ordinary samples, so the weights have probably diverged.")

    def _candidate_steps(self) -> list[int]:
        """A sample that merely meets what an earlier one left behind is innocent, though replacing it is a cure."""
        trace = self._trace
        nonfinite = [hit.serial for hit in trace.hits if hit.nonfinite]
        if nonfinite:
            return [min(nonfinite)]
        if trace.origin is not None:
            return [trace.origin.serial]
        copied = [hit.serial for hit in trace.hits if hit.copied]
        reached = [hit.serial for hit in trace.hits if hit.exact or hit.serial == self._failure.serial]
        return list(dict.fromkeys(copied[:1] or reached or [self._failure.serial]))[:3]

    def _shares(self, serial: int) -> list[Share]:
        return sorted(self._bench.shares(serial, self._failure.serial), key=lambda share: not self._hits(share))

    def _hits(self, share: Share) -> list[Hit]:
        hits = [h for h in self._trace.hits if h.serial == share.record.serial and is_within(h.path, share.root)]
        return sorted(hits, key=lambda hit: (not hit.nonfinite, not hit.copied, not hit.exact))

    def _examine(self, share: Share, hits: list[Hit]) -> Finding:
        layout = share.layout
        holders = [hit for hit in hits if hit.copied or hit.nonfinite]  # they hold the bad value itself
        leads = holders or hits
        owners = [layout.samples_in(hit.path, hit.mask) if layout else None for hit in leads]
        suspected = sorted({sample for found in owners for sample in found or ()})
        traced = Finding(None, "No sample could be shown to be the cause.", lead=leads[0] if leads else None)
        if holders:
            traced = replace(traced, blame="batch", share=share, inputs=[hit.path for hit in holders])
        if layout is None and not holders:
            return self._by_whole_batch(share, traced, leads)
        if layout is None or (holders and None in owners):
            return replace(traced, explanation="Which elements of this batch belong to which sample is not known.")
        certain = bool(holders) and all(hit.exact for hit in holders)
        if certain and not share.healthy and _is_most(suspected, layout):
            return _models_fault(suspected, layout, traced.lead)
        prover = Prover(self._bench, self._trial, self._failure, share, layout)
        try:
            proof = prover.prove(suspected, certain=certain)
        except OutOfTime:
            proof = Proof("unknown")
        if proof.result == "confirmed":
            if not proof.has_healthy_batch and _is_most(proof.samples, layout):
                return _models_fault(proof.samples, layout, traced.lead)
            return self._confirmed(share, layout, prover, list(proof.samples), leads)
        if proof.result == "batch":
            explanation = "Healthy samples cure the step, but no one or two samples are the cause."
            return replace(traced, blame="batch", share=share, inputs=[h.path for h in leads], explanation=explanation)
        if not holders:
            return self._by_whole_batch(share, traced, leads)
        if certain and proof.result == "unknown":
            explanation = "Traced element by element. No trial could confirm or refute it."
            return replace(traced, blame="sample", samples=suspected, explanation=explanation)
        return traced

    def _confirmed(self, share: Share, layout: Layout, prover: Prover, samples: list[int], hits: list[Hit]) -> Finding:
        theirs = [hit for hit in hits if (layout.samples_in(hit.path, hit.mask) or set()) & set(samples)]
        inputs = [hit.path for hit in theirs]
        if not any(hit.copied or hit.nonfinite for hit in theirs) and not (len(theirs) == 1 and theirs[0].exact):
            fields = sorted(inputs or layout.fields_of(samples), key=lambda path: -_oddness(layout, path, samples))
            with suppress(OutOfTime):
                inputs = (prover.curing_fields(samples, fields) if len(fields) > 1 else fields) or inputs
        shown = [hit for hit in theirs if inputs and hit.path == inputs[0] and _starts_in(hit, layout, samples)]
        noun = "sample" if len(samples) == 1 else "samples"
        then = "the step passes" if share.record.serial == self._failure.serial else "the later step passes"
        control = "; with the others replaced, it still fails" if len(samples) < layout.size else ""
        explanation = f"With {noun} {listed(samples)} replaced, {then}{control}."
        return Finding("sample", explanation, share, inputs, samples, True, shown[0] if shown else None)

    def _by_whole_batch(self, share: Share, traced: Finding, hits: list[Hit]) -> Finding:
        """Swapping samples leaves shapes and shared fields as they are, so it cannot clear the batch."""
        if share.healthy_batch is None:
            explanation = "The step fails whichever of its samples it is given, so no sample is accused."
            return replace(traced, explanation=explanation)
        other = replace(self._trial, batches={share.record.serial: share.healthy_batch})
        with suppress(OutOfTime):
            outcome = self._bench.run(other, "swapping in a healthy batch")
            if outcome.passed:
                explanation = "A healthy batch passes in this step's place, but no sample could be singled out."
                inputs = [hit.path for hit in hits]
                return replace(traced, blame="batch", share=share, inputs=inputs, explanation=explanation)
            if outcome.failure is not None and outcome.failure.is_same(self._failure):
                state = f" The value comes from {listed(self._trace.state, 3)}." if self._trace.state else ""
                return Finding("model", f"The model is at fault, not a sample: a healthy batch fails here too.{state}")
        return traced

    def _too_long(self) -> Finding | None:
        excess = self._failure.excess
        for share in self._shares(self._failure.serial) if excess else ():
            found = share.layout and excess and find_too_long(self._bench, self._trial, share, share.layout, excess)
            if not (found and share.layout):
                continue
            explanation = (
                f"The fault is a shape, not a value: dim {found.dim} of {found.paths[0]} is {found.width} long. "
                f"Cut to {found.allowed}, the step passes."
            )
            samples = None if not found.samples or _is_most(found.samples, share.layout) else found.samples
            return Finding("shape", explanation, share if samples or found.is_unusual else None, found.paths, samples)
        return None

    def _earlier_outlier(self) -> Finding | None:
        """A wild sample can ruin the weights without making them non-finite."""
        if not (self._trace.origin or self._trace.hits):
            return None
        outliers = sorted(self._outliers(), key=lambda found: -found[0])
        for _, share, layout, sample in outliers[:_MOST_OUTLIERS]:
            prover = Prover(self._bench, self._trial, self._failure, share, layout)
            proof = prover.prove([sample], certain=False)
            if proof.result == "confirmed" and list(proof.samples) == [sample]:
                return self._confirmed(share, layout, prover, [sample], [])
        return None

    def _outliers(self) -> Iterator[tuple[float, Share, Layout, int]]:
        trained = [record for record in self._trial.steps[:-1] if record.step.stage == "train"]
        for record in trained[-_STEPS_SEARCHED_FOR_OUTLIERS:]:
            for share in self._bench.shares(record.serial, self._failure.serial):
                layout = share.layout
                for path in layout.rows if layout else ():
                    assert layout is not None
                    largest = max(range(layout.size), key=lambda sample: _magnitude(layout, path, sample))
                    if (oddness := _oddness(layout, path, [largest])) > _OUTLIER:
                        yield oddness, share, layout, largest


def _is_most(samples: Sequence[int], layout: Layout) -> bool:
    return len(samples) > max(layout.size / 2, 2)


def _models_fault(samples: Sequence[int], layout: Layout, lead: Hit | None) -> Finding:
    explanation = (
        f"{len(samples)} of {layout.size} samples break the rule, and no batch of this loader has passed: "
        "the model does not fit the data, and no one sample is at fault."
    )
    return Finding("model", explanation, lead=lead)


def _starts_in(hit: Hit, layout: Layout, samples: list[int]) -> bool:
    """Whether the element that the chain begins with is an accused sample's, and not a bystander's."""
    mask = hit.mask.new_zeros(hit.mask.shape)
    mask[hit.element] = True
    return bool((layout.samples_in(hit.path, mask) or set()) & set(samples))


def _magnitude(layout: Layout, path: str, sample: int) -> float:
    values = layout.values(path, [sample])
    return float(values.double().abs().nan_to_num(0).max()) if len(values) and not values.is_complex() else 0


def _rarity(finding: Finding) -> float:
    share, samples = finding.share, finding.samples
    if not (share and share.layout and samples):
        return 0
    return max((_oddness(share.layout, path, samples, share.healthy) for path in finding.inputs), default=0)


def _oddness(layout: Layout, path: str, samples: list[int], healthy: Sequence[Layout] = ()) -> float:
    """How far these samples' values lie outside the range of the others', in widths of that range."""
    theirs, rest = layout.values(path, samples), layout.values(path, others_than(samples, layout.size))
    rest = torch.cat([rest, *(peer.leaves[path].flatten() for peer in healthy if path in peer.rows)])
    if not (len(theirs) and len(rest)) or theirs.is_complex():
        return 0
    theirs, rest = theirs.double().nan_to_num(1e300), rest.double().nan_to_num(0)
    outside = max(float(theirs.max() - rest.max()), float(rest.min() - theirs.min()), 0)
    return outside / (float(rest.max() - rest.min()) or max(float(rest.abs().max()), 1))
