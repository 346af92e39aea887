"""One failure that a trial has reproduced, with the trace of its bad value."""

from dataclasses import dataclass, replace
from functools import cached_property

from .._bundle.containers import is_within
from .._ops.failure import Failure
from .._ops.provenance import Hit, Trace
from .._replay.trial import Outcome, Trial
from .._report.model import Divergence
from .batches import LoaderBatch
from .divergence import find_divergence
from .reproduce import Attempt
from .trials import Stop, Stopped, Trials

_NO_TRACE = Trace([], None, [], poisoned=False, random=False)
_SHARE_FOR_TRACING = 0.7  # of the time that is left


@dataclass(frozen=True)
class Case:
    """What every check starts from."""

    trials: Trials
    trial: Trial  # it ends with the failing step
    outcome: Outcome
    failure: Failure
    why_untraced: str | None = None
    needs_every_step: bool = False  # a bisect has shown that none can be left out
    is_branch_unchecked: bool = False

    @property
    def trace(self) -> Trace:
        return self.outcome.trace or _NO_TRACE

    @property
    def holders(self) -> list[Hit]:
        """The batch elements that hold the bad value itself."""
        return [hit for hit in self.trace.hits if hit.holds_the_value]

    @property
    def needed_steps(self) -> list[int]:
        """The steps that a bisect has found to cause the failure together. Empty for a NaN, which has one source."""
        has_nan = self.trace.origin is not None or any(hit.nonfinite for hit in self.trace.hits)
        return [info.serial for info in self.trial.steps] if self.needs_every_step and not has_nan else []

    @cached_property
    def divergence(self) -> Divergence | None:
        """How training ran away. It is looked for only where the bad value may have grown with the weights."""
        trace = self.trace
        if self.why_untraced:
            may_have_grown = self.failure.is_nonfinite
        else:
            is_computed = not self.trial.shape_only and not self.holders
            may_have_grown = is_computed and bool(
                trace.origin or trace.poisoned or not any(h.exact for h in trace.hits)
            )
        return find_divergence(self.trials.manifest, self.outcome) if may_have_grown else None

    def batches_of(self, serial: int) -> list[LoaderBatch]:
        """Return a step's batches, one for each loader. Those that the trace reaches come first."""
        batches = self.trials.batches.of(self.trial, self.trials.step_infos[serial], self.failure.serial)
        return sorted(batches, key=lambda batch: not self.hits_in(batch))

    def hits_in(self, batch: LoaderBatch) -> list[Hit]:
        """Return the elements of this batch that the trace reaches, the most telling first."""
        hits = [hit for hit in self.trace.hits if hit.serial == batch.info.serial and is_within(hit.path, batch.root)]
        return sorted(hits, key=lambda hit: (not hit.nonfinite, not hit.copied, not hit.exact))


def trace_failure(trials: Trials, attempt: Attempt, needs_every_step: bool) -> Case:
    """Run the failing trial again on a tape, to follow its bad value back to the batch."""
    trial = attempt.trial
    failure = attempt.outcome.failure
    poisoned_at = attempt.outcome.poisoned_at
    assert failure is not None
    case = Case(trials, trial, attempt.outcome, failure, None, needs_every_step, attempt.is_branch_unchecked)
    essential = {failure.serial}
    if poisoned_at is not None:  # with the steps whose gradients were accumulated into it
        update = trials.step_infos[poisoned_at].step.global_step
        essential |= {r.serial for r in trial.steps if r.step.global_step == update and r.serial <= poisoned_at}
    try:
        taping = replace(trial, traced=frozenset(essential), tapes_all=failure.site.hook is not None)
        traced = trials.run(taping, "tracing the value", _SHARE_FOR_TRACING)
    except Stopped:
        return replace(case, why_untraced=(trials.stop or Stop.TIME).value)
    if traced.trace is None or traced.failure is None or not traced.repeats(failure):
        return replace(case, why_untraced=str(traced.trial_error or "the step did not fail in the same way again"))
    return replace(case, outcome=traced, failure=traced.failure)
