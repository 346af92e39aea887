"""The one judge: it chooses which batches to examine, and makes the checks in their order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from .._report.model import Culprit
from .batches import PEERS, LoaderBatch
from .case import Case
from .checks import batch as batch_checks
from .checks import failure as failure_checks
from .checks import fidelity
from .conclusion import CheckResult, Discovery, Status, failed, passed, unknown
from .finding import Finding
from .isolate import isolate
from .samples import oddness
from .shape import find_too_long
from .suspect import Suspect
from .trials import Stopped

Subject = TypeVar("Subject")

_STOPPED = unknown("The trials were stopped before every check was made.")
_OUTLIER = 10  # times the spread of the other samples
_STEPS_SEARCHED_FOR_OUTLIERS = 64
_MOST_OUTLIERS = 4


class _Outlier(NamedTuple):
    """A row that lies far outside the others."""

    oddness: float
    batch: LoaderBatch
    row: int


def judge(case: Case) -> Finding:
    """Make the checks of the failure, then those of the likeliest batch, and then those of the trials' fidelity."""
    results = make_checks(failure_checks.CHECKS, case)
    if results[-1].status is Status.FAILED:
        outlier = _earlier_outlier(case) if case.divergence else None
        finding = outlier or Finding(results, divergence=case.divergence)
    else:
        finding = _too_long(case) or _likeliest(case)
        finding = replace(finding, results=[*results, *finding.results])
    origin = case.trace.origin
    stack = case.failure.site.forward_calls or (origin.site.forward_calls if origin else [])
    finding = replace(finding, trace=case.outcome.trace, forward_stack=stack)
    return finding.with_results([replace(check(case, finding), check=check.__name__) for check in fidelity.CHECKS])


def make_checks(
    checks: Sequence[Callable[[Subject], CheckResult]], subject: Subject, if_stopped: CheckResult = _STOPPED
) -> list[CheckResult]:
    """Make the checks in their order, up to the first that fails."""
    results = []
    for check in checks:
        try:
            result = check(subject)
        except Stopped:
            result = if_stopped
        results.append(replace(result, check=check.__name__))
        if result.status is Status.FAILED:
            break
    return results


def _examine(suspect: Suspect, hint: int | None = None) -> Finding:
    """Isolate the samples of one batch that cause the failure, and make the checks of a batch."""
    suspect = isolate(suspect, hint)
    # Only the trace can name a sample that the checks have had no time for.
    is_traced = suspect.accused and suspect.is_certain and not suspect.healthy_with_the_value
    unproved = failed("batch" if suspect.holders else None, "No sample could be shown to be the cause.")
    finding = Finding(make_checks(batch_checks.CHECKS, suspect, _STOPPED if is_traced else unproved), suspect=suspect)
    if not finding.names_samples:
        inputs = [hit.path for hit in suspect.hits]
        lead = None if finding.conclusion.blame == "model" else next(iter(suspect.hits), None)
        return replace(finding, candidate=Culprit(suspect.batch.info.step, inputs), lead=lead)
    return replace(finding, candidate=suspect.as_culprit(suspect.inputs), lead=suspect.lead_in(suspect.inputs))


def _likeliest(case: Case) -> Finding:
    """Examine each batch that may be the cause, and return the finding that says most."""
    usual = _candidate_steps(case)
    findings = []
    for serial in case.needed_steps or usual:
        for batch in case.batches_of(serial):
            findings.append(_examine(_suspect(case, batch)))
            if findings[-1].culprit:
                break
    named = [finding for finding in findings if finding.names_samples]
    if case.needed_steps and named:
        # If any of several later samples would do, they are bystanders.
        guilty = [named[0], *(each for each in named[1:] if each.suspect and len(each.suspect.accused) == 1)]
        as_without_a_bisect = [each for each in guilty if each.suspect and each.suspect.batch.info.serial in usual]
        chief = max(as_without_a_bisect or guilty, key=_rarity)
        return replace(chief, accomplices=[each for each in guilty if each is not chief])
    if named:  # of the samples of two steps that fail only together, the one that is unlike the rest of the data
        return named[0] if len(named) == 1 else max(named, key=_rarity)
    with_batch = next((finding for finding in findings if finding.culprit), None)
    return with_batch or _earlier_outlier(case) or next((f for f in findings if f.conclusion.blame), findings[0])


def _candidate_steps(case: Case) -> list[int]:
    """Return the steps that the trace leads to, rather than the one that failed.

    A sample that merely meets what an earlier one left behind is innocent, though replacing it is a cure.
    """
    trace = case.trace
    if nonfinite := [hit.serial for hit in trace.hits if hit.nonfinite]:
        return [min(nonfinite)]
    if trace.origin is not None:
        return [trace.origin.serial]
    copied = [hit.serial for hit in trace.hits if hit.copied]
    reached = [hit.serial for hit in trace.hits if hit.exact or hit.serial == case.failure.serial]
    return list(dict.fromkeys(copied[:1] or reached or [case.failure.serial]))[:3]


def _suspect(case: Case, batch: LoaderBatch) -> Suspect:
    """Make a suspect of the batch, with any other batch that holds the bad value replaced by a healthy one.

    A hook that gathers a whole epoch may have been given bad values by several steps.
    """
    trial = case.trial
    batches = case.trials.batches
    step = batch.info.step
    if step.stage == "train" and batch.info.serial != case.failure.serial:
        # Those that shared its update passed before that could show.
        in_loop = [info for info in batches.steps if info.step.in_loop_of(step)]
        batches.unhealthy |= {info.serial for info in in_loop if info.step.global_step == step.global_step}
    others = {hit.serial for hit in case.holders} - {batch.info.serial}
    if others and not case.needed_steps:
        batches.unhealthy |= others
        peers = {serial: case.batches_of(serial)[0].healthy for serial in others}
        instead = {serial: healthy[0].batch for serial, healthy in peers.items() if healthy}
        trial = replace(trial, batches={**trial.batches, **instead})
    return Suspect(case, trial, batch, case.hits_in(batch))


def _too_long(case: Case) -> Finding | None:
    """Blame a size of the batch if cutting it cures the step, where no element leads to the bad index."""
    excess = case.failure.excess
    if case.trace.hits or not excess:
        return None
    with suppress(Stopped):
        for batch in case.batches_of(case.failure.serial):
            if (found := find_too_long(case.trials, case.trial, batch, excess)) is None:
                continue
            reason = (
                f"The fault is a shape, not a value: dim {found.dim} of {found.paths[0]} is {found.width} long. "
                f"Cut to {found.allowed}, the step passes."
            )
            may_be_a_total = found.width <= (case.failure.size or 0)
            has_own_widths = batch.items is not None and not batch.feed.default_collate
            named = _examine(_suspect(case, batch)) if has_own_widths or may_be_a_total else None
            if named and named.has_found(Discovery.TOGETHER):
                return named
            if named and named.suspect and named.conclusion.confirmed:
                results = [replace(passed(reason), cause=Discovery.TOO_LONG), *named.results]
                return replace(named, results=results, candidate=named.suspect.as_culprit(found.paths))
            return Finding(
                [failed("shape", reason, cause=Discovery.TOO_LONG)],
                Culprit(batch.info.step, found.paths) if found.is_unusual else None,
            )
    return None


def _earlier_outlier(case: Case) -> Finding | None:
    """Look for an earlier sample that lies far outside the others, and whose replacement cures the failure.

    Such a sample can ruin the weights without making them non-finite.
    """
    if case.trial.shape_only or not (case.trace.origin or case.trace.hits):
        return None
    for _, batch, row in sorted(_outliers(case), key=lambda found: -found.oddness)[:_MOST_OUTLIERS]:
        finding = _examine(Suspect(case, case.trial, batch, []), hint=row)
        if finding.suspect and finding.suspect.proof and finding.culprit and finding.culprit.samples == [row]:
            return finding
    return None


def _outliers(case: Case) -> Iterator[_Outlier]:
    trained = [info for info in case.trial.steps if info.step.stage == "train"]
    for info in trained[-_STEPS_SEARCHED_FOR_OUTLIERS:]:
        for batch in case.batches_of(info.serial):
            if (rows := batch.rows) is None:
                continue
            leaves = [rows.layout.leaves[path].movedim(axis, 0) for path, axis in rows.layout.rows.items()]
            sizes = [leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.numel() and leaf.is_floating_point()]
            peers = [peer.rows for peer in batch.healthy[:PEERS] if peer.rows] if rows.size < PEERS else []
            for row in {int(each.double().abs().nan_to_num(0, 0).amax(1).argmax()) for each in sizes}:
                odd = max(oddness(rows, [row], peers).values())
                if odd > _OUTLIER:
                    yield _Outlier(odd, batch, row)


def _rarity(finding: Finding) -> float:
    return finding.suspect.rarity if finding.suspect else 0
