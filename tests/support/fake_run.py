"""A crashed run in memory, with a fake behind the judge's seam. A trial is the call of a function."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch.utils.data import default_collate

from lightning_cudasafe._bundle.manifest import Cause, Feed, Manifest, Setup, SnapshotInfo, StepInfo
from lightning_cudasafe._diagnose.batches import Batches
from lightning_cudasafe._diagnose.case import trace_failure
from lightning_cudasafe._diagnose.conclusion import Status
from lightning_cudasafe._diagnose.judge import judge
from lightning_cudasafe._diagnose.reproduce import Attempt, Result
from lightning_cudasafe._diagnose.trials import Trials
from lightning_cudasafe._ops.failure import Failure
from lightning_cudasafe._ops.provenance import Hit, Trace
from lightning_cudasafe._ops.sites import Site
from lightning_cudasafe._replay.imports import Size
from lightning_cudasafe._replay.trial import Outcome, Trial
from lightning_cudasafe._report.model import Link, Step

SIZE = 10  # of the table that every fake step looks into
BATCH = 4
SETUP = Setup({}, "", "fit", "cpu", "", "32-true", 1, {}, "", [])


@dataclass(frozen=True)
class Moment:
    """What a step may depend on besides its batch."""

    age: int  # the steps that the weights have seen
    seed: int | None


def records(ids):
    """Each has a number that tells it from the others."""
    return [{"x": torch.tensor([index / 100]), "id": torch.tensor(value)} for index, value in enumerate(ids)]


def sound_ids(count=24, **planted):
    """`at9=12` plants 12 at index 9."""
    return [planted.get(f"at{index}", index % 3) for index in range(count)]


def copies(batch, moment):
    return batch["id"]


def computes(batch, moment):
    return batch["id"] + 1


@dataclass
class FakeRun:
    """`step(batch, moment)` gives the indices that it looks up. It is its own Runner."""

    dataset: object
    step: object = copies
    collate: object = default_collate
    batch_size: int = BATCH
    readings: int = 6  # that its bundle holds
    sources: list | None = None
    trace: dict = field(default_factory=dict)  # what to change in each trace
    outcome: dict = field(default_factory=dict)  # and in each outcome
    snapshot: dict = field(default_factory=dict)
    feed: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    size = Size()
    is_interrupted = False

    def __post_init__(self):
        self.batches, self.steps = [], []
        for serial, start in enumerate(range(0, len(self.dataset), self.batch_size)):
            indices = list(range(start, min(start + self.batch_size, len(self.dataset))))
            self.batches.append(self.collate([self.dataset[index] for index in indices]))
            failure = self._failure(serial, self.batches[-1], Moment(serial, None))
            feed = Feed("batch", 0, self.collate is default_collate, len(indices), indices, length=len(self.dataset))
            position = Step("train", 0, serial, 0, serial, 0)
            self.steps.append(StepInfo(serial, position, [replace(feed, **self.feed)], 1, None, 1, bool(failure)))
            if failure:
                return
        raise ValueError("the run does not crash")

    def trials(self, most=None):
        snapshot = replace(SnapshotInfo(0, self.steps[0].step, "full", True, []), **self.snapshot)
        cause = Cause("device_fault", "RuntimeError", "device-side assert", "step", self.steps[-1].step, None)
        serials = [info.serial for info in self.steps]
        manifest = Manifest(2, "", 0, "", cause, SETUP, self.steps, [snapshot], items=serials, collates=[0])
        return Trials(_InMemory(self, replace(manifest, history=self.history)), self, 60, most)

    def case(self, most=None, steps=None, needs_every_step=False, **attempt):
        trials = self.trials(most)
        trial = Trial(trials.manifest.snapshots[0], self.steps[-(steps or 0) :])
        found = Attempt(Result.REPRODUCED, trial, self.run(None, trial, 1, ""), **attempt)
        return trace_failure(trials, found, needs_every_step)

    def judged(self, **options):
        return judge(self.case(**options))

    def run(self, replayer, trial, seconds, purpose):
        runs = [(info.serial, trial.batches.get(info.serial, self.batches[info.serial])) for info in trial.steps]
        runs += [(trial.steps[-1].serial, batch) for batch in trial.further_batches]
        for number, (serial, batch) in enumerate(runs):
            further = max(number + 1 - len(trial.steps), 0)
            moment = Moment(number - further, trial.seed)
            if failure := self._failure(serial, batch, moment):
                trace = None if trial.traced is None else self._trace(serial, batch, moment)
                return replace(Outcome(failure, trace=trace, further_batches=further), **self.outcome)
        return Outcome()

    def ask_the_run(self, question):
        return [self.dataset[index] for index in question.indices]

    def _failure(self, serial, batch, moment):
        try:
            indices = self.step(batch, moment)
        except ValueError:
            return Failure(serial, Site(None, None, None), "exception", "")
        if not (bad := indices[(indices < 0) | (indices >= SIZE)]).numel():
            return None
        excess = max(int(indices.max()) - SIZE + 1, 0) or None
        site = Site("embedding", "table", None)
        return Failure(serial, site, "index_out_of_range", "", int(bad[0]), excess=excess, size=SIZE)

    def _trace(self, serial, batch, moment):
        indices, ids = self.step(batch, moment), batch["id"]
        is_by_element = indices.shape == ids.shape
        mask = (indices < 0) | (indices >= SIZE) if is_by_element else torch.ones_like(ids, dtype=torch.bool)
        element = tuple(mask.nonzero()[0].tolist())
        is_copied = is_by_element and torch.equal(indices, ids)
        chain = [Link("batch['id']", int(ids[element])), *([] if is_copied else [Link("add", None)])]
        hit = Hit(serial, "batch['id']", mask, True, is_copied, False, chain, element)
        return replace(Trace([hit], None, [], False, False), **self.trace)


class _InMemory(Batches):
    def __init__(self, run, manifest):
        super().__init__(Path("no such bundle"), manifest)
        self._run = run
        self.load = lambda file: {"batch": run.batches[int(file[5:13])], "rng": {}}

    def _load_collate(self, loader):
        return self._run.collate

    def items(self, info):
        indices, run = info.feeds[0].indices or (), self._run
        first, *further = ([run.dataset[index] for index in indices] for _ in range(run.readings))
        return {0: {"items": first, "more": further, "sources": run.sources}}


def not_passed(finding):
    """The checks that failed or could not be made, by name."""
    return {result.check: result.status.name for result in finding.results if result.status is not Status.PASSED}


def named(finding):
    """The blame, the dataset indices, and whether they are confirmed."""
    culprit = finding.culprit
    return finding.conclusion.blame, culprit and culprit.dataset_indices, culprit and culprit.confirmed
