"""Each way in which a replay differed from the run."""

import platform
from collections.abc import Iterator

import torch

from .._report.model import Caveat
from .._report.wording import listed, position
from .finding import Finding
from .modes import lacks_weights
from .reproduce import Attempt, Result, drew_differently, skipped_steps
from .trials import Trials

_MOST_HOOKS = 3
_MISSING = {
    "no_weights": "The weights did not fit the memory budget",
    "sharded": "The weights were sharded across ranks and not saved",
}


# None of these can make a value that lies in the batch break a rule. Once such a value is confirmed, those of the trial
# are dropped. Those of the setup are only marked as not mattering, since a program may ask what a bundle lacked.
_OF_THE_TRIAL = {"stale_weights", "precision", "random_draws", "hooks"}
_OF_THE_SETUP = {*_MISSING, "no_optimizer_state", "shapes_only", "integer_division", "one_rank", "compiled", "versions"}


def caveats(trials: Trials, attempt: Attempt, finding: Finding | None) -> list[Caveat]:
    is_open = not (finding and finding.conclusion.confirmed and finding.holds_the_value)
    may_be_altered = "batch" in attempt.outcome.hooks.missing_altering_hooks.values()
    harmless = _OF_THE_TRIAL - {"hooks"} if may_be_altered else _OF_THE_TRIAL
    dropped = set() if is_open else harmless
    found = [(code, message) for code, message in _caveats(trials, attempt, finding) if code not in dropped]
    return [Caveat(code, message, is_open or code not in _OF_THE_SETUP) for code, message in found]


def _caveats(trials: Trials, attempt: Attempt, finding: Finding | None) -> Iterator[tuple[str, str]]:
    trial = attempt.trial
    outcome = attempt.outcome
    setup = trials.manifest.setup
    snapshot = trial.snapshot
    if trials.withheld:
        names = listed(sorted(trials.withheld))
        yield "withheld", f"Withheld from the bundle as secret: {names}. The replay read a placeholder instead."
    if skipped_steps(trial):
        yield "stale_weights", f"The weights are from before {position(snapshot.step)}, and lack the later updates."
    if outcome.missing_kernel and outcome.failure:
        yield "missing_kernel", "A kernel has no CPU version, so each step ran only as far as that."
    if trial.shape_only:
        unknown = f" Not all could be checked: {outcome.unknown}." if outcome.unknown else ""
        yield "shapes_only", f"The replay had no weights: what depends on them had only a shape.{unknown}"
    if lacks_weights(snapshot):
        is_unwritten = snapshot.outline and snapshot.contents == "no_weights"
        lack = "The weights had not been written to the bundle" if is_unwritten else _MISSING[snapshot.contents]
        used = ", so random ones were used"
        if is_unwritten:
            used += ", and zeros for large buffers"
        yield snapshot.contents, f"{lack}{'' if trial.shape_only else used}."
    elif snapshot.contents == "no_optimizer_state" and not trial.shape_only:
        yield snapshot.contents, "The optimizer's state did not fit the memory budget, so it started afresh."
    if trials.has_fresh_model:
        yield "fresh_model", "The given model was used, with those saved weights whose shapes fit and new optimizers."
    if setup.precision.endswith("-mixed") and not trial.autocast:
        yield "precision", f"The run used {setup.precision}, and the replay float32."
    if drew_differently(trials, trial, outcome):
        yield "random_draws", "Random numbers that the run drew on the device were drawn differently on the CPU."
    if outcome.divided_by_zero:
        yield "integer_division", "An integer was divided by zero. A device lets that pass, so the replay did too."
    unsaved = [name for name in snapshot.placeholders if name != "Trainer"]  # the replay has its own
    if unsaved and attempt.result is not Result.REPRODUCED:  # else any use of one has a caveat of its own
        yield "placeholders", f"Not saved, and replaced by placeholders: {listed(unsaved)}."
    if setup.world_size > 1:
        others = "without the others' gradients. What it gathers or sums is copies of its own tensors"
        yield "one_rank", f"One rank of {setup.world_size} was replayed, {others}."
    if trials.batches.lost:
        yield "lost_files", f"Missing or damaged, and so not used: {listed(trials.batches.lost)}."
    if setup.compiled:
        yield "compiled", "The replay ran without torch.compile, which has its own kernels and random numbers."
    if attempt.is_branch_unchecked or (outcome.asked_for_cuda and attempt.result is not Result.REPRODUCED):
        yield "cuda_branch", "The step asks whether it is on a GPU, and could not be tried on one."
    if trials.manifest.cause.kind == "abort" and attempt.result is Result.REPRODUCED:
        yield "unknown_death", "The process died without saying why, so something else may have killed it."
    here = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name, version in here.items():
        if version.split(".")[:2] != setup.versions[name].split(".")[:2]:
            yield "versions", f"The run had {name} {setup.versions[name]}, and the replay {version}."
    for name, reason in list(outcome.hooks.skipped.items())[:_MOST_HOOKS]:
        yield "hooks", f"{name} could not run in the replay ({reason})."
    layout = finding.suspect.batch.layout if finding and finding.suspect and finding.names_samples else None
    if layout and layout.assumed and not (finding and finding.culprit and finding.culprit.dataset_indices):
        yield "sample_axis", "The loader does not say how many samples a batch has, so that was read from its shapes."
