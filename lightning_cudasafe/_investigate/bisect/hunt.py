"""Run the steps until one fails, reduce that failure to steps and then samples, and for `find_all` go on past it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..._bundle.containers import is_within
from ..._bundle.manifest import AnchorRecord, StepRecord
from ..._diagnose.failure import Failure
from ..._diagnose.provenance import Hit
from ..._replay.trial import BUSY, FULL, NO_DEVICE, Outcome, Trial
from ..._report.bisection import Sample
from ..._report.wording import position
from ..bench import Share
from ..ladder import anchors_before, matches, roll_from
from ..search import minimise
from .lab import GaveUp, Lab
from .request import BisectError, Options
from .samples import SampleSearch, repeats

REPEATS = 3  # of a result, before it is believed

_MOST_STEPS_FOR_SAMPLES = 4  # a failure that needs more is an accumulation, and no sample's fault
_MOST_UNEXPLAINED = 8
_OTHER_SEEDS = (1, 2, 3)


@dataclass
class Case:
    """The smallest trial so far that gives a failure."""

    failure: Failure
    trial: Trial
    samples: list[tuple[Failure, Sample]] = field(default_factory=list)  # one batch can fail in several ways
    flaky: bool = False
    drew: bool = False  # random numbers
    is_poisoned: bool = False  # an earlier step made the module's state non-finite


class Hunt:
    """`cases` is the best result so far, also once `run` has raised Stopped."""

    def __init__(self, lab: Lab, options: Options) -> None:
        self._lab, self._options, manifest = lab, options, lab.manifest
        anchors = anchors_before(manifest, manifest.suspects[0])
        anchor = next((anchor for anchor in anchors if anchor.finite), anchors[0])
        self.whole = replace(roll_from(manifest, anchor), device=options.device or manifest.setup.device)
        self.cases: list[Case] = []
        self.other_failure: Failure | None = None

    def run(self) -> None:
        outcome, waypoint, has_passed = self._first_pass()
        if outcome.failure is not None and not matches(self._lab.manifest.cause, outcome.failure):
            self.other_failure = outcome.failure
            return
        while (failure := outcome.failure) is not None:
            self.whole = replace(self.whole, halt_at_silent=self.whole.halt_at_silent or outcome.is_silent)
            case = Case(failure, self.whole.through(failure.serial), flaky=has_passed, drew=outcome.drew)
            self.cases.append(case)
            self._reduce(case)
            if not self._options.find_all or not (rest := self._without(case, waypoint)).steps:
                return
            if sum(not each.samples for each in self.cases) >= _MOST_UNEXPLAINED:
                raise GaveUp(f"{_MOST_UNEXPLAINED} steps failed with no sample to blame")
            outcome, further = self._lab.scan(rest)
            waypoint, has_passed = further or rest.anchor, False
            if outcome.trouble:
                raise GaveUp(f"a trial could not run: {outcome.trouble}")

    def _first_pass(self) -> tuple[Outcome, AnchorRecord | None, bool]:
        """The last result says whether the steps also passed."""
        outcome, waypoint = self._lab.scan(self.whole)
        if outcome.trouble in (NO_DEVICE, BUSY, FULL) and self._options.device is None:
            self.whole = replace(self.whole, device="cpu")
            outcome, waypoint = self._lab.scan(self.whole)
        has_passed = outcome.passed
        for _ in range(REPEATS - 1):
            if outcome.passed:
                outcome, waypoint = self._lab.scan(self.whole)
        if outcome.trouble:
            raise BisectError(f"The steps could not be run again: {outcome.trouble}.")
        return outcome, waypoint, has_passed

    def _reduce(self, case: Case) -> None:
        hits = [] if case.flaky else self._reduce_steps(case)
        # Unless the batch holds the bad value itself, a sample that fails only by a random draw is not accused.
        may_be_luck = case.drew and not any(hit.copied or hit.nonfinite for hit in hits)
        is_luck = may_be_luck and not case.flaky and not self._recurs(case, _OTHER_SEEDS)
        if is_luck or not may_be_luck:  # failing with other seeds is recurring too
            case.flaky = case.flaky or not self._recurs(case, [None] * REPEATS)
        if case.flaky:
            case.trial = replace(case.trial, steps=case.trial.steps[-1:])
        elif not case.trial.steps[-1].suspect and len(self.cases) == 1 and not case.trial.halt_at_silent:
            healthy = position(case.trial.steps[-1].step)
            raise BisectError(f"A step that was healthy in the run ({healthy}) fails in trials: {case.failure.problem}")
        elif not is_luck and len(case.trial.steps) <= _MOST_STEPS_FOR_SAMPLES:
            case.samples = list(self._guilty(case, hits))

    def _reduce_steps(self, case: Case) -> list[Hit]:
        """Returns the batch elements that tracing leads to."""
        *earlier, last = case.trial.steps
        by_serial, whole, hits = {record.serial: record for record in earlier}, case.trial, []

        def fails(serials: Sequence[int]) -> bool:
            nonlocal hits
            trial = replace(whole, steps=[*(by_serial[serial] for serial in serials), last])
            # Tracing costs no extra trial, and its hints save those that would halve a batch.
            traced = frozenset([*serials, last.serial]) if len(serials) < _MOST_STEPS_FOR_SAMPLES else None
            outcome = self._lab.run(replace(trial, traced=traced), "searching the steps", len(case.trial.steps))
            if repeats(outcome, case.failure) and len(trial.steps) <= len(case.trial.steps):
                case.trial, hits = trial, outcome.trace.hits if outcome.trace else []
                case.is_poisoned = outcome.poisoned_at is not None
            return repeats(outcome, case.failure)

        if not fails([]):
            case.flaky = not earlier or not self._recurs(case, [None])
            if not case.flaky:
                needed = minimise(list(by_serial), fails)
                case.trial = replace(whole, steps=[*(by_serial[serial] for serial in needed), last])
        return hits

    def _recurs(self, case: Case, seeds: Sequence[int | None]) -> bool:
        trials = (replace(case.trial, seed=seed) for seed in seeds)
        return all(repeats(self._lab.run(trial, "checking that it recurs"), case.failure) for trial in trials)

    def _guilty(self, case: Case, hits: list[Hit]) -> Iterator[tuple[Failure, Sample]]:
        for record in case.trial.steps:
            is_first = record is case.trial.steps[0]
            found = list(self._guilty_in(case, record, hits, is_first))
            yield from found
            # Samples that meet what these left behind are part of the explanation, but are not bad.
            if found and (case.is_poisoned or self._options.find_all):
                return

    def _guilty_in(
        self, case: Case, record: StepRecord, hits: list[Hit], is_first: bool
    ) -> Iterator[tuple[Failure, Sample]]:
        of_any_failure = self._options.find_all and len(case.trial.steps) == 1
        # Later steps may lend samples too, because a donor counts only once it has cured the step.
        for share in self._lab.bench.shares(record.serial, healthy_before=self._lab.manifest.steps[-1].serial + 1):
            if (layout := share.layout) is None:
                continue
            own = [hit for hit in hits if hit.serial == record.serial and is_within(hit.path, share.root)]
            own = [hit for hit in own if hit.copied or hit.nonfinite] or own
            likely = sorted({sample for hit in own for sample in layout.samples_in(hit.path, hit.mask) or ()})
            search = SampleSearch(self._lab, case.trial, case.failure, share, layout)
            causes = search.causes(likely, of_any_failure=of_any_failure)
            if not causes and len(case.trial.steps) == 1:
                causes = search.too_long()
            if is_first or len(causes) == 1:  # if any of several would do, they are bystanders
                yield from ((failure, _sample(share, at)) for failure, group in causes for at in group)

    def _without(self, case: Case, waypoint: AnchorRecord | None) -> Trial:
        """Leave out the step that began this failure. Returns what must be run to go on from there."""
        steps = case.trial.steps
        dropped = next((record for record in steps if any(s.step == record.step for _, s in case.samples)), steps[0])
        self.whole = replace(self.whole, steps=[record for record in self.whole.steps if record is not dropped])
        self._lab.bench.unhealthy.add(dropped.serial)
        if waypoint is None or waypoint.serial > dropped.serial:  # it holds what that step did
            return self.whole
        return replace(self.whole, anchor=waypoint, steps=[r for r in self.whole.steps if r.serial >= waypoint.serial])


def _sample(share: Share, at: int) -> Sample:
    assert share.layout is not None
    step = share.record.step
    parts = [step.stage.replace("sanity_check", "validate"), step.dataloader_idx, share.root != "batch" and share.root]
    loader = " ".join(str(part) for part in parts if part)
    return Sample(step, loader, at, None if share.indices is None else share.indices[at], share.layout.labels(at))
