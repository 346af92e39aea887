"""Checks of one batch and the samples that were isolated in it. They end at the first that fails."""

from dataclasses import replace

from ..._data.records import ANOTHERS, is_the_records
from ..._ops.edits import others_than
from ..._ops.layout import is_same_batch, leaves_of
from ..._report.model import Blame
from ..._report.wording import listed, position
from ..conclusion import PASSED, CheckResult, Discovery, failed, passed, unknown
from ..divergence import DIVERGED
from ..modes import snapshots_before
from ..samples import Items, Rows
from ..suspect import Suspect

_MOST_TRIED_ALONE = 8  # samples
_MOST_READ_AGAIN = 3  # records that are worth new readings and trials
_MOST_COMPARED = 8  # other records that are read for comparison
_SHORT_BATCH = "This batch is smaller than the others. Take sizes from the batch itself, or pass drop_last=True."


def some_samples_pass(suspect: Suspect) -> CheckResult:
    """Check that a batch has passed, or that some row of this one is sound."""
    if suspect.proof is not None or not suspect.has_only_bad_rows:
        return PASSED
    return failed("mismatch", "Every sample breaks the rule, and no batch has passed, so none is singled out.")


def healthy_batches_pass(suspect: Suspect) -> CheckResult:
    """Check that healthy batches pass in this step's place. If one fails, the model has changed since it passed."""
    failure = suspect.case.failure
    failing = [peer for peer, outcome in suspect.controls if outcome.fails_like(failure)]
    may_be_an_earlier_step = failure.site.hook and len(suspect.trial.steps) > 1 and not suspect.accused
    if not failing or may_be_an_earlier_step:
        return PASSED
    return _models_fault(suspect, f"a healthy batch ({position(failing[0].info.step)}) fails here too")


def overflow_is_the_samples(suspect: Suspect) -> CheckResult:
    """Check that a sample which overflows lies outside the range of the others."""
    origin = suspect.case.trace.origin
    batch = suspect.batch
    if origin is None or not origin.is_overflow or not suspect.is_the_batchs_doing:
        return PASSED
    has_no_peer = batch.feed.size == 1 and not batch.healthy
    if suspect.accused and (suspect.rarity > 1 or has_no_peer):
        return PASSED
    return failed("model", "The step overflows on ordinary samples, so the weights have probably diverged.", DIVERGED)


def swap_cures_the_step(suspect: Suspect) -> CheckResult:
    """Check that replacing the accused samples cures the step, and that replacing the others does not."""
    batch = suspect.batch
    accused = suspect.accused
    proof = suspect.proof
    if proof is not None and suspect.prover is not None:
        noun = "samples" if len(accused) > 1 else "sample"
        which = f"{noun} {listed([each.position for each in accused])}"
        then = "the step passes" if batch.info.serial == suspect.case.failure.serial else "the later step passes"
        then = "the step gets past this op, though it then fails in another way" if proof.then else then
        control = "; with the others replaced, it still fails" if len(accused) < suspect.prover.samples.size else ""
        return passed(f"With {which} replaced, {then}{control}.")
    if accused:
        return unknown("Traced element by element. No trial could confirm or refute it.")
    sizes = [peer.feed.size or 0 for peer, _ in suspect.controls]
    fix = _SHORT_BATCH if sizes and (batch.feed.size or 0) < min(sizes) and not suspect.holders else None
    if batch.rows is None or suspect.traced_rows is None:
        reason = "Which elements of this batch belong to which sample is not known."
    elif suspect.controls and all(outcome.passed for _, outcome in suspect.controls):
        reason = "A healthy batch passes in this step's place, but no sample could be singled out."
    else:
        reason = "No sample could be shown to be the cause."
    return failed("batch" if suspect.is_the_batchs_doing else None, reason, fix)


def fails_with_older_weights(suspect: Suspect) -> CheckResult:
    """Check that the batch of an ordinary sample also fails with the oldest saved weights.

    When the module drifts or fills up, some ordinary sample has to be the first to fail.
    """
    case = suspect.case
    info = suspect.batch.info
    oldest = snapshots_before(case.trials.manifest, info)[0]
    is_alone = info.serial == case.failure.serial and not case.failure.site.hook and len(case.needed_steps) <= 1
    if not (suspect.is_ordinary and is_alone and oldest.serial < info.serial):
        return PASSED
    if not case.trials.run(replace(suspect.trial, snapshot=oldest, steps=[info]), "trying earlier weights").passed:
        return PASSED
    return _models_fault(
        suspect, f"this batch is ordinary, and passes with the module as it was at {position(oldest.step)}"
    )


def each_fails_by_itself(suspect: Suspect) -> CheckResult:
    """Check that each accused sample fails in another place, and does not pass in a batch of its own.

    Where a batch's total passes a limit, taking out any large sample is a cure, and none of them is the cause.
    """
    proof = suspect.proof
    prover = suspect.prover
    if proof is None or prover is None:
        return PASSED
    tried = [] if suspect.holders else proof.samples[:_MOST_TRIED_ALONE]
    if any(len(cause) > 1 for cause in proof.causes) or not all(map(prover.fails_by_itself, tried)):
        reason = "No one sample is the cause: they fail together, so none is accused."
        return failed("batch", reason, cause=Discovery.TOGETHER)
    if suspect.may_be_a_total and not all(prover.alone(sample).fails_like(suspect.case.failure) for sample in tried):
        return unknown("But the step does not run on one sample, so they may only fail together.")
    return PASSED


def value_is_the_datasets(suspect: Suspect) -> CheckResult:
    """Check that the bad value came from the dataset, and was not made by the collate function or the loop."""
    batch = suspect.batch
    matcher = suspect.batch.matcher
    places = [each.item for each in suspect.accused if each.item is not None]
    if suspect.prover is not None and isinstance(suspect.prover.samples, Items):
        items = suspect.prover.samples
        if not suspect.holders or any(suspect.holds_the_value(items, at) or not items.fields(at) for at in places):
            return PASSED
        # A collate function may shift a value, as it does the edges of a graph, which is then bad without that too.
        if all(suspect.prover.alone(at).fails_like(suspect.case.failure) for at in places):
            return PASSED
        reason = "But the value is the collate function's, so the record may be sound."
        return replace(unknown(reason), cause=Discovery.ADDED)
    if not batch.feed.changed or all(
        matcher
        and batch.items
        and each.item is not None
        and (
            suspect.holds_the_value(batch.items, each.item)
            or matcher.is_whole(each.position, each.item, suspect.inputs)
        )
        for each in suspect.accused
    ):
        return PASSED
    reason = "But the batch was changed after the DataLoader gave it, so the record may be sound."
    return replace(unknown(reason), cause=Discovery.ADDED)


def record_gives_it_again(suspect: Suspect) -> CheckResult:
    """Check that the dataset gives the fault again for that index: always, or too often for chance.

    A dataset may give another record for one that does not load, mix others in, or draw its records at random.
    """
    batch = suspect.batch
    places = [each.item for each in suspect.accused if each.item is not None]
    if any(batch.source_of(place) == ANOTHERS for place in places):
        return failed("sample", "The dataset gave another record than it was asked for, so none is named.")
    if not batch.feed.indices or batch.feed.changed:  # a changed row has an index only where it matches that item
        return PASSED
    if len(places) < len(suspect.accused):
        return failed("sample", "Which record that is could not be shown.")
    if batch.items is None or all(_comes_again(suspect, batch.items, place, places) for place in places):
        return PASSED
    reason = "Read again, the dataset does not give the same for that index, so no record is named."
    blame: Blame = "batch" if _was_proved_with_other_items(suspect) else "sample"
    return failed(blame, reason, cause=Discovery.NOT_GIVEN_AGAIN)


def _was_proved_with_other_items(suspect: Suspect) -> bool:
    """Whether the swaps used other items than the run had, because the dataset or the collate function is random."""
    swapped = suspect.prover and suspect.prover.samples
    return isinstance(swapped, Items) and not is_same_batch(swapped.with_replacements({}), suspect.batch.batch)


def _comes_again(suspect: Suspect, items: Items, place: int, accused: list[int]) -> bool:
    """Whether further readings of the item at `place` have the fault too, while those of other items do not."""
    if items.alone[place] is None:  # its collate function refuses a single item, so the readings cannot be compared
        return True
    # A reading in which the accused were picked for failing is no evidence for them.
    first = 1 if _was_proved_with_other_items(suspect) else 0
    is_worth_more = place in accused[:_MOST_READ_AGAIN]
    # A sample may be accused for a later call, in a field that the trace has not reached.
    is_traced_row = suspect.batch.feed.default_collate and place in (suspect.traced_rows or [place])
    is_by_value = suspect.holders and (is_traced_row or suspect.holds_the_value(items, place))
    if not (is_by_value or (is_worth_more and suspect.prover)):
        return True

    def has_the_fault(reading: Items, places: list[int]) -> bool:
        if is_by_value:
            return any(suspect.holds_the_value(reading, at) for at in places)
        return (places == [place] and _is_as_proved(suspect, items, reading, place)) or _fails(suspect, reading, places)

    def of_others() -> list[bool]:
        others = others_than(accused, items.size)[:_MOST_COMPARED]
        return [has_the_fault(each, others) for each in suspect.readings_of(items, others) if others] * len(others)

    readings = suspect.readings_of(items, [place]) if is_worth_more else items.readings
    return is_the_records([has_the_fault(each, [place]) for each in readings[first:]], of_others)


def _is_as_proved(suspect: Suspect, items: Items, reading: Items, place: int) -> bool:
    """Whether this reading of an item is the very sample that the swaps were made with."""
    batch = suspect.batch
    is_the_row = batch.matcher and (not batch.feed.default_collate or batch.matcher.is_whole(place, place))
    was_swapped = suspect.prover is not None and suspect.prover.samples is items
    return bool(was_swapped or is_the_row) and is_same_batch(reading.alone[place], items.alone[place])


def _fails(suspect: Suspect, reading: Items, places: list[int]) -> bool:
    """Whether the step fails with these items of that reading, among healthy samples."""
    prover = suspect.prover
    layout = suspect.batch.layout
    assert prover is not None
    if isinstance(prover.samples, Items):
        return prover.fails_among_replacements({place: (reading, place) for place in places})
    if layout is None:
        return False
    batch = reading.with_replacements({})
    if batch is None:
        return False
    rows = Rows(replace(layout, batch=batch, leaves=leaves_of(batch, reading.root)), None, is_whole_batch=False)
    return prover.fails_among_replacements({place: (rows, place) for place in places})


def _models_fault(suspect: Suspect, evidence: str) -> CheckResult:
    state = suspect.case.trace.state
    source = f" The value comes from {listed(state, 3)}." if state else ""
    return failed("model", f"The model is at fault, not a sample: {evidence}.{source}")


CHECKS = (
    some_samples_pass,
    healthy_batches_pass,
    overflow_is_the_samples,
    swap_cures_the_step,
    fails_with_older_weights,
    each_fails_by_itself,
    value_is_the_datasets,
    record_gives_it_again,
)
