"""Climb from the cheapest replay to the most faithful one, until the failure is reproduced."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from .._bundle.deaths import Death
from .._bundle.manifest import AnchorRecord, Cause, Manifest, StepRecord
from .._diagnose.failure import ABOUT_VALUES, EXCEPTION, KERNEL_CHECK, NONFINITE_LOSS, Failure
from .._replay.trial import BUSY, FULL, NO_DEVICE, Outcome, Trial
from .._report.wording import position
from .bench import Bench, OutOfTime

_SHORT_ROLL = 32  # steps; so few are worth running for the exact weights
_CHEAP_SECONDS = 20  # the estimate is high, as it charges a trial's start to each step
_SLOW_SECONDS = 5
_AROUND_NONFINITE = 8
_OTHER_SEEDS = (1, 2, 3, 4)


@dataclass(frozen=True)
class Attempt:
    """`result` is "reproduced", "passed", "different", "cpu_only" (by a draw or a branch) or "trouble"."""

    result: str
    trial: Trial
    outcome: Outcome
    reason: str | None = None
    is_branch_unchecked: bool = False  # the step asked whether it was on a GPU, and no GPU could say what that changes


def climb(bench: Bench, device: str) -> list[Attempt]:
    """The last attempt is the reproduction, if there is one."""
    attempts: list[Attempt] = []
    for place, autocast in rungs(bench.manifest, device):
        if not autocast and any(each.result in ("passed", "cpu_only") for each in attempts):
            continue
        for trial in plans(bench.manifest):
            try:
                attempts.append(_exact_if_cheap(bench, attempt(bench, replace(trial, device=place, autocast=autocast))))
            except OutOfTime:
                return [*attempts, Attempt("trouble", trial, Outcome(), "the time limit was reached")]
            if attempts[-1].result == "reproduced":
                return attempts
            if attempts[-1].result == "cpu_only" or attempts[-1].reason in (NO_DEVICE, BUSY, FULL):
                break
    return attempts


def _exact_if_cheap(bench: Bench, found: Attempt) -> Attempt:
    """With the steps that were skipped, the weights are the run's own, and so are the values in the report."""
    if found.result != "reproduced":
        return found
    trial = found.trial
    whole = roll_from(bench.manifest, trial.anchor).through(trial.steps[-1].serial)
    skipped = len(whole.steps) - len(trial.steps)
    is_cheap = skipped <= _SHORT_ROLL and found.outcome.seconds / len(trial.steps) * skipped < _CHEAP_SECONDS
    return attempt(bench, replace(trial, steps=whole.steps)) if skipped and is_cheap else found


def rungs(manifest: Manifest, device: str) -> list[tuple[str, bool]]:
    setup = manifest.setup
    if device != "cpu" or setup.device == "cpu":
        return [(device, True)]
    is_mixed = setup.precision.endswith("-mixed")  # float32 is for a step that the CPU cannot run in half precision
    return [("cpu", True), *[("cpu", False)] * is_mixed, (setup.device, True)]


def plans(manifest: Manifest) -> Iterator[Trial]:
    suspects = manifest.suspects
    anchors = anchors_before(manifest, suspects[0])
    anchor = next((anchor for anchor in reversed(anchors) if anchor.finite), anchors[-1])
    since = roll_from(manifest, anchor)
    if len(since.steps) > len(suspects):
        yield Trial(anchor, suspects)
        first_bad = next((record.serial for record in since.steps if record.finite_loss is False), None)
        if first_bad is not None and len(since.steps) - len(suspects) > _SHORT_ROLL:
            yield Trial(anchor, [r for r in since.steps if r.suspect or 0 <= first_bad - r.serial <= _AROUND_NONFINITE])
    yield since
    if anchor is not anchors[-1]:
        yield roll_from(manifest, anchors[-1])


def roll_from(manifest: Manifest, anchor: AnchorRecord) -> Trial:
    return Trial(anchor, [r for r in manifest.steps if r.serial >= anchor.serial or r.suspect])


def anchors_before(manifest: Manifest, record: StepRecord) -> list[AnchorRecord]:
    """Oldest first. Once training has begun, the sanity check's anchor no longer describes the module."""
    earlier = [anchor for anchor in manifest.anchors if anchor.serial <= record.serial] or manifest.anchors[:1]
    return [anchor for anchor in earlier if anchor.step.stage != "sanity_check"] or earlier


def attempt(bench: Bench, trial: Trial) -> Attempt:
    where = "CPU" if trial.device == "cpu" else trial.device
    is_long = len(trial.steps) - len(bench.manifest.suspects) > _SHORT_ROLL
    outcome = bench.run(trial, f"replaying on {where}", share_of_time=0.5 if is_long else 1)
    if outcome.failure is None:
        return Attempt("passed" if outcome.passed else "trouble", trial, outcome, outcome.trouble)
    failure, record = outcome.failure, bench.records[outcome.failure.serial]
    trial = replace(trial.through(failure.serial), halt_at_silent=outcome.is_silent)
    healthy = _failing_control(bench, trial, failure) if record.suspect else record
    if healthy is not None and bench.stage.model is None:
        reason = f"a step that was healthy in the run ({position(healthy.step)}) fails in it too: {failure.problem}"
        return Attempt("trouble", trial, outcome, reason)
    if not matches(bench.manifest.cause, failure):
        return Attempt("different", trial, outcome)
    trial = _alone_if_slow(bench, trial, outcome)
    if drew_differently(bench, trial, outcome) and needs_draw(bench, trial):
        return Attempt(
            "cpu_only", trial, outcome, "the CPU fails only by a random draw that the device made differently"
        )
    return _ask_the_device(bench, trial, outcome) if outcome.asked_for_cuda else Attempt("reproduced", trial, outcome)


def _ask_the_device(bench: Bench, trial: Trial, outcome: Outcome) -> Attempt:
    """A step that asks where it runs may have a branch for the CPU that the run never took."""
    ours, theirs = outcome.failure, Outcome(trouble=NO_DEVICE)
    with suppress(OutOfTime):
        theirs = bench.run(
            replace(trial, device=bench.manifest.setup.device, autocast=True), "checking on the device", 0.3
        )
    if theirs.trouble or (
        ours and theirs.failure and ours.is_same(theirs.failure) and ours.problem == theirs.failure.problem
    ):
        return Attempt("reproduced", trial, outcome, is_branch_unchecked=bool(theirs.trouble))
    return Attempt("cpu_only", trial, outcome, "the CPU fails in a branch that the device does not take")


def _alone_if_slow(bench: Bench, trial: Trial, outcome: Outcome) -> Trial:
    """Every later trial repeats this one, so drop the steps before the failing one if it does not need them."""
    if outcome.seconds < _SLOW_SECONDS or len(trial.steps) == 1:
        return trial
    alone = replace(trial, steps=trial.steps[-1:])
    return alone if bench.run(alone, "replaying the failing step alone").failure == outcome.failure else trial


def _failing_control(bench: Bench, trial: Trial, failure: Failure) -> StepRecord | None:
    """The last healthy step, if it fails in the same way."""
    failing = bench.records[failure.serial]
    if not trial.anchor.finite or any(r.step.stage == failing.step.stage for r in trial.steps[:-1]):
        return None  # it would fail with good reason, or it has just passed
    earlier = [record for record in bench.manifest.steps if record.serial < failure.serial]
    control = next((r for r in reversed(earlier) if r.step.stage == failing.step.stage), None)
    if control is None:
        return None
    anchor = next(a for a in (*reversed(anchors_before(bench.manifest, control)), trial.anchor) if a.finite)
    result = bench.run(replace(trial, anchor=anchor, steps=[control]), "running the control").failure
    return control if result is not None and result.is_same(failure) else None


def matches(cause: Cause, failure: Failure) -> bool:
    if cause.kind == NONFINITE_LOSS:
        return failure.rule == NONFINITE_LOSS
    if cause.device_died:  # an ordinary exception would have been one on the device too
        return bool(failure.deaths) if cause.death is Death.UNKNOWN else cause.death in failure.deaths
    if cause.compiled and ABOUT_VALUES.search(cause.message) and failure.rule not in (EXCEPTION, KERNEL_CHECK):
        return True  # the compiler's kernels make the same check in other words
    if failure.error is None or not failure.error.startswith(f"{cause.type}:"):
        return False
    same_line = cause.source is not None and cause.source == failure.site.source
    same_words = re.sub(r"\d+", "", cause.headline).startswith(re.sub(r"\d+", "", failure.error))
    return same_words or (same_line and failure.rule not in (EXCEPTION, KERNEL_CHECK))


def needs_draw(bench: Bench, trial: Trial) -> bool:
    """One other seed that cures the step is enough: a sample that fails only by luck is not accused."""
    return any(bench.run(replace(trial, seed=seed), "trying other random draws").passed for seed in _OTHER_SEEDS)


def drew_differently(bench: Bench, trial: Trial, outcome: Outcome) -> bool:
    """Whether the CPU made random draws that the device made in the run."""
    steps = bench.manifest.steps
    if not outcome.drew or trial.device != "cpu" or bench.manifest.setup.device == "cpu":
        return False
    states = {bench.recorded(record.serial)["rng"]["device"] for record in (steps[0], *steps[-2:])}
    return len(states) > 1 or len(steps) == 1  # a step's own draws show only in the next one's state
