"""Checks of the failure as a whole. If one fails, no batch is examined."""

from ..._report.wording import listed, position
from ..case import Case
from ..conclusion import PASSED, CheckResult, failed
from ..divergence import DIVERGED, in_words
from ..reproduce import needs_draw

_MOST_STEPS_OF_A_CAUSE = 4


def training_is_stable(case: Case) -> CheckResult:
    """Check that the loss and the weights had not run away, since some ordinary sample then overflows first."""
    if case.divergence is None:
        return PASSED
    return failed("model", f"{in_words(case.divergence)} No sample is accused.", DIVERGED)


def state_was_finite(case: Case) -> CheckResult:
    """Check that the module held no NaN before the steps that were traced."""
    if case.trace.poisoned:
        return failed("state", f"{listed(case.trace.state, 3)} held NaN before the steps that could be traced.")
    if case.why_untraced and case.outcome.poisoned_at is not None:
        since = case.trials.step_infos[case.outcome.poisoned_at].step
        return failed("state", f"The module held NaN from {position(since)} on.")
    return PASSED


def value_was_traced(case: Case) -> CheckResult:
    """Check that the trace worked. Swaps alone would accuse a sample that only met what an earlier step left."""
    if case.why_untraced is None:
        return PASSED
    return failed(None, f"The value could not be traced ({case.why_untraced}), so nobody is accused.")


def fails_with_other_seeds(case: Case) -> CheckResult:
    """Check that a computed value also fails under other seeds of torch, NumPy and Python.

    A bad value that lies in the batch is the batch's, even if a draw decides whether it is picked.
    """
    has_made_up_state = "seed" in case.trials.batches.load(case.trial.steps[-1].file)["rng"]
    may_have_drawn = case.trace.random or case.outcome.drew_unseen or has_made_up_state
    if case.holders or (case.trace.hits and not may_have_drawn) or not needs_draw(case.trials, case.trial):
        return PASSED
    return failed("random_draw", "A random draw is at fault, not the batch: with other seeds the step passes.")


def needs_few_steps(case: Case) -> CheckResult:
    """Check that a bisect has not found the fault to build up over many steps."""
    if len(case.needed_steps) <= _MOST_STEPS_OF_A_CAUSE:
        return PASSED
    return failed("model", f"The fault builds up over {len(case.needed_steps)} steps, so no sample is accused.")


CHECKS = (training_is_stable, state_was_finite, value_was_traced, fails_with_other_seeds, needs_few_steps)
