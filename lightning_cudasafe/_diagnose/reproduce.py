"""Try each mode of replay in turn, until the run's failure is reproduced.

A failure counts as the run's only if it can explain the device's error, and a step that was healthy in the run (the
control) does not fail in the same way. On the CPU it must also not depend on a number that the device drew differently,
or on a branch that the device does not take.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice

from .._bundle.device_errors import DeviceErrorKind
from .._bundle.manifest import Cause, Manifest, SnapshotInfo, StepInfo
from .._ops.failure import ABOUT_VALUES, EXCEPTION, KERNEL_CHECK, NONFINITE_LOSS, Failure
from .._replay.trial import Outcome, Trial
from .._replay.trial_error import TrialError, TrialErrorKind
from .._report.wording import position
from .modes import Mode, latest_snapshot, snapshots_before
from .trials import Stop, Stopped, Trials

_FEW_STEPS = 32  # up to this many skipped steps are worth running, to get the exact weights
_CHEAP_SECONDS = 20  # the estimate is high, as it charges a trial's start to each step
_SLOW_SECONDS = 5  # a trial that takes longer is worth shortening
_AROUND_NONFINITE = 8  # steps before the first non-finite loss
_CPUS_SHARE = 0.7  # of the time that is left, where the device comes next
_LONG_TRIALS_SHARE = 0.5
_EXACT_TRIALS_SHARE = 0.4
_DEVICE_CHECKS_SHARE = 0.3
_OTHER_SEEDS = (1, 2, 3, 4)


class Result(Enum):
    """How an attempt ended. The most telling comes first."""

    REPRODUCED = auto()
    BY_A_DRAW = auto()  # the CPU fails, by a draw that the device made differently
    BY_A_BRANCH = auto()  # the CPU fails in a branch that the device does not take
    PASSED = auto()
    DIFFERENT = auto()
    TRIAL_ERROR = auto()


@dataclass(frozen=True)
class Attempt:
    """A trial, with what its outcome means for the run."""

    result: Result
    trial: Trial
    outcome: Outcome
    is_branch_unchecked: bool = False  # the step asked whether it was on a GPU, and no GPU could say what that changes


def _after_error(trial: Trial, outcome: Outcome, reason: str, kind: TrialErrorKind = TrialErrorKind.OTHER) -> Attempt:
    return Attempt(Result.TRIAL_ERROR, trial, replace(outcome, trial_error=TrialError(kind, reason)))


def reproduce(trials: Trials, modes: list[Mode], keep: Callable[[list[Attempt]], object]) -> list[Attempt]:
    """Return the attempts, of which the last is the reproduction if there is one. `keep` gets the attempts so far."""
    attempts: list[Attempt] = []
    is_only_cpu_mode = sum(each.device == "cpu" for each in modes) == 1
    for mode in modes:
        if _is_needless(mode, attempts):
            continue
        is_last_place = (mode.device, mode.shape_only) == (modes[-1].device, modes[-1].shape_only)
        share = 1 if is_last_place else _CPUS_SHARE
        most_plans = 1 if mode.shape_only and not is_only_cpu_mode else None
        for plan in islice(plans(trials.manifest), most_plans):
            trial = replace(mode.of(plan), passes_missing_kernels=True)
            try:
                last = attempt(trials, trial, share)
                has_died = last.outcome.trial_error and last.outcome.trial_error.kind is TrialErrorKind.DIED
                if has_died:  # a callback may have killed the process
                    last = attempt(trials, replace(trial, runs_callbacks=False), share)
            except Stopped:
                return [*attempts, _after_error(trial, Outcome(), (trials.stop or Stop.TIME).value)]
            keep([*attempts, last])
            last = _made_exact(trials, last)
            attempts.append(last)
            if last.result is Result.REPRODUCED:
                return attempts
            error = last.outcome.trial_error
            would_recur = error and (error.is_the_devices or (share < 1 and error.kind is TrialErrorKind.LATE))
            if would_recur or last.result in (Result.BY_A_DRAW, Result.BY_A_BRANCH):
                break
    return attempts


def _is_needless(mode: Mode, attempts: list[Attempt]) -> bool:
    """Whether the mode is a fallback, in float32 or on shapes only, for a replay that has worked."""
    results = {each.result for each in attempts if not each.trial.shape_only} - {Result.TRIAL_ERROR}
    if not mode.autocast and results - {Result.DIFFERENT}:
        return True
    return mode.shape_only and bool(results)


def _made_exact(trials: Trials, found: Attempt) -> Attempt:
    """Repeat a reproduction with the steps that it skipped, if that is cheap or the failure may depend on them.

    The weights are then the run's own, and so are the values in the report.
    """
    failure = found.outcome.failure
    if found.result is not Result.REPRODUCED or failure is None:
        return found
    trial = found.trial
    whole = trial_since(trials.manifest, trial.snapshot).through(trial.steps[-1].serial)
    skipped = len(whole.steps) - len(trial.steps)
    is_cheap = skipped <= _FEW_STEPS and found.outcome.seconds / len(trial.steps) * skipped < _CHEAP_SECONDS
    rests_on_state = failure.is_nonfinite or failure.site.hook or found.outcome.poisoned_at is not None
    if not (skipped and (is_cheap or rests_on_state)):
        return found
    with suppress(Stopped):
        exact = attempt(trials, replace(trial, steps=whole.steps), share=_EXACT_TRIALS_SHARE)
        other = exact.outcome.failure
        if other:
            stopped_short = other.serial < failure.serial and not other.is_same(failure)
        else:
            stopped_short = bool(exact.outcome.trial_error)
        if exact.result is Result.REPRODUCED or not stopped_short or (exact.outcome.missing_kernel and not other):
            return exact
    return found


def skipped_steps(trial: Trial) -> int:
    return max(trial.steps[-1].serial + 1 - trial.snapshot.serial - len(trial.steps), 0)


def plans(manifest: Manifest) -> Iterator[Trial]:
    """Yield the trials for one mode, cheapest first: the suspects alone, and then with more of the earlier steps."""
    suspects = manifest.suspects
    snapshots = snapshots_before(manifest, suspects[0])
    snapshot = latest_snapshot(manifest)
    since = trial_since(manifest, snapshot)
    if len(since.steps) > len(suspects):
        yield Trial(snapshot, suspects)
        first_bad = next((info.serial for info in since.steps if info.finite_loss is False), None)
        if first_bad is not None and len(since.steps) - len(suspects) > _FEW_STEPS:
            steps = [r for r in since.steps if r.suspect or 0 <= first_bad - r.serial <= _AROUND_NONFINITE]
            yield Trial(snapshot, steps)
    yield since
    if snapshot is not snapshots[-1]:
        yield trial_since(manifest, snapshots[-1])


def trial_since(manifest: Manifest, snapshot: SnapshotInfo) -> Trial:
    """Return a trial of all the steps since this snapshot."""
    return Trial(snapshot, [r for r in manifest.steps if r.serial >= snapshot.serial or r.suspect])


def attempt(trials: Trials, trial: Trial, share: float = 1) -> Attempt:
    """Run a trial in at most `share` of the time that is left, and decide whether it reproduces the run's failure."""
    device = "CPU" if trial.device == "cpu" else trial.device
    purpose = "replaying without weights" if trial.shape_only else f"replaying on {device}"
    if len(trial.steps) - len(trials.manifest.suspects) > _FEW_STEPS:
        share = min(share, _LONG_TRIALS_SHARE)
    outcome = trials.run(replace(trial, notes_asking=True), purpose, share_of_time=share)
    if outcome.failure is None:
        outcome = replace(outcome, trial_error=outcome.trial_error or outcome.missing_kernel or outcome.missing_values)
        return Attempt(Result.PASSED if outcome.passed else Result.TRIAL_ERROR, trial, outcome)
    failure = outcome.failure
    trial = replace(trial.through(failure.serial), halt_at_silent=trial.halt_at_silent or outcome.is_silent)
    trial = replace(trial, must_reach=failure.site if trial.shape_only else None)
    try:
        return _checked(trials, trial, outcome, failure)
    except Stopped:  # no trial can follow either, so nobody will be accused
        result = Result.REPRODUCED if matches(trials.manifest.cause, failure) else Result.DIFFERENT
        return Attempt(result, trial, outcome)


def _checked(trials: Trials, trial: Trial, outcome: Outcome, failure: Failure) -> Attempt:
    """Decide whether a trial's failure is the run's, or comes from the way in which it was replayed."""
    info = trials.step_infos[failure.serial]
    if trial.shape_only and not is_reliable_without_weights(trials, trial, outcome):
        reason = outcome.unknown or f"what fails is not what the run died of ({failure.problem})"
        return _after_error(trial, outcome, reason, TrialErrorKind.UNKNOWN)
    healthy = _failing_control(trials, trial, failure) if info.suspect else info
    if healthy is not None and not trials.has_fresh_model:
        reason = f"a step that was healthy in the run ({position(healthy.step)}) fails in it too: {failure.problem}"
        return _after_error(trial, outcome, reason)
    if not matches(trials.manifest.cause, failure):
        return Attempt(Result.DIFFERENT, trial, outcome)
    if outcome.seconds >= _SLOW_SECONDS:  # every later trial repeats this one
        trial = shortest(trials, trial, failure)
    if drew_differently(trials, trial, outcome) and needs_draw(trials, trial):
        return Attempt(Result.BY_A_DRAW, trial, outcome)
    return checked_on_device(trials, trial, outcome)


def is_reliable_without_weights(trials: Trials, trial: Trial, outcome: Outcome) -> bool:
    """Whether the failure of a shape-only trial can be believed.

    A step that was cut short may have left the module in a state that the run never had, so the failure must then recur
    alone.
    """
    failure = outcome.failure
    if failure is None or not matches(trials.manifest.cause, failure):
        return False
    return not outcome.is_cut_short or len(shortest(trials, trial, failure).steps) == 1


def shortest(trials: Trials, trial: Trial, failure: Failure) -> Trial:
    """Return the trial without the steps before the failing one, unless the failure needs them."""
    alone = replace(trial, steps=trial.steps[-1:])
    if len(trial.steps) > 1 and trials.run(alone, "replaying the failing step alone").failure != failure:
        return trial
    return alone


def checked_on_device(trials: Trials, trial: Trial, outcome: Outcome) -> Attempt:
    """Repeat the trial on the device if the step asked where it runs, since the CPU may take another branch.

    That is needless if the witness has already seen the same model fail in the same way on the device.
    """
    failure = outcome.failure
    if not outcome.asked_for_cuda or failure is None or (trials.was_witnessed(failure) and not trials.has_fresh_model):
        return Attempt(Result.REPRODUCED, trial, outcome)
    there = Outcome(trial_error=TrialError(TrialErrorKind.LATE))
    with suppress(Stopped):
        on_device = replace(trial, device=trials.manifest.setup.device, autocast=True, shape_only=False)
        there = trials.run(on_device, "checking on the device", share_of_time=_DEVICE_CHECKS_SHARE)
    if there.trial_error:
        return Attempt(Result.REPRODUCED, trial, outcome, is_branch_unchecked=True)
    agrees = there.repeats(failure) and there.failure is not None and there.failure.problem == failure.problem
    return Attempt(Result.REPRODUCED if agrees else Result.BY_A_BRANCH, trial, outcome)


def _failing_control(trials: Trials, trial: Trial, failure: Failure) -> StepInfo | None:
    """Run the last healthy step, and return it if it fails in the same way."""
    failing = trials.step_infos[failure.serial]
    if not trial.snapshot.finite or any(r.step.stage == failing.step.stage for r in trial.steps[:-1]):
        return None  # it would fail with good reason, or it has just passed
    earlier = [info for info in trials.manifest.steps if info.serial < failure.serial]
    control = next((r for r in reversed(earlier) if r.step.stage == failing.step.stage), None)
    if control is None:
        return None
    snapshots = snapshots_before(trials.manifest, control)
    snapshot = next((each for each in reversed(snapshots) if each.finite), trial.snapshot)
    alone = replace(trial, snapshot=snapshot, steps=[replace(control, then=[])])
    result = trials.run(alone, "running the control").failure
    return control if result is not None and result.is_same(failure) else None


def matches(cause: Cause, failure: Failure) -> bool:
    """Whether a trial's failure can be what ended the run."""
    if cause.kind == NONFINITE_LOSS:
        return failure.rule == NONFINITE_LOSS
    if cause.device_died:  # an ordinary exception would have been one on the device too
        if cause.device_error_kind is DeviceErrorKind.UNKNOWN:
            return bool(failure.device_error_kinds)
        return cause.device_error_kind in failure.device_error_kinds
    broke_a_rule = failure.rule not in (EXCEPTION, KERNEL_CHECK)
    if cause.type == "OperandError":  # strict mode has raised in the kernel's place
        return broke_a_rule
    if cause.compiled and ABOUT_VALUES.search(cause.message) and broke_a_rule:
        return True  # the compiler's kernels make the same check in other words
    if failure.error is None or not failure.error.startswith(f"{cause.type}:"):
        return False
    same_line = cause.source is not None and cause.source == failure.site.source
    same_words = re.sub(r"\d+", "", cause.headline).startswith(re.sub(r"\d+", "", failure.error))
    return same_words or (same_line and broke_a_rule)


def needs_draw(trials: Trials, trial: Trial) -> bool:
    """Whether the step passes under another seed. One is enough: a sample that fails only by luck is not accused."""
    return any(trials.run(replace(trial, seed=seed), "trying other random draws").passed for seed in _OTHER_SEEDS)


def drew_differently(trials: Trials, trial: Trial, outcome: Outcome) -> bool:
    """Whether the CPU made random draws that the device made in the run."""
    steps = trials.manifest.steps
    if outcome.drew and trial.shape_only:  # a draw for a shape-only tensor takes nothing from the generator
        return True
    if not outcome.drew or trial.device != "cpu" or trials.manifest.setup.device == "cpu":
        return False
    states = {trials.batches.load(info.file)["rng"]["device"] for info in (steps[0], *steps[-2:])}
    return len(states) > 1 or len(steps) == 1  # a step's own draws show only in the next one's state
