"""Run the steps until one fails, keep the fewest that it needs, ask the judge, and for `find_all` go on past it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..._bundle.manifest import SnapshotInfo, StepInfo, loader_name
from ..._ops.failure import Failure
from ..._replay.trial import Outcome, Trial
from ..._replay.trial_error import TrialError, TrialErrorKind
from ..._report.bisection import Sample
from ..._report.wording import position
from ..case import trace_failure
from ..finding import Finding
from ..judge import judge
from ..modes import modes_for_many_steps, snapshots_before
from ..options import BisectError, BisectOptions
from ..reproduce import Attempt, Result, checked_on_device, is_reliable_without_weights, matches, trial_since
from ..search import minimise
from ..trials import Stopped, Trials
from .long_trial import run_with_snapshots

REPEATS = 3  # of a result, before it is believed

_MOST_UNEXPLAINED = 8  # failing steps with no sample to blame, after which `find_all` gives up


@dataclass
class FailingSteps:
    """The smallest trial so far that gives a failure."""

    failure: Failure
    trial: Trial
    flaky: bool
    samples: list[tuple[Failure, Sample]] = field(default_factory=list)  # one batch can fail in several ways


class StepSearch:
    """Searches a bundle's steps. `cases` is the best result so far, also after `run` has raised Stopped."""

    def __init__(self, trials: Trials, options: BisectOptions) -> None:
        self._trials = trials
        self._options = options
        manifest = trials.manifest
        snapshots = snapshots_before(manifest, manifest.suspects[0])
        snapshot = next((snapshot for snapshot in snapshots if snapshot.finite), snapshots[0])
        self.whole = replace(trial_since(manifest, snapshot), device=options.device or manifest.setup.device)
        self.cases: list[FailingSteps] = []
        self.other_failure: Failure | None = None
        self.gave_up: str | None = None  # the reason, if it gave up before its budget was spent

    def run(self) -> None:
        outcome, resume_from, has_passed = self._first_pass()
        if outcome.failure is not None and not matches(self._trials.manifest.cause, outcome.failure):
            self.other_failure = outcome.failure
            return
        while (failure := outcome.failure) is not None:
            self.whole = replace(self.whole, halt_at_silent=self.whole.halt_at_silent or outcome.is_silent)
            must_reach = failure.site if self.whole.shape_only else None
            trial = replace(self.whole.through(failure.serial), must_reach=must_reach)
            case = FailingSteps(failure, trial, flaky=has_passed)
            self.cases.append(case)
            self._reduce(case, outcome)
            if not self._options.find_all:
                return
            rest = self._without(case, resume_from)
            if not rest.steps:
                return
            if sum(not each.samples for each in self.cases) >= _MOST_UNEXPLAINED:
                self.gave_up = f"{_MOST_UNEXPLAINED} steps failed with no sample to blame"
                return
            outcome, further = self._run(rest)
            resume_from = further or rest.snapshot
            has_passed = False
            trial_error = outcome.trial_error or outcome.missing_values
            self.gave_up = f"a trial could not run: {trial_error}" if trial_error else None

    def _run(self, trial: Trial) -> tuple[Outcome, SnapshotInfo | None]:
        outcome, snapshot = run_with_snapshots(self._trials, trial, self._options.find_all)
        if outcome.trial_error and self._trials.stop:
            raise Stopped
        return outcome, snapshot

    def _first_pass(self) -> tuple[Outcome, SnapshotInfo | None, bool]:
        """Run all the steps, in the first mode that can.

        Returns the outcome, the last snapshot on the way, and whether the steps passed at first, which makes a later
        failure flaky.
        """
        trials = self._trials
        options = self._options
        modes = modes_for_many_steps(
            trials.manifest, options.device, trials.runner.size, self.whole.snapshot, options.find_all
        )
        for mode in modes:
            whole = replace(mode.of(self.whole), passes_missing_kernels=mode.shape_only)
            outcome, resume_from = self._run(whole)
            if not mode.shape_only and not (outcome.trial_error and outcome.trial_error.is_the_devices):
                break
            failing = whole.through(outcome.failure.serial) if outcome.failure else None
            if failing and is_reliable_without_weights(trials, failing, outcome):
                self.whole = whole
                return outcome, None, False
        if whole.shape_only:
            unknown = outcome.unknown or "the run's failure does not recur"
            reason = outcome.trial_error or TrialError(TrialErrorKind.UNKNOWN, unknown)
            raise BisectError(f"The steps were run again, but {reason}.")
        self.whole = whole
        has_passed = outcome.passed
        for _ in range(REPEATS - 1):
            if outcome.passed:
                outcome, resume_from = self._run(whole)
        if outcome.trial_error:
            raise BisectError(f"The steps could not be run again: {outcome.trial_error}.")
        return outcome, resume_from, has_passed

    def _reduce(self, case: FailingSteps, outcome: Outcome) -> None:
        """Shrink the case to the steps that its failure needs, check that it recurs, and look for its samples."""
        *earlier, last = case.trial.steps
        by_serial = {info.serial: info for info in earlier}
        whole = case.trial

        def fails(serials: Sequence[int], purpose: str = "searching the steps") -> bool:
            nonlocal outcome
            trial = replace(whole, steps=[*(by_serial[serial] for serial in serials), last])
            tried = self._trials.run(replace(trial, notes_asking=True), purpose)
            if tried.trial_error and self._trials.stop:
                raise Stopped
            if tried.repeats(case.failure) and len(trial.steps) <= len(case.trial.steps):
                case.trial = trial
                outcome = tried
            return tried.repeats(case.failure)

        needed: list[int] = []
        if not case.flaky and not fails([]):
            case.flaky = not earlier or not fails(list(by_serial), "checking that it recurs")
            needed = [] if case.flaky else minimise(list(by_serial), fails)
        case.flaky = case.flaky or not all(fails(needed, "checking that it recurs") for _ in range(REPEATS))
        if case.flaky:
            case.trial = replace(whole, steps=[last])
            return
        case.trial = replace(whole, steps=[*(by_serial[serial] for serial in needed), last])
        if not last.suspect and len(self.cases) == 1 and not whole.halt_at_silent:
            healthy = position(last.step)
            raise BisectError(f"A step that was healthy in the run ({healthy}) fails in trials: {case.failure.problem}")
        if checked_on_device(self._trials, case.trial, outcome).result is Result.REPRODUCED:
            self._find_replacement(case.trial)
            self._ask_judge(case, case.trial, outcome)

    def _find_replacement(self, trial: Trial) -> None:
        """If the loop's very first step fails, look for a later one that passes and so shows that the model fits."""
        failing = trial.steps[-1]
        alike = [info for info in self.whole.steps if info.step.in_loop_of(failing.step)]
        if alike[0].serial != failing.serial:
            return
        for later in alike[1 : 1 + REPEATS]:
            if self._trials.run(replace(trial, steps=[later]), "looking for a healthy step").passed:
                self._trials.batches.cleared.add(later.serial)
                return

    def _ask_judge(self, case: FailingSteps, trial: Trial, outcome: Outcome) -> None:
        assert outcome.failure is not None
        finding = judge(trace_failure(self._trials, Attempt(Result.REPRODUCED, trial, outcome), needs_every_step=True))
        named = [each for each in (finding, *finding.accomplices) if each.suspect and finding.names_samples]
        guilty = sorted(named, key=lambda each: each.suspect.batch.info.serial if each.suspect else 0)
        if self._options.find_all:  # without the earliest, the failure is gone
            guilty = guilty[:1]
        for each in guilty:
            case.samples += [(outcome.failure, sample) for sample in _samples(each)]
        proof = guilty[0].suspect.proof if guilty and guilty[0].suspect else None
        if self._options.find_all and proof and proof.then:
            self._ask_judge(case, *proof.then)

    def _without(self, case: FailingSteps, resume_from: SnapshotInfo | None) -> Trial:
        """Leave out the step that began this failure. Returns what must be run to go on from there."""
        steps = case.trial.steps
        dropped = next((info for info in steps if any(s.step == info.step for _, s in case.samples)), steps[0])
        self.whole = replace(self.whole, steps=_left_out(self.whole.steps, dropped))
        self._trials.batches.unhealthy.add(dropped.serial)
        self._trials.batches.cleared.discard(dropped.serial)
        if resume_from is None or resume_from.serial > dropped.serial:  # it holds what that step did
            return self.whole
        later = [info for info in self.whole.steps if info.serial >= resume_from.serial]
        return replace(self.whole, snapshot=resume_from, steps=later)


def _left_out(steps: list[StepInfo], dropped: StepInfo) -> list[StepInfo]:
    """Return the steps without `dropped`.

    If it applied accumulated gradients, the step before it must do that instead, as an epoch's last step does.
    """
    group = [r for r in steps if r.step.stage == "train" and r.step.global_step == dropped.step.global_step]
    new_last = group[-2] if dropped.accumulate > 1 and len(group) > 1 and group[-1] is dropped else None
    return [replace(r, epoch_length=r.step.batch_idx + 1) if r is new_last else r for r in steps if r is not dropped]


def _samples(finding: Finding) -> list[Sample]:
    culprit = finding.culprit
    suspect = finding.suspect
    assert culprit and culprit.samples and suspect
    loader = loader_name(culprit.step.stage, culprit.step.dataloader_idx, suspect.batch.root)
    indices: Sequence[int | None] = culprit.dataset_indices or [None] * len(culprit.samples)
    return [Sample(culprit.step, loader, *each) for each in zip(culprit.samples, indices, culprit.labels, strict=True)]
