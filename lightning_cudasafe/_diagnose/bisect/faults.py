"""Group what a bisect has found by the way in which it fails."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..._ops.failure import Failure
from ..._report.bisection import Fault, Sample
from ..._report.model import Step


class Occurrence(NamedTuple):
    """One failure, with the steps that it needs and the samples that cause it."""

    failure: Failure
    steps: list[Step]
    samples: list[Sample]
    flaky: bool = False


def faults_of(occurrences: Iterable[Occurrence]) -> list[Fault]:
    faults: list[tuple[Failure, Fault]] = []
    for failure, steps, samples, flaky in occurrences:
        fault = next((fault for like, fault in faults if like.is_same(failure) and fault.flaky == flaky), None)
        if fault is None:
            at = failure.site
            fault = Fault(at.module, at.op, failure.rule, failure.problem, at.source, [], [], None, flaky)
            faults.append((failure, fault))
        fault.steps.extend(step for step in steps if step not in fault.steps)
        fault.samples.extend(samples)
    return [replace(fault, dataset_indices=indices_of(fault.samples)) for _, fault in faults]


def indices_of(samples: list[Sample]) -> list[int] | None:
    """Return the samples' dataset indices, or None if there are samples and none has an index."""
    known = {sample.dataset_index for sample in samples if sample.dataset_index is not None}
    return sorted(known) if known or not samples else None


def indices_by_loader(samples: list[Sample]) -> dict[str, list[int]]:
    names = sorted({sample.loader for sample in samples if sample.dataset_index is not None})
    return {name: indices_of([sample for sample in samples if sample.loader == name]) or [] for name in names}
