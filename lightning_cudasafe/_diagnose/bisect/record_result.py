"""What a search through a script's own loop has found, as a Bisection with a report."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..._report.bisection import Bisection, Sample
from ..._report.model import Culprit, Prevalence, Record
from ..._report.report import Report
from ..._report.wording import counted
from ..conclusion import CheckResult, failed
from ..count import Count, bad_values, count_of, earlier_count
from ..finding import Finding
from ..reports import with_finding
from .faults import Occurrence, faults_of, indices_by_loader, indices_of
from .records import Answer, FailingBatches, Needs, RecordSearch, Seen, search

_UNFINISHED = failed(None, "The search was stopped before it had tried the records of this batch.")


class _Proved(NamedTuple):
    """A record that was shown to fail, with its failure and the check that showed it."""

    sample: Sample
    seen: Seen
    result: CheckResult


def result_of(state: RecordSearch, stopped: str | None, of_the_crash: Report | None = None) -> Bisection:
    """Turn the search's state into its result.

    `stopped` says why the search did not end by itself. `of_the_crash` is the report to add the finding to.
    """
    if not state.failures:
        if stopped:
            return Bisection("replay_failed", f"No step had failed when {stopped}.", minimal=False)
        return Bisection("not_reproduced", "No step failed.")
    answers = [_answer(each) for each in state.failures]
    proved = []
    for failing, answer in zip(state.failures, answers, strict=True):
        proved += _proved(state, failing, answer)
    samples = [each.sample for each in proved]
    by_loader = indices_by_loader(samples)
    steps = [sample.step for sample in samples] or [batch.step for batch in state.failures[0].batches]
    found = f"Found {counted(len(samples), 'record')}." if samples else answers[0].result.reason
    return Bisection(
        verdict="reproduced",
        explanation=f"{found} That may not be all, because {stopped}." if stopped else found,
        steps=list(dict.fromkeys(steps)),
        dataset_indices=indices_of(samples),
        by_loader=by_loader,
        faults=faults_of(Occurrence(each.seen.failure, [each.sample.step], [each.sample]) for each in proved),
        minimal=stopped is None,
        trials=state.trials,
        report=_report(state, proved, answers[0].result, of_the_crash),
        datasets={name: state.marks[name] for name in by_loader if name in state.marks},
    )


def _answer(failing: FailingBatches) -> Answer:
    with suppress(Needs):
        return search(failing)
    return Answer(_UNFINISHED, {})


def _proved(state: RecordSearch, failing: FailingBatches, answer: Answer) -> list[_Proved]:
    found = []
    for index, seen in answer.guilty.items():
        step, indices = next(batch for batch in failing.batches if index in batch.indices)
        labels = _labels(index, state.records.get((str(failing.loader), index)))
        sample = Sample(step, str(failing.loader), indices.index(index), index, labels)
        found.append(_Proved(sample, seen, answer.result))
    return found


def _labels(index: int, record: Record | None) -> dict[str, str]:
    """Return the record's fields, and its own index where a split makes that differ from the dataset index."""
    if record is None:
        return {}
    fields = {name: str(value) for name, value in record.fields.items()}
    if record.index != index:
        fields[f"index in {record.dataset}"] = str(record.index)
    return fields


def _report(state: RecordSearch, proved: list[_Proved], otherwise: CheckResult, base: Report | None) -> Report | None:
    if not proved:
        seen = state.failures[0].seen
        return seen and with_finding(seen.report, seen.failure, Finding([otherwise]))
    sample, seen, result = proved[0]
    alike = [each for each in proved if each.sample.loader == sample.loader and each.seen.failure.is_same(seen.failure)]
    first = [each.sample for each in alike if each.sample.step == sample.step]
    indices = [each.dataset_index for each in first if each.dataset_index is not None]
    keys = [(sample.loader, index) for index in indices]
    records = [state.records[key] for key in keys] if all(key in state.records for key in keys) else []
    places = [each.position for each in first]
    inputs = base.culprit.inputs if base and base.culprit else []
    candidate = Culprit(sample.step, inputs, places, indices, records=records)
    report = replace(base or seen.report, step=sample.step, element=None)
    count = _count(state, alike) if state.find_all else earlier_count(base, report)
    judged = with_finding(report, seen.failure, Finding([result], candidate, count=count))
    if base and base.culprit and base.culprit.dataset_indices == indices:  # the witness has shown more of that record
        kept = ("chain", "picture", "fix", "model_fix", "checked_fields")
        return replace(judged, **{name: getattr(base, name) for name in kept})
    return judged


def _count(state: RecordSearch, alike: list[_Proved]) -> Count:
    loader = alike[0].sample.loader
    failure = alike[0].seen.failure
    size = max(len(batch.indices) for each in state.failures if each.loader == loader for batch in each.batches)
    checked = state.totals.get(loader) or max(state.batches_swept.get(loader, 0) * size, size, len(alike))
    length = state.marks.get(loader, {}).get("length")
    failing = {each.sample.dataset_index or 0: bad_values(each.seen.failure) for each in alike}
    expected = len(alike) * max((length or 0) / checked, 1)  # an estimate, unless the sweep has ended
    return count_of(failure, failing, Prevalence(len(alike), checked, loader in state.totals), expected, length)
