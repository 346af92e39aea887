"""Checks that the trials were like the run, in whatever the finding rests on. All of them are made, and last."""

from ..._bundle.manifest import collate_file, items_file
from ..._report.wording import listed
from ..case import Case
from ..conclusion import PASSED, CheckResult, Discovery, failed, unknown
from ..finding import Finding
from ..modes import lacks_weights
from ..reproduce import skipped_steps
from ..suspect import UNUSUAL


def altering_hooks_ran(case: Case, finding: Finding) -> CheckResult:
    """Check that no hook which may change the batch or the gradients was left out, where that could matter.

    A hook that masks labels or zeroes gradients makes samples harmless which fail without it.
    """
    missing = _missing_hooks_that_matter(case, finding)
    if not (missing and finding.conclusion.blame) or _witness_bears_out(case, finding):
        return PASSED
    is_only_one = finding.suspect is not None and _is_proved_alone(finding) and len(finding.suspect.accused) == 1
    is_traced = finding.holds_the_value or _came_through_gradients(case, finding)
    if not (is_only_one and is_traced and _may_have_ended_the_run(case)):
        return failed(None, f"Nobody is accused: {listed(missing, 3)} did not run in the replay, and may prevent this.")
    if case.trials.manifest.cause.device_died:  # its error does not say what failed
        return unknown(f"But {listed(missing, 3)} did not run in the replay, and may prevent this.")
    return PASSED  # no hook has prevented what the run died of


def _missing_hooks_that_matter(case: Case, finding: Finding) -> list[str]:
    blames_bad_weights = finding.conclusion.blame in ("model", "state") and case.outcome.poisoned_at is not None
    matters = {
        "batch": True,
        "values": not finding.holds_the_value,
        "gradients": blames_bad_weights or _came_through_gradients(case, finding),
    }
    return [name for name, kind in case.outcome.hooks.missing_altering_hooks.items() if matters[kind]]


def _came_through_gradients(case: Case, finding: Finding) -> bool:
    origin = case.trace.origin
    return _names_an_earlier_step(case, finding) or (origin is not None and origin.site.backward)


def _names_an_earlier_step(case: Case, finding: Finding) -> bool:
    suspect = finding.suspect
    return finding.culprit is not None and suspect is not None and suspect.batch.info.serial != case.failure.serial


def _is_proved_alone(finding: Finding) -> bool:
    """Whether the step passes without the accused samples. If not, the run may have died of something else."""
    proof = finding.suspect.proof if finding.suspect else None
    return proof is not None and not proof.then and not finding.accomplices


def _witness_bears_out(case: Case, finding: Finding) -> bool:
    """Whether the run, with all its hooks, was seen to fail in the same way, and by each sample that is named."""
    if not case.trials.was_witnessed(case.failure):
        return False
    suspect = finding.suspect
    if suspect is None or not finding.names_samples:
        return not _names_an_earlier_step(case, finding)
    return _is_proved_alone(finding) and (len(suspect.accused) == 1 or suspect.are_all_in_the_operand)


def _may_have_ended_the_run(case: Case) -> bool:
    """Whether the failure is in the run's last step, and has the words of the run's exception if that was one."""
    if case.trials.witnessed is not None:  # it would have borne the failure out
        return False
    manifest = case.trials.manifest
    is_same_error = manifest.cause.kind != "exception" or case.failure.error == manifest.cause.headline
    return case.failure.serial == manifest.suspects[-1].serial and is_same_error


def steps_ran_to_their_end(case: Case, finding: Finding) -> CheckResult:
    """Check that a shape-only replay was not cut short by needing the weights, unless the value is in the batch."""
    outcome = case.outcome
    proof = finding.suspect and finding.suspect.proof
    if not (finding.conclusion.blame and (outcome.is_cut_short or outcome.hooks.unknown)):
        return PASSED
    stale = f"the module's state may not be the run's: without weights, {outcome.unknown}"
    if (proof and proof.then) or not finding.holds_the_value:
        return failed(None, f"Nobody is accused, because {stale}.")
    return unknown(f"But {stale}.") if outcome.has_unchecked_op else PASSED  # the run may have died of that op


def weights_were_the_runs(case: Case, finding: Finding) -> CheckResult:
    """Check that the weights were neither random nor older, unless the value comes from the batch alone."""
    if finding.suspect is None or finding.holds_the_value or (finding.lead and finding.lead.exact):
        return PASSED
    if finding.has_found(Discovery.TOO_LONG):  # cutting the batch was the cure
        return PASSED
    if lacks_weights(case.trial.snapshot) and not case.trial.shape_only:
        return unknown("That was with random weights, which may have a part in it.")
    are_older = skipped_steps(case.trial) and not case.needed_steps and not case.trace.origin
    if are_older and finding.suspect.rarity <= UNUSUAL:
        return unknown("That was with older weights, which may have a part in it.")
    return PASSED


def branch_was_the_runs(case: Case, finding: Finding) -> CheckResult:
    """Check that a step which asks where it runs was also tried on the device."""
    return unknown("But the step may take another branch on a GPU.") if case.is_branch_unchecked else PASSED


def no_evidence_is_lost(case: Case, finding: Finding) -> CheckResult:
    """Check that the bundle still has its items and its collate function.

    The items show whose record a sample is, and the collate function whether the value is its own.
    """
    if finding.suspect is None:
        return PASSED
    batch = finding.suspect.batch
    needed = [
        items_file(batch.info.serial),
        *([] if batch.feed.default_collate else [collate_file(batch.feed.loader)]),
    ]
    if lost := [name for name in needed if name in case.trials.batches.lost]:
        return unknown(f"But the bundle has lost {listed(lost)}, which might have shown that the record is sound.")
    return PASSED


def no_secret_was_read(case: Case, finding: Finding) -> CheckResult:
    """Check that no trial has read the placeholder of a withheld value."""
    if not case.trials.withheld:
        return PASSED
    reason = "The replay read a value that was withheld, so it may have gone another way than the run."
    return failed(None, f"{reason} Nobody is accused.")


CHECKS = (
    altering_hooks_ran,
    steps_ran_to_their_end,
    weights_were_the_runs,
    branch_was_the_runs,
    no_evidence_is_lost,
    no_secret_was_read,
)
