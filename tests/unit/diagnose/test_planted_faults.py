"""Seeded faults of every kind in a fake run. The judge and the count give the right answer, or none."""

import os
import random
import time
from dataclasses import replace

import pytest
from support.fake_run import SIZE, FakeRun, computes, copies, named, records
from torch.utils.data import default_collate

from lightning_cudasafe._data.screening import Screening
from lightning_cudasafe._diagnose.count import Trier, count_records, needed_size
from lightning_cudasafe._diagnose.samples import Items

LENGTH = 60
COLLATES = [default_collate, lambda items: default_collate(sorted(items, key=lambda item: int(item["id"])))]


def for_seeds(count):
    """All in one test, since a fork for each would take longer than they do. PLANTED_SEEDS asks for more."""

    def decorate(check):
        def test():
            for seed in range(int(os.environ.get("PLANTED_SEEDS", count))):
                print("seed", seed)
                check(seed)

        return test

    return decorate


def drawn(seed, bad_count):
    draw = random.Random(seed)
    ids = [draw.randrange(SIZE - 2) for _ in range(LENGTH)]
    bad = sorted(draw.sample(range(LENGTH), bad_count))
    for index in bad:
        ids[index] = draw.choice([SIZE, SIZE + 3, 999])
    options = {"step": draw.choice([copies, computes]), "collate": draw.choice(COLLATES)}
    return draw, ids, bad, options | {"batch_size": draw.choice([1, 3, 6])}


def counted(run, finding, values=None):
    own, batch = finding.culprit.dataset_indices, finding.suspect.batch
    others = [index for index in range(len(run.dataset)) if index not in own]
    saved = {"indices": others, "items": [run.dataset[index] for index in others]}
    screening = Screening(len(run.dataset), 0, len(run.dataset) - len(values) if values else 0, values, saved)
    trier = Trier(finding.suspect, Items(saved, run.collate, others, batch.batch, "batch"), time.monotonic() + 60)
    return count_records(finding.suspect.case.failure, own, screening, trier)


@for_seeds(24)
def test_bad_records_are_named_and_counted_exactly(seed):
    _, ids, bad, options = drawn(seed, [1, 1, 3, 9][seed % 4])
    run = FakeRun(records(ids), **options)
    finding = run.judged()
    blame, indices, confirmed = named(finding)
    has_no_sound_sample = len(run.steps) == 1 and set(bad) >= set(range(options["batch_size"]))
    if has_no_sound_sample and indices is None:  # then nothing can take a bad one's place
        return
    assert (blame, sorted(indices)) == ("sample", [index for index in bad if index in run.steps[-1].feeds[0].indices])
    assert confirmed or has_no_sound_sample
    count = counted(run, finding)
    assert [trigger.dataset_index for trigger in count.triggers] == bad
    assert (count.prevalence.records, count.prevalence.complete, count.is_common) == (len(bad), True, len(bad) > 3)
    is_own_outlier = finding.suspect.case.failure.value >= 999
    assert 999 in ids or count.needed_size == max(ids) + 1 + (options["step"] is computes)
    assert (count.needed_size > 999) == is_own_outlier


class DrawsAtRandom(list):
    def __getitem__(self, index):
        return super().__getitem__(self.draw.randrange(len(self)))


@for_seeds(24)
def test_no_index_is_named_in_a_dataset_that_draws_at_random(seed):
    draw, ids, _, options = drawn(seed, [6, 18][seed % 2])
    dataset = DrawsAtRandom(records(ids))
    dataset.draw = draw
    assert named(FakeRun(dataset, readings=draw.choice([1, 6]), **options).judged())[1:] == (None, None)


@for_seeds(8)
def test_nobody_is_named_where_a_total_passes_a_limit(seed):
    draw = random.Random(seed)
    ids = [draw.choice([0, 1, 1, 2, 6]) for _ in range(4 * LENGTH)]
    finding = FakeRun(records(ids), lambda batch, moment: batch["id"].sum()[None], draw.choice(COLLATES)).judged()
    assert (finding.names_samples, finding.conclusion.confirmed) == (False, None)


@for_seeds(8)
def test_no_record_is_blamed_where_the_model_drifts(seed):
    draw, ids, _, options = drawn(seed, 0)
    late = draw.randint(2, 5)
    options["step"] = lambda batch, moment: batch["id"] + 4 * (moment.age >= late)
    run = FakeRun(records(ids), **options)
    finding = run.judged()
    if finding.names_samples:  # no earlier record was like it, so only the count can tell
        finding = replace(finding, count=counted(run, finding))
    assert finding.conclusion.blame in ("model", "mismatch")


@pytest.mark.parametrize(
    ("values", "size"), [([10, 12, 40], 41), ([10, 255], 11), ([10, 9999], 11), ([10, 90, 200, 255], 256)]
)
def test_the_size_that_is_needed_leaves_outliers_out(values, size):
    assert needed_size(FakeRun(records([0, 1, 2, 10])).case().failure, values) == size


def test_records_that_only_add_to_a_total_are_not_counted_with_one_that_passes_it_alone():
    run = FakeRun(records([0, 1, 0, 1, 0, 12, 0, 0] + [0, 0, 0, 6] * 5), lambda batch, moment: batch["id"].sum()[None])
    assert [trigger.dataset_index for trigger in counted(run, run.judged()).triggers] == [5]


def test_records_whose_value_the_step_masks_are_not_counted_and_the_others_need_no_trial_each():
    dataset = records([-1 if index % 5 == 4 else 11 if index % 5 == 2 and index > 5 else 0 for index in range(200)])
    run = FakeRun(dataset, lambda batch, moment: batch["id"].masked_fill(batch["id"] < 0, 0))
    finding = run.judged()
    before = finding.suspect.case.trials.count
    count = counted(run, finding, {index: [int(each["id"])] for index, each in enumerate(dataset) if each["id"]})
    assert [trigger.dataset_index for trigger in count.triggers] == list(range(7, 200, 5))
    assert (count.prevalence.of, count.is_common, count.needed_size) == (200, True, 12)
    assert finding.suspect.case.trials.count - before < 10


@pytest.mark.parametrize(
    ("found", "checked", "total", "is_common"),
    [
        (3, 1000, 1000, False),
        (4, 1000, 1000, True),
        (9, 10**5, 10**5, False),
        (9, 10**4, 10**6, True),
        (2, 99, 10**4, False),
    ],
)
def test_a_partial_count_speaks_for_the_rest_only_once_it_is_past_what_any_job_may_skip(
    found, checked, total, is_common
):
    failure = FakeRun(records([0, 1, 2, -1])).case().failure
    values = {index: [-1] for index in range(found)}
    count = count_records(failure, [0], Screening(total, 0, checked - found, values))
    assert (count.prevalence.of, count.prevalence.complete, count.is_common) == (checked, checked == total, is_common)
    assert count.needed_size is None


@pytest.mark.parametrize(("held", "counted"), [(-1, 1), (30, 21)])
def test_where_no_trial_answers_only_the_failures_own_kind_of_value_is_counted(held, counted):
    finding = FakeRun(records([0, 1, 2, 3, 4, 12])).judged()
    too_late = Trier(finding.suspect, Items({}, None, [], None, "batch"), deadline=0)
    values = {5: [12]} | {index: [held] for index in range(50, 70)}
    for trier in (too_late, None):
        count = count_records(finding.suspect.case.failure, [5], Screening(100, 0, 79, values), trier)
        assert (count.prevalence.records, count.prevalence.complete) == (counted, counted == 21)
