"""Each check, against a fake: a run that it alone stops, and what is then concluded."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from support.fake_run import FakeRun, computes, copies, named, not_passed, records, sound_ids
from torch.utils.data import default_collate

from lightning_cudasafe._diagnose.advice import advise_fix
from lightning_cudasafe._diagnose.checks import batch, failure, fidelity, witness
from lightning_cudasafe._diagnose.conclusion import PASSED, Names, conclude, failed, passed, unknown
from lightning_cudasafe._diagnose.judge import judge, make_checks
from lightning_cudasafe._ops.provenance import Start
from lightning_cudasafe._ops.sites import Site
from lightning_cudasafe._record.triggers import Triggers
from lightning_cudasafe._replay.runner import HookLog
from lightning_cudasafe._report.model import Culprit

BAD = records(sound_ids(at13=12))
BORDERLINE = records([0, 9, 2, 5] * 3 + [1, 8, 2, 0])


def reverses(items):
    return default_collate(items[::-1])


def pads_record_13(items):
    """It writes the bad value, and only beside other items."""
    whole = default_collate(items)
    return whole | {"id": whole["id"].masked_fill((whole["x"][:, 0] == 0.13) & (len(items) > 1), 99)}


class Resamples(list):
    """Whatever it is asked for, it gives its next record."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__((self.reads - 1) % len(self))


def drifts(batch, moment):
    return batch["id"] + 2 * (moment.age >= 3)


def with_lost_items(run):
    case = run.case()
    case.trials.batches.lost = ["items-00000003.safetensors"]
    return judge(case)


OVERFLOW = Start(3, Site("exp", None, None), True, None)
HOOK = HookLog(skipped={"Masks.on_train_batch_start": ""}, altering_hooks={"Masks.on_train_batch_start": "batch"})
GROWING = [(step, 10.0**step, None) for step in range(6)]
AT_STEP_3 = records([0, 1, 2, 9] * 4)

# By check: a finding in which it alone does not pass, its status, and what is concluded.
STOPS = {
    "training_is_stable": (
        lambda: FakeRun(BAD, computes, trace={"hits": []}, history=GROWING).judged(),
        ("FAILED", "model", None, None),
    ),
    "state_was_finite": (lambda: FakeRun(BAD, trace={"poisoned": True}).judged(), ("FAILED", "state", None, None)),
    "value_was_traced": (lambda: FakeRun(BAD, outcome={"trace": None}).judged(), ("FAILED", None, None, None)),
    "fails_with_other_seeds": (
        lambda: FakeRun(BORDERLINE, lambda b, m: b["id"] + (m.seed is None), trace={"random": True}).judged(),
        ("FAILED", "random_draw", None, None),
    ),
    "needs_few_steps": (
        lambda: FakeRun(records(sound_ids(at22=12))).judged(needs_every_step=True),
        ("FAILED", "model", None, None),
    ),
    "some_samples_pass": (lambda: FakeRun(records([12] * 8)).judged(), ("FAILED", "mismatch", None, None)),
    "healthy_batches_pass": (lambda: FakeRun(AT_STEP_3, drifts).judged(), ("FAILED", "model", None, None)),
    "overflow_is_the_samples": (
        lambda: FakeRun(records([0, 8] * 6 + [0, 9, 0, 8]), computes, trace={"origin": OVERFLOW}).judged(),
        ("FAILED", "model", None, None),
    ),
    "swap_cures_the_step": (
        lambda: FakeRun(BAD[:14], lambda b, m: torch.tensor([20 // len(b["id"])]), trace={"hits": []}).judged(),
        ("FAILED", "batch", None, None),
    ),
    "fails_with_older_weights": (
        lambda: FakeRun(records([0, 7, 2, 5] * 3 + [1, 8, 2, 0]), drifts).judged(),
        ("FAILED", "model", None, None),
    ),
    "each_fails_by_itself": (
        lambda: FakeRun(records(sound_ids(at13=9)), lambda b, m: b["id"].sum()[None]).judged(),
        ("FAILED", "batch", None, None),
    ),
    "value_is_the_datasets": (
        lambda: FakeRun(records(sound_ids(at13=2)), collate=pads_record_13).judged(),
        ("UNKNOWN", "sample", [13], None),
    ),
    "record_gives_it_again": (
        lambda: FakeRun(Resamples(records(sound_ids(99, at13=12)))).judged(),
        ("FAILED", "sample", None, None),
    ),
    "altering_hooks_ran": (
        lambda: FakeRun(records(sound_ids(at13=12, at14=255)), outcome={"hooks": HOOK}).judged(),
        ("FAILED", None, None, None),
    ),
    "steps_ran_to_their_end": (
        lambda: FakeRun(BAD, computes, outcome={"is_cut_short": True}).judged(),
        ("FAILED", None, None, None),
    ),
    "weights_were_the_runs": (
        lambda: FakeRun(BAD, computes, trace={"hits": []}, snapshot={"contents": "no_weights"}).judged(),
        ("UNKNOWN", "sample", [13], None),
    ),
    "branch_was_the_runs": (lambda: FakeRun(BAD).judged(is_branch_unchecked=True), ("UNKNOWN", "sample", [13], None)),
    "no_evidence_is_lost": (lambda: with_lost_items(FakeRun(BAD)), ("UNKNOWN", "sample", [13], None)),
    "no_secret_was_read": (
        lambda: FakeRun(BAD, outcome={"withheld": frozenset({"TOKEN"})}).judged(),
        ("FAILED", None, None, None),
    ),
}


def test_every_check_has_a_case():
    assert [*STOPS] == [check.__name__ for module in (failure, batch, fidelity) for check in module.CHECKS]


@pytest.mark.parametrize("check", STOPS)
def test_one_check_stops_an_accusation(check):
    judged, (status, *conclusion) = STOPS[check]
    finding = judged()
    assert (not_passed(finding), named(finding)) == ({check: status}, tuple(conclusion))


@pytest.mark.parametrize(("step", "collate"), [*product([copies, computes], [default_collate, reverses])])
def test_a_bad_record_passes_every_check(step, collate):
    finding = FakeRun(BAD, step, collate).judged()
    assert [result.check for result in finding.results] == [*STOPS]
    assert (not_passed(finding), named(finding)) == ({}, ("sample", [13], True))


def test_with_a_missing_hook_and_no_witness_the_only_value_that_could_kill_the_device_is_not_confirmed():
    assert named(FakeRun(BAD, outcome={"hooks": HOOK}).judged()) == ("sample", [13], None)


def test_a_missing_hook_may_have_prevented_a_failure_before_the_runs_last_step():
    run = FakeRun(BAD, outcome={"hooks": HOOK})
    run.steps.append(replace(run.steps[-1], serial=4))
    run.batches.append(run.batches[0])
    assert named(run.judged()) == (None, None, None)


def test_the_model_is_not_blamed_for_weights_that_a_missing_hook_may_have_kept_finite():
    hooks = HookLog(skipped={"Clips.step": ""}, altering_hooks={"Clips.step": "gradients"})
    assert named(FakeRun(AT_STEP_3, drifts, outcome={"poisoned_at": 2}).judged())[0] == "model"
    assert named(FakeRun(AT_STEP_3, drifts, outcome={"poisoned_at": 2, "hooks": hooks}).judged())[0] is None


def test_a_cached_infinity_does_not_make_a_gradient_hook_matter_to_a_sample():
    hooks = HookLog(skipped={"Clips.step": ""}, altering_hooks={"Clips.step": "gradients"})
    assert named(FakeRun(BAD, computes, outcome={"poisoned_at": 2, "hooks": hooks}).judged()) == ("sample", [13], True)


def test_nor_does_it_excuse_a_missing_hook_that_may_change_the_batch():
    assert named(FakeRun(BAD, computes, outcome={"poisoned_at": 2, "hooks": HOOK}).judged()) == (None, None, None)


def test_a_missing_hook_may_have_changed_what_a_value_is_computed_from():
    assert named(FakeRun(BAD, computes, outcome={"hooks": HOOK}).judged()) == (None, None, None)


@pytest.mark.parametrize("most", [1, 4, 5, 6, 7])
def test_when_trials_run_out_only_the_trace_names_a_record(most):
    assert named(FakeRun(BAD).judged(most=most)) == ("sample", [13], True if most > 4 else None)
    assert named(FakeRun(BAD, computes).judged(most=most)) == (
        ("sample", [13], True) if most > 6 else (None, None, None)
    )


def test_a_total_is_not_confirmed_where_the_step_refuses_a_single_sample():
    def adds_up(batch, moment):
        if len(batch["id"]) == 1:
            raise ValueError("as batch normalisation does")
        return batch["id"].sum()[None]

    assert not_passed(FakeRun(records(sound_ids(at13=9)), adds_up).judged()) == {"each_fails_by_itself": "UNKNOWN"}


@pytest.mark.parametrize("changed", [False, True])
def test_no_index_is_named_for_which_the_dataset_gave_another_record(changed):
    finding = FakeRun(BAD, feed={"changed": changed}, sources=["own", "another's", "own", "own"]).judged()
    assert (finding.culprit.samples, named(finding)) == ([1], ("sample", None, None))


@pytest.mark.parametrize(
    ("samples", "records", "is_first", "blame", "names"),
    [
        ([1], {9: None}, True, "sample", Names.RECORDS),
        ([1], None, False, "sample", Names.RECORDS),
        ([1], {}, False, "sample", Names.SAMPLES),
        (None, {}, False, "batch", Names.BATCH),
        (None, None, False, "batch", Names.BATCH),
        ([0, 1, 2, 3], None, True, "mismatch", Names.BATCH),
        ([0, 1, 2, 3], None, False, "sample", Names.RECORDS),
    ],
)
def test_the_witness_names_what_was_read_again_and_confirms_nothing(samples, records, is_first, blame, names):
    field = witness.Field(Culprit(None, ["batch"], samples), 4, is_first, Triggers(records, {}))
    conclusion = conclude(make_checks(witness.CHECKS, field), is_common=False)
    assert (conclusion.blame, conclusion.names, conclusion.confirmed) == (blame, names, None)


@pytest.mark.parametrize("saved", [1, 6])
def test_a_record_whose_crop_often_misses_the_value_is_still_named(saved):
    class Crops(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += index == 13
            return super().__getitem__(index) | ({"id": torch.tensor(0)} if index == 13 and self.reads % 2 == 0 else {})

    assert named(FakeRun(Crops(BAD), batch_size=8, readings=saved).judged()) == ("sample", [13], True)


def test_the_advice_speaks_of_no_record_that_is_not_named():
    for check, (judged, (_, _, indices, _)) in STOPS.items():
        finding = judged()
        fix = advise_fix(FakeRun(BAD).case().failure, finding) or ""
        assert indices or not ("record" in fix or "skip" in fix), check


def test_the_conclusion_never_says_more_for_a_check_that_did_not_pass():
    draw = random.Random(0)
    kinds = [PASSED, passed("Proved."), unknown("But."), *(failed(blame, "No.") for blame in (None, "model", "batch"))]
    for _ in range(300):
        results = draw.choices(kinds, [8, 2, 1, 1, 1, 1], k=5)
        conclusion = conclude(results, is_common=draw.random() < 0.5)
        reasons = {result.reason for result in results}
        assert bool(conclusion.confirmed) == reasons.isdisjoint({"But.", "No."})
        assert (conclusion.names is Names.RECORDS) == ("No." not in reasons)
        assert "No." not in reasons or "Proved." not in conclusion.explanation
    assert conclude([PASSED], is_common=True) == replace(conclude([PASSED], is_common=False), blame="mismatch")
