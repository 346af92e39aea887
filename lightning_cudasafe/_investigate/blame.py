"""The one judge: who is to blame for a failure, be it samples, a shape, a draw, the model, or nobody we can name."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from .._bundle.containers import is_within
from .._replay.trial import Outcome, Trial
from .._report.wording import listed, position
from .._trace.failure import Failure
from .._trace.provenance import Hit, Trace
from .batches import LoaderBatch
from .divergence import as_finding, find_divergence
from .effort import lacks_weights
from .examination import UNUSUAL, Examination
from .finding import Finding
from .ladder import needs_draw, skipped_steps
from .lost_evidence import unless_evidence_is_lost
from .samples import oddness
from .shape import find_too_long
from .trials import Stop, Stopped, Trials

_OUTLIER = 10  # times the spread of the other samples
_STEPS_SEARCHED_FOR_OUTLIERS = 64
_MOST_OUTLIERS = 4
_MOST_STEPS_OF_A_CAUSE = 4


def judge(
    trials: Trials,
    trial: Trial,
    outcome: Outcome,
    needs_every_step: bool = False,
    keep: Callable[[Finding], object] | None = None,
) -> Finding:
    """`trial` ends with the failing step. `needs_every_step`: a bisect has shown that none can be left out.

    `keep` gets what the trace alone shows, before any experiment.
    """
    failure, poisoned_at = outcome.failure, outcome.poisoned_at
    assert failure is not None
    essential = {failure.serial}
    if poisoned_at is not None:  # with the steps whose gradients were accumulated into it
        update = trials.records[poisoned_at].step.global_step
        essential |= {r.serial for r in trial.steps if r.step.global_step == update and r.serial <= poisoned_at}
    try:
        taping = replace(trial, traced=frozenset(essential), tapes_all=failure.site.hook is not None)
        traced = trials.run(taping, "tracing the value", share_of_time=0.7)
        reason: object = traced.trouble or "the step did not fail in the same way again"
    except Stopped:
        traced, reason = Outcome(), (trials.stop or Stop.TIME).value
    if traced.trace is not None and traced.repeats(failure):
        inquiry = _Inquiry(trials, trial, traced, traced.trace, needs_every_step)
        if keep is not None:
            with trials.paused():
                keep(inquiry.find())
        return inquiry.find()
    if failure.is_nonfinite and (divergence := find_divergence(trials.manifest, outcome)):
        return as_finding(divergence)
    if poisoned_at is not None:
        return Finding("state", f"The module held NaN from {position(trials.records[poisoned_at].step)} on.")
    # An experiment alone would accuse a sample that only met what an earlier step left behind.
    return Finding(None, f"The value could not be traced ({reason}), so nobody is accused.")


class _Inquiry:
    """Owns one failure and its trace, while the possible causes are tried in turn."""

    def __init__(self, trials: Trials, trial: Trial, outcome: Outcome, trace: Trace, needs_every_step: bool) -> None:
        assert outcome.failure is not None
        self._trials, self._trial, self._outcome, self._trace = trials, trial, outcome, trace
        self._failure: Failure = outcome.failure
        has_nan = trace.origin is not None or any(hit.nonfinite for hit in trace.hits)  # which has one source
        self._needed = [record.serial for record in trial.steps] if needs_every_step and not has_nan else []

    def find(self) -> Finding:
        origin = self._trace.origin
        stack = self._failure.site.forward_calls or (origin.site.forward_calls if origin else [])
        finding = unless_evidence_is_lost(self._if_the_replay_is_the_run(self._find()), self._failure)
        return replace(finding, trace=self._trace, forward_stack=stack)

    def _find(self) -> Finding:
        trace = self._trace
        is_computed = not self._trial.weightless and not any(hit.copied or hit.nonfinite for hit in trace.hits)
        has_grown = trace.origin or trace.poisoned or not any(hit.exact for hit in trace.hits)
        if is_computed and has_grown and (divergence := find_divergence(self._trials.manifest, self._outcome)):
            return self._earlier_outlier() or as_finding(divergence)
        if trace.poisoned:
            return Finding("state", f"{listed(trace.state, 3)} held NaN before the steps that could be traced.")
        with suppress(Stopped):
            if self._is_chance():
                return Finding(
                    "random_draw", "A random draw is at fault, not the batch: with other seeds the step passes."
                )
            if not trace.hits and (found := self._too_long()) is not None:
                return found
        if len(self._needed) > _MOST_STEPS_OF_A_CAUSE:
            return Finding("model", f"The fault builds up over {len(self._needed)} steps, so no sample is accused.")
        findings = []
        for serial in self._needed or self._candidate_steps():
            for batch in self._batches(serial):
                findings.append(
                    self._unless_weights_overflow(self._examination(batch).find(None, len(self._needed) > 1))
                )
                if findings[-1].batch is not None:
                    break
        named = [finding for finding in findings if finding.accused]
        if self._needed and named:  # if any of several later samples would do, they are bystanders
            guilty = [named[0], *(each for each in named[1:] if len(each.accused) == 1)]
            usual = [each for each in guilty if each.serial in self._candidate_steps()]  # as without a bisect
            chief = max(usual or guilty, key=_rarity)
            return replace(chief, accomplices=[each for each in guilty if each is not chief])
        if accusing := [finding for finding in findings if finding.batch is not None]:
            # If samples of two steps fail only together, the one that is unlike the rest of the data is named.
            return max(accusing, key=lambda finding: (bool(finding.accused), len(accusing) > 1 and _rarity(finding)))
        return self._earlier_outlier() or next((finding for finding in findings if finding.blame), findings[0])

    def _if_the_replay_is_the_run(self, finding: Finding) -> Finding:
        origin, hooks = self._trace.origin, self._outcome.hooks
        through_gradients = finding.serial not in (-1, self._failure.serial) or (origin and origin.site.backward)
        matters = {"batch": True, "values": not finding.holds_the_value, "gradients": through_gradients}
        missing = [name for name, kind in hooks.missing_guards.items() if matters[kind]]
        if missing and finding.blame:
            return Finding(
                None, f"Nobody is accused: {listed(missing, 3)} did not run in the replay, and may guard against this."
            )
        if finding.blame and (self._outcome.is_cut_short or hooks.unknown):
            stale = f"the module's state may not be the run's: without weights, {self._outcome.unknown}"
            if finding.then or not finding.holds_the_value:
                return Finding(None, f"Nobody is accused, because {stale}.")
            if finding.confirmed and self._outcome.has_unchecked_op:  # the run may have died of that
                return replace(finding, confirmed=None, explanation=f"{finding.explanation} But {stale}.")
        rests_on_weights = not (
            (finding.lead and finding.lead.exact and not finding.lead.nonfinite) or finding.holds_the_value
        )
        if not (finding.confirmed and rests_on_weights):
            return finding
        are_random = lacks_weights(self._trial.anchor) and not self._trial.weightless
        are_stale = skipped_steps(self._trial) and not self._needed and not origin and _rarity(finding) <= UNUSUAL
        if not (are_random or are_stale):
            return finding
        which = "random" if are_random else "older"
        explanation = f"{finding.explanation} That was with {which} weights, which may have a part in it."
        return replace(finding, confirmed=None, explanation=explanation)

    def _is_chance(self) -> bool:
        """A bad value that lies in the batch is the batch's, even if a draw decides whether it is picked."""
        hits = self._trace.hits
        is_made_up = "seed" in self._trials.batches.load(self._trial.steps[-1].file)["rng"]
        may_have_drawn = self._trace.random or self._outcome.drew_unseen or is_made_up
        if any(hit.copied or hit.nonfinite for hit in hits) or (hits and not may_have_drawn):
            return False
        return needs_draw(self._trials, self._trial)

    def _unless_weights_overflow(self, finding: Finding) -> Finding:
        """When weights diverge, some ordinary sample has to be the first to overflow."""
        origin, batch = self._trace.origin, finding.batch
        if origin is None or not origin.is_overflow or batch is None:
            return finding
        if finding.accused and (_rarity(finding) > 1 or (batch.feed.size == 1 and not batch.healthy)):
            return finding
        return as_finding(None)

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

    def _batches(self, serial: int) -> list[LoaderBatch]:
        batches = self._trials.batches.of(self._trial, self._trials.records[serial], self._failure.serial)
        return sorted(batches, key=lambda batch: not self._hits(batch))

    def _hits(self, batch: LoaderBatch) -> list[Hit]:
        hits = [h for h in self._trace.hits if h.serial == batch.record.serial and is_within(h.path, batch.root)]
        return sorted(hits, key=lambda hit: (not hit.nonfinite, not hit.copied, not hit.exact))

    def _examination(self, batch: LoaderBatch) -> Examination:
        """A hook that gathers a whole epoch may have been given bad values by several steps. The others stand aside."""
        trial, holding = self._trial, {hit.serial for hit in self._trace.hits if hit.copied or hit.nonfinite}
        if (step := batch.record.step).stage == "train" and batch.record.serial != self._failure.serial:
            records = self._trials.manifest.steps  # those that shared its update passed before that could show
            self._trials.batches.unhealthy |= {
                r.serial for r in records if r.step.in_loop_of(step) and r.step.global_step == step.global_step
            }
        if not self._needed and (others := holding - {batch.record.serial}):
            self._trials.batches.unhealthy |= others
            peers = {serial: self._batches(serial)[0].healthy for serial in others}
            trial = replace(trial, batches={**trial.batches, **{s: each[0].batch for s, each in peers.items() if each}})
        return Examination(self._trials, trial, self._failure, self._trace, batch, self._hits(batch))

    def _too_long(self) -> Finding | None:
        excess = self._failure.excess
        for batch in self._batches(self._failure.serial) if excess else ():
            if not (found := excess and find_too_long(self._trials, self._trial, batch, excess)):
                continue
            explanation = (
                f"The fault is a shape, not a value: dim {found.dim} of {found.paths[0]} is {found.width} long. "
                f"Cut to {found.allowed}, the step passes."
            )
            shape = Finding("shape", explanation, batch if found.is_unusual else None, found.paths)
            if batch.items and not batch.feed.default_collate and (named := self._examination(batch).find()).confirmed:
                return replace(shape, batch=batch, accused=named.accused, confirmed=True, count=named.count)
            return shape
        return None

    def _earlier_outlier(self) -> Finding | None:
        """A wild sample can ruin the weights without making them non-finite."""
        if self._trial.weightless or not (self._trace.origin or self._trace.hits):
            return None
        for _, batch, row in sorted(self._outliers(), key=lambda found: -found[0])[:_MOST_OUTLIERS]:
            finding = Examination(self._trials, self._trial, self._failure, self._trace, batch, []).find(hint=row)
            if finding.confirmed and finding.samples == [row]:
                return finding
        return None

    def _outliers(self) -> Iterator[tuple[float, LoaderBatch, int]]:
        trained = [record for record in self._trial.steps if record.step.stage == "train"]
        for record in trained[-_STEPS_SEARCHED_FOR_OUTLIERS:]:
            for batch in self._trials.batches.of(self._trial, record, self._failure.serial):
                if (rows := batch.rows) is None:
                    continue
                leaves = [rows.layout.leaves[path].movedim(axis, 0) for path, axis in rows.layout.rows.items()]
                sizes = [leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.numel() and leaf.is_floating_point()]
                peers = [peer.rows for peer in batch.healthy[: 4 if rows.size < 4 else 0] if peer.rows]
                for row in {int(each.double().abs().nan_to_num(0, 0).amax(1).argmax()) for each in sizes}:
                    if (odd := max(oddness(rows, [row], peers).values())) > _OUTLIER:
                        yield odd, batch, row


def _rarity(finding: Finding) -> float:
    """How far the accused lie outside the range of the other samples, in the field where that is furthest."""
    batch, places = finding.batch, [each.item for each in finding.accused if each.item is not None]
    if batch is None or not finding.accused:
        return 0
    peers = batch.healthy[:4]
    if batch.items and not batch.feed.default_collate and places:
        return max(oddness(batch.items, places, [peer.items for peer in peers if peer.items]).values(), default=0)
    if batch.rows:
        return max(oddness(batch.rows, finding.samples, [p.rows for p in peers if p.rows]).values(), default=0)
    return 0
