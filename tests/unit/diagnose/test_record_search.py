"""The search of a failing batch in a script's own loop, with a function in the loop's place."""

import random

import pytest

from lightning_cudasafe._diagnose.bisect.records import FailingBatches, Fed, Needs, search
from lightning_cudasafe._report.model import Step

BATCH, REPLACEMENTS = list(range(8)), list(range(100, 108))


def searched(fails, replacements=REPLACEMENTS, has_batch_norm=False):
    failing = FailingBatches("train", [Fed(Step("train", 0, 3, 0, 3, 0), BATCH)], replacements, None)
    while True:
        try:
            return search(failing)
        except Needs as needs:
            failing.outcomes[needs.feeding] = "seen" if fails(needs.feeding.indices) else None
            if has_batch_norm and len(needs.feeding.indices) == 1:
                failing.outcomes[needs.feeding] = None
                failing.fatal.add(needs.feeding)


@pytest.mark.parametrize("replacements", [REPLACEMENTS, []])
def test_exactly_the_bad_records_are_named(replacements):
    draws = random.Random(0)
    for _ in range(50):
        bad = set(draws.sample(BATCH, draws.randint(1, 3)))
        assert set(searched(bad.intersection, replacements).guilty) == bad


def test_records_that_fail_only_together_are_not_named():
    answer = searched({2, 5}.issubset)
    assert (answer.guilty, answer.result.blame) == ({}, "batch")


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_a_large_record_that_only_adds_to_a_total_is_not_named(has_batch_norm):
    assert searched(lambda indices: len(indices) + 8 * indices.count(2) > 12, REPLACEMENTS, has_batch_norm).guilty == {}
    assert set(searched({2}.intersection, REPLACEMENTS, has_batch_norm).guilty) == {2}


def test_nobody_is_named_if_a_batch_that_passed_fails_now():
    answer = searched(bool)
    assert (answer.guilty, answer.result.blame) == ({}, "model")


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_nobody_is_named_if_no_batch_has_ever_passed(has_batch_norm):
    answer = searched(bool, [], has_batch_norm)
    assert (answer.guilty, answer.result.blame) == ({}, "mismatch")


def test_nobody_is_named_for_a_fault_that_does_not_come_again():
    assert searched(lambda indices: False).guilty == {}
