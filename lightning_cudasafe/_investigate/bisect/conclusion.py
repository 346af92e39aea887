"""From a hunt's cases to the result, with a bundle and the usual report for the first."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..._bundle.manifest import REPORT, Manifest, read_manifest
from ..._bundle.seal import add_file
from ..._diagnose.failure import Failure
from ..._replay.trial import Stage
from ..._report.bisection import Bisection, Fault, Sample
from ..._report.model import Report, Step, Verdict
from ..._report.wording import counted, position
from ..bench import Bench
from ..diagnosis import diagnose
from ..launch import DEFAULT_TIME_LIMIT, bare_report
from .hunt import REPEATS, Case, Hunt
from .lab import GaveUp, Lab, Stopped
from .reduced import seal_reduced
from .request import Request


def conclude(lab: Lab, hunt: Hunt, stopped: Stopped | None, request: Request) -> Bisection:
    manifest, trials = lab.manifest, lab.trials
    if not hunt.cases:
        return replace(_without_cases(manifest, hunt, stopped, request.is_fresh), trials=trials)
    first = hunt.cases[0]
    healthy = [r for r in manifest.steps if r.serial < first.failure.serial]
    bundle = seal_reduced(lab.folder, manifest, first.trial, healthy, Path(request.options.dirpath))
    report = _undiagnosed(bundle, first)
    if not first.flaky and (stopped is None or isinstance(stopped, GaveUp)):
        lab.reporter.task("diagnosing the reduced case", trials)
        with suppress(Stopped), lab.waiting():
            report = _diagnosed(lab, bundle, request.options.device or "cpu")
    faults = _faults(hunt.cases)
    samples = [sample for fault in faults for sample in fault.samples]
    steps = _steps([record.step for case in hunt.cases for record in case.trial.steps], manifest)
    by_loader = {
        name: _indices([s for s in samples if s.loader == name]) for name in sorted({s.loader for s in samples})
    }
    return Bisection(
        verdict="reproduced",
        explanation=_explanation(hunt.cases, len(steps), stopped, request.options.find_all),
        steps=steps,
        dataset_indices=_indices(samples),
        by_loader={name: indices for name, indices in by_loader.items() if indices is not None},
        faults=faults,
        minimal=stopped is None and not any(fault.flaky for fault in faults),
        flaky=any(fault.flaky for fault in faults),
        trials=trials,
        bundle=str(bundle),
        report=report,
    )


def _without_cases(manifest: Manifest, hunt: Hunt, stopped: Stopped | None, is_fresh: bool) -> Bisection:
    crash = f"{position(manifest.cause.step)}: {manifest.cause.headline}"
    if stopped is not None:
        steps = [record.step for record in hunt.whole.steps if not record.suspect] + [manifest.cause.step]
        text = f"Not minimal: {stopped} during the first pass. The run failed in {crash}"
        return Bisection("replay_failed", text, steps, minimal=False)
    if hunt.other_failure is not None:
        text = f"The trials fail in another way ({hunt.other_failure.problem}), so nobody is accused. The run: {crash}"
        return Bisection("different_failure", text, minimal=False)
    if not is_fresh:
        return Bisection("not_reproduced", f"The recorded steps passed {REPEATS} times on {hunt.whole.device}.")
    text = (
        f"Flaky: the run failed, but its steps then passed {REPEATS} times, so nobody is accused. A callback that "
        f"changes the model or the batch looks the same, since trials run without callbacks. The run: {crash}"
    )
    return Bisection("reproduced", text, [manifest.cause.step], minimal=False, flaky=True)


def _diagnosed(lab: Lab, bundle: Path, device: str) -> Report:
    manifest = read_manifest(bundle)
    stage = Stage(folder=bundle, setup=manifest.setup, fatal=manifest.cause.device_died, model=None)
    report = diagnose(Bench(stage, manifest, lab.processes, DEFAULT_TIME_LIMIT, lambda line: None), device)
    add_file(bundle, REPORT, report.to_json())
    return report


def _undiagnosed(bundle: Path, case: Case) -> Report:
    """It is not saved, so that a later replay's can be."""
    failure = case.failure
    why = "The failure comes and goes" if case.flaky else "The search was stopped"
    verdict: Verdict = "reproduced" if case.trial.device == "cpu" else "device_only"
    return replace(
        bare_report(bundle, read_manifest(bundle), verdict, f"{why}, so there was no diagnosis."),
        step=case.trial.steps[-1].step,
        module=failure.site.module,
        op=failure.site.op,
        rule=failure.rule,
        value=failure.value,
        problem=failure.problem,
        source=failure.site.source,
    )


def _faults(cases: list[Case]) -> list[Fault]:
    groups: list[tuple[Failure, bool, list[Step], list[Sample]]] = []
    for case in cases:
        for failure, samples in [(failure, [sample]) for failure, sample in case.samples] or [(case.failure, [])]:
            group = next((group for group in groups if group[0].is_same(failure) and group[1] == case.flaky), None)
            if group is None:
                groups.append(group := (failure, case.flaky, [], []))
            group[2].extend(record.step for record in case.trial.steps)
            group[3].extend(samples)
    return [
        Fault(
            module=failure.site.module,
            op=failure.site.op,
            rule=failure.rule,
            problem=failure.problem,
            source=failure.site.source,
            steps=list(dict.fromkeys(steps)),
            samples=samples,
            dataset_indices=_indices(samples),
            flaky=flaky,
        )
        for failure, flaky, steps, samples in groups
    ]


def _steps(steps: list[Step], manifest: Manifest) -> list[Step]:
    """In the order in which they ran."""
    chosen = set(steps)
    return [record.step for record in manifest.steps if record.step in chosen]


def _indices(samples: list[Sample]) -> list[int] | None:
    known = {sample.dataset_index for sample in samples if sample.dataset_index is not None}
    return sorted(known) if known or not samples else None


def _explanation(cases: list[Case], steps: int, stopped: Stopped | None, find_all: bool) -> str:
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
