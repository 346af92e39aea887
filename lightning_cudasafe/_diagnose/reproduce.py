"""Try each mode of replay in turn, until the run's failure is reproduced."""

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

_SHORT_ROLL = 32  # steps; so few are worth running for the exact weights
_CHEAP_SECONDS = 20  # the estimate is high, as it charges a trial's start to each step
_SLOW_SECONDS = 5
_AROUND_NONFINITE = 8
_CPUS_SHARE = 0.7  # of the time that is left, where the device comes next
_OTHER_SEEDS = (1, 2, 3, 4)


class Result(Enum):
    """Of an attempt. The most telling comes first."""

    REPRODUCED = auto()
    BY_A_DRAW = auto()  # the CPU fails, by a draw that the device made differently
    BY_A_BRANCH = auto()  # or in a branch that the device does not take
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


def _after_error(trial: Trial, outcome: Outcome, reason: str) -> Attempt:
    return Attempt(Result.TRIAL_ERROR, trial, replace(outcome, trial_error=TrialError(TrialErrorKind.OTHER, reason)))


def reproduce(trials: Trials, modes: list[Mode], keep: Callable[[list[Attempt]], object]) -> list[Attempt]:
    """The last attempt is the reproduction, if there is one. `keep` gets the attempts so far."""
    attempts: list[Attempt] = []
    for mode in modes:
        with_weights = [each for each in attempts if not each.trial.shape_only]
        if not mode.autocast and any(
            each.result not in (Result.DIFFERENT, Result.TRIAL_ERROR) for each in with_weights
        ):
            continue
        if mode.shape_only and any(each.result is not Result.TRIAL_ERROR for each in with_weights):
            continue
        share = 1 if (mode.device, mode.shape_only) == (modes[-1].device, modes[-1].shape_only) else _CPUS_SHARE
        is_only_cpu_mode = sum(each.device == "cpu" for each in modes) == 1
        for plan in islice(plans(trials.manifest), 1 if mode.shape_only and not is_only_cpu_mode else None):
            trial = replace(mode.of(plan), passes_missing_kernels=True)
            try:
                last = attempt(trials, trial, share)
                has_died = last.outcome.trial_error and last.outcome.trial_error.error_kind is TrialErrorKind.DIED
                if has_died:  # perhaps by a callback's doing
                    last = attempt(trials, replace(trial, runs_callbacks=False), share)
            except Stopped:
                return [*attempts, _after_error(trial, Outcome(), (trials.stop or Stop.TIME).value)]
            keep([*attempts, last])
            attempts.append(last := _made_exact(trials, last))
            if last.result is Result.REPRODUCED:
                return attempts
            trial_error = last.outcome.trial_error
            would_recur = trial_error and (
                trial_error.is_the_devices or (share < 1 and trial_error.error_kind is TrialErrorKind.LATE)
            )
            if would_recur or last.result in (Result.BY_A_DRAW, Result.BY_A_BRANCH):
                break
    return attempts


def _made_exact(trials: Trials, found: Attempt) -> Attempt:
    """With the steps that were skipped, the weights are the run's own, and so are the values in the report."""
    if found.result is not Result.REPRODUCED or (failure := found.outcome.failure) is None:
        return found
    trial = found.trial
    whole = roll_from(trials.manifest, trial.snapshot).through(trial.steps[-1].serial)
    skipped = len(whole.steps) - len(trial.steps)
    is_cheap = skipped <= _SHORT_ROLL and found.outcome.seconds / len(trial.steps) * skipped < _CHEAP_SECONDS
    rests_on_state = failure.is_nonfinite or failure.site.hook or found.outcome.poisoned_at is not None
    if not (skipped and (is_cheap or rests_on_state)):
        return found
    with suppress(Stopped):
        exact = attempt(trials, replace(trial, steps=whole.steps), share=0.4)
        other = exact.outcome.failure
        stopped_short = (
            other.serial < failure.serial and not other.is_same(failure) if other else exact.outcome.trial_error
        )
        if exact.result is Result.REPRODUCED or not stopped_short or (exact.outcome.missing_kernel and not other):
            return exact
    return found


def skipped_steps(trial: Trial) -> int:
    return max(trial.steps[-1].serial + 1 - trial.snapshot.serial - len(trial.steps), 0)


def plans(manifest: Manifest) -> Iterator[Trial]:
    suspects = manifest.suspects
    snapshots = snapshots_before(manifest, suspects[0])
    snapshot = latest_snapshot(manifest)
    since = roll_from(manifest, snapshot)
    if len(since.steps) > len(suspects):
        yield Trial(snapshot, suspects)
        first_bad = next((info.serial for info in since.steps if info.finite_loss is False), None)
        if first_bad is not None and len(since.steps) - len(suspects) > _SHORT_ROLL:
            yield Trial(
                snapshot, [r for r in since.steps if r.suspect or 0 <= first_bad - r.serial <= _AROUND_NONFINITE]
            )
    yield since
    if snapshot is not snapshots[-1]:
        yield roll_from(manifest, snapshots[-1])


def roll_from(manifest: Manifest, snapshot: SnapshotInfo) -> Trial:
    return Trial(snapshot, [r for r in manifest.steps if r.serial >= snapshot.serial or r.suspect])


def attempt(trials: Trials, trial: Trial, share: float = 1) -> Attempt:
    where = "without weights" if trial.shape_only else "on CPU" if trial.device == "cpu" else f"on {trial.device}"
    is_long = len(trial.steps) - len(trials.manifest.suspects) > _SHORT_ROLL
    outcome = trials.run(trial, f"replaying {where}", share_of_time=min(share, 0.5 if is_long else 1))
    if outcome.failure is None:
        outcome = replace(outcome, trial_error=outcome.trial_error or outcome.missing_kernel or outcome.missing_values)
        return Attempt(Result.PASSED if outcome.passed else Result.TRIAL_ERROR, trial, outcome)
    failure = outcome.failure
    trial = replace(trial.through(failure.serial), halt_at_silent=trial.halt_at_silent or outcome.is_silent)
    trial = replace(trial, must_reach=failure.site if trial.shape_only else None)
    try:
        return _checked(trials, trial, outcome, failure)
    except Stopped:  # no trial can follow either, so nobody will be accused
        return Attempt(
            Result.REPRODUCED if matches(trials.manifest.cause, failure) else Result.DIFFERENT, trial, outcome
        )


def _checked(trials: Trials, trial: Trial, outcome: Outcome, failure: Failure) -> Attempt:
    info = trials.step_infos[failure.serial]
    if trial.shape_only and not is_reliable_without_weights(trials, trial, outcome):
        reason = outcome.unknown or f"what fails is not what the run died of ({failure.problem})"
        return Attempt(
            Result.TRIAL_ERROR, trial, replace(outcome, trial_error=TrialError(TrialErrorKind.UNKNOWN, reason))
        )
    healthy = _failing_control(trials, trial, failure) if info.suspect else info
    if healthy is not None and not trials.has_fresh_model:
        reason = f"a step that was healthy in the run ({position(healthy.step)}) fails in it too: {failure.problem}"
        return _after_error(trial, outcome, reason)
    if not matches(trials.manifest.cause, failure):
        return Attempt(Result.DIFFERENT, trial, outcome)
    trial = _alone_if_slow(trials, trial, outcome)
    if drew_differently(trials, trial, outcome) and needs_draw(trials, trial):
        return Attempt(Result.BY_A_DRAW, trial, outcome)
    return checked_on_device(trials, trial, outcome)


def is_reliable_without_weights(trials: Trials, trial: Trial, outcome: Outcome) -> bool:
    """A step that was cut short may have left the module in a state that the run never had."""
    if (failure := outcome.failure) is None or not matches(trials.manifest.cause, failure):
        return False
    if not outcome.is_cut_short or len(trial.steps) == 1:
        return True
    return trials.run(replace(trial, steps=trial.steps[-1:]), "replaying the failing step alone").failure == failure


def checked_on_device(trials: Trials, trial: Trial, outcome: Outcome) -> Attempt:
    """A step that asks where it runs may have a branch for the CPU that the run never took."""
    if not outcome.asked_for_cuda or (failure := outcome.failure) is None:
        return Attempt(Result.REPRODUCED, trial, outcome)
    there = Outcome(trial_error=TrialError(TrialErrorKind.LATE))
    with suppress(Stopped):
        on_device = replace(trial, device=trials.manifest.setup.device, autocast=True, shape_only=False)
        there = trials.run(on_device, "checking on the device", share_of_time=0.3)
    agrees = there.repeats(failure) and there.failure is not None and there.failure.problem == failure.problem
    return Attempt(
        Result.REPRODUCED if agrees or there.trial_error else Result.BY_A_BRANCH,
        trial,
        outcome,
        bool(there.trial_error),
    )


def _alone_if_slow(trials: Trials, trial: Trial, outcome: Outcome) -> Trial:
    """Every later trial repeats this one, so drop the steps before the failing one if it does not need them."""
    if outcome.seconds < _SLOW_SECONDS or len(trial.steps) == 1:
        return trial
    alone = replace(trial, steps=trial.steps[-1:])
    return alone if trials.run(alone, "replaying the failing step alone").failure == outcome.failure else trial


def _failing_control(trials: Trials, trial: Trial, failure: Failure) -> StepInfo | None:
    """The last healthy step, if it fails in the same way."""
    failing = trials.step_infos[failure.serial]
    if not trial.snapshot.finite or any(r.step.stage == failing.step.stage for r in trial.steps[:-1]):
        return None  # it would fail with good reason, or it has just passed
    earlier = [info for info in trials.manifest.steps if info.serial < failure.serial]
    control = next((r for r in reversed(earlier) if r.step.stage == failing.step.stage), None)
    if control is None:
        return None
    snapshot = next(a for a in (*reversed(snapshots_before(trials.manifest, control)), trial.snapshot) if a.finite)
    result = trials.run(
        replace(trial, snapshot=snapshot, steps=[replace(control, then=[])]), "running the control"
    ).failure
    return control if result is not None and result.is_same(failure) else None


def matches(cause: Cause, failure: Failure) -> bool:
    if cause.kind == NONFINITE_LOSS:
        return failure.rule == NONFINITE_LOSS
    if cause.device_died:  # an ordinary exception would have been one on the device too
        return (
            bool(failure.device_error_kinds)
            if cause.device_error_kind is DeviceErrorKind.UNKNOWN
            else cause.device_error_kind in failure.device_error_kinds
        )
    if cause.type == "OperandError":  # strict mode has raised in the kernel's place
        return failure.rule not in (EXCEPTION, KERNEL_CHECK)
    if cause.compiled and ABOUT_VALUES.search(cause.message) and failure.rule not in (EXCEPTION, KERNEL_CHECK):
        return True  # the compiler's kernels make the same check in other words
    if failure.error is None or not failure.error.startswith(f"{cause.type}:"):
        return False
    same_line = cause.source is not None and cause.source == failure.site.source
    same_words = re.sub(r"\d+", "", cause.headline).startswith(re.sub(r"\d+", "", failure.error))
    return same_words or (same_line and failure.rule not in (EXCEPTION, KERNEL_CHECK))


def needs_draw(trials: Trials, trial: Trial) -> bool:
    """One other seed that cures the step is enough: a sample that fails only by luck is not accused."""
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
