"""A whole bisect: the search, then its result, with a bundle and the usual report for the first case."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._bundle.manifest import REPORT, Manifest, loader_name, read_manifest
from ..._bundle.saving import add_file
from ..._replay import guard
from ..._report.bisection import Bisection, Sample
from ..._report.model import Verdict
from ..._report.report import Report
from ..._report.wording import counted, position
from ..._util import secrets
from ..batches import Batches
from ..diagnosis import diagnose, report_of
from ..options import DEFAULT_TIME_LIMIT, BisectOptions
from ..trials import Stopped, Trials
from .faults import Occurrence, faults_of, indices_by_loader, indices_of
from .reduced import save_reduced
from .steps import REPEATS, FailingSteps, StepSearch


def bisect(trials: Trials, options: BisectOptions, is_fresh: bool) -> Bisection:
    return secrets.known().scrub_fields(_bisect(trials, options, is_fresh))


def _bisect(trials: Trials, options: BisectOptions, is_fresh: bool) -> Bisection:
    search = StepSearch(trials, options)
    manifest = trials.manifest
    with suppress(Stopped):
        search.run()
    stopped = trials.stop.value if trials.stop else search.gave_up
    if not search.cases:
        return replace(_without_cases(manifest, search, stopped, is_fresh), trials=trials.count)
    first = search.cases[0]
    healthy = [r for r in manifest.steps if r.serial < first.failure.serial or r.serial in trials.batches.cleared]
    marked = replace(manifest, is_reduced=not (first.flaky or trials.stop))
    bundle = guard.unguarded(save_reduced, trials.folder, marked, first.trial, healthy, Path(options.dirpath))
    guard.keep_readable(bundle)
    reduced = Trials(Batches(bundle, read_manifest(bundle)), trials.runner, DEFAULT_TIME_LIMIT)
    report = _report(reduced, first, options, bool(trials.stop))
    faults = faults_of(each for case in search.cases for each in _occurrences(case))
    samples = [sample for fault in faults for sample in fault.samples]
    needed = {info.serial for case in search.cases for info in case.trial.steps}
    steps = [info.step for info in manifest.steps if info.serial in needed]
    return Bisection(
        verdict="reproduced",
        explanation=_explanation(search.cases, len(steps), stopped, options.find_all),
        steps=steps,
        dataset_indices=indices_of(samples),
        by_loader=indices_by_loader(samples),
        faults=faults,
        minimal=stopped is None and not any(fault.flaky for fault in faults),
        flaky=any(fault.flaky for fault in faults),
        trials=trials.count,
        bundle=str(bundle),
        report=report,
        datasets=_marks(manifest, samples),
    )


def _without_cases(manifest: Manifest, search: StepSearch, stopped: str | None, is_fresh: bool) -> Bisection:
    crash = f"{position(manifest.cause.step)}: {manifest.cause.headline}"
    if stopped is not None:
        steps = [info.step for info in search.whole.steps if not info.suspect] + [manifest.cause.step]
        text = f"Not minimal: {stopped} during the first pass. The run failed in {crash}"
        return Bisection("replay_failed", text, steps, minimal=False)
    if (other := search.other_failure) is not None:
        text = f"The trials fail in another way ({other.problem}), so nobody is accused. The run: {crash}"
        return Bisection("different_failure", text, minimal=False)
    if not is_fresh:
        return Bisection("not_reproduced", f"The recorded steps passed {REPEATS} times on {search.whole.device}.")
    text = f"Flaky: the run failed, but its steps then passed {REPEATS} times, so nobody is accused. The run: {crash}"
    return Bisection("reproduced", text, [manifest.cause.step], minimal=False, flaky=True)


def _report(reduced: Trials, case: FailingSteps, options: BisectOptions, was_stopped: bool) -> Report:
    if not (case.flaky or was_stopped):
        report = diagnose(reduced, options.device or "cpu")
        if not reduced.stop:
            named = (report.culprit.samples or []) if report.culprit else []
            if report.verdict != "replay_failed" and not any(sample.position in named for _, sample in case.samples):
                case.samples = []  # on another device, or among other replacements, the judge does not name them
            guard.unguarded(add_file, reduced.folder, REPORT, report.to_json())
            return report
    why = "The failure comes and goes" if case.flaky else "The search was stopped"
    verdict: Verdict = "reproduced" if case.trial.device == "cpu" else "device_only"
    failure = replace(case.failure, serial=reduced.manifest.steps[-1].serial)
    # It is not saved in the bundle, so that a later replay's report can be.
    return report_of(reduced, verdict, f"{why}, so there was no diagnosis.", failure)


def _occurrences(case: FailingSteps) -> list[Occurrence]:
    """Return one for each sample, since a batch can fail in several ways, or else one for the steps alone."""
    steps = [info.step for info in case.trial.steps]
    of_samples = [Occurrence(failure, steps, [sample], case.flaky) for failure, sample in case.samples]
    return of_samples or [Occurrence(case.failure, steps, [], case.flaky)]


def _marks(manifest: Manifest, samples: list[Sample]) -> dict[str, dict[str, Any]]:
    """Return each dataset's length and columns, and where the accused indices lead in the innermost datasets."""
    marks: dict[str, dict[str, Any]] = {}
    feeds = {info.step: info.feeds for info in manifest.steps}
    for sample in samples:
        step = sample.step
        for feed in feeds[step]:
            if feed.indices and sample.loader == loader_name(step.stage, step.dataloader_idx, feed.path):
                mark = marks.setdefault(sample.loader, {"length": feed.length, "within": {}})
                if feed.columns:
                    mark.setdefault("columns", feed.columns)
                pairs = zip(feed.indices, feed.within or feed.indices, strict=True)
                mark["within"] |= {str(index): inner for index, inner in pairs if index == sample.dataset_index}
    return marks


def _explanation(cases: list[FailingSteps], steps: int, stopped: str | None, find_all: bool) -> str:
    samples = sum(len(case.samples) for case in cases)
    found = (f"{counted(samples, 'sample')} in " if samples else "") + counted(steps, "step")
    if stopped is not None:
        return f"{'Incomplete' if find_all else 'Not minimal'}, because {stopped}. So far: {found}."
    if all(case.flaky for case in cases):
        return "Flaky: the same steps, from the same state, both fail and pass, so nobody is accused."
    text = f"Found {found}." if find_all else f"Reduced to {found}."
    if not samples:
        return f"{text} No sample could be shown to be the cause."
    unexplained = sum(not case.samples for case in cases)
    return f"{text} For {counted(unexplained, 'fault')}, no sample could be blamed." if unexplained else text
