"""How many records a job may skip by itself, and what it says when it may not."""

from dataclasses import replace

import pytest

from lightning_cudasafe._recover.policy import refusal
from lightning_cudasafe._report.bisection import Bisection, Fault
from lightning_cudasafe._report.model import Culprit, Prevalence, Step, Trigger
from lightning_cudasafe._report.report import Report

MODEL_FIX = "The head needs 10 outputs."
CRASH = Report(
    "reproduced",
    "bundle",
    "error",
    op="nll_loss",
    rule="label_out_of_range",
    value=9,
    blame="sample",
    culprit=Culprit(Step("train", 0, 2, 0, 2, 0), ["batch[1]"], [13], [45], True),
    fix=f"Correct or drop this record. {MODEL_FIX}",
    model_fix=MODEL_FIX,
)


def counted(*values, of=1000, complete=True):
    triggers = [Trigger(45 + 50 * place, value) for place, value in enumerate(values)]
    return replace(CRASH, prevalence=Prevalence(len(values), of, complete), triggers=triggers)


def ask(report, skipped=(), new=1, length=1000, max_skipped=None):
    return refusal(report, skipped=list(skipped), new=new, length=length, max_skipped=max_skipped)


@pytest.mark.parametrize(("length", "allowed"), [(None, 3), (48, 3), (39_999, 3), (40_000, 4), (1_000_000, 100)])
def test_a_job_skips_3_records_or_1_in_10_000(length, allowed):
    others = range(100, 100 + allowed)
    assert ask(CRASH, others[1:], length=length) is None
    assert f"its limit is {allowed}." in ask(CRASH, others, length=length)


def test_it_never_skips_a_fourth_with_the_same_too_large_value():
    assert ask(CRASH, [9, 9], length=10**6) is None
    assert "4 records give the same value, 9" in ask(CRASH, [9, 9, 9], length=10**6)
    assert "4 records give the same value, 9" in ask(counted(9, 9, 9, 9), length=10**6)
    assert ask(counted(9, 10, 11, 12), length=10**6) is None


@pytest.mark.parametrize(("rule", "value"), [("label_out_of_range", -1), ("not_a_probability", "nan")])
def test_a_value_that_no_larger_model_would_take_may_recur(rule, value):
    assert ask(replace(CRASH, rule=rule, value=value), [value] * 5, length=10**6) is None


def test_it_counts_before_it_skips_and_stops_with_the_list_and_both_fixes():
    reason = ask(counted(9, 9, 9, 9, 9))
    assert reason.startswith("it would have to skip 5 records, and its limit is 3.")
    assert "45, 95, 145, 195, 245" in reason
    assert reason.index(MODEL_FIX) < reason.index("max_skipped (or --max-skipped) to 5")
    assert "drop" not in reason


def test_the_count_adds_to_the_records_that_are_skipped():
    assert ask(counted(9, 9), skipped=[-1]) is None
    assert "4 records (2 skipped so far)" in ask(counted(9, 9), skipped=[-1, -1])


def test_a_share_of_a_sample_stops_nothing():
    assert ask(counted(9, 9, 9, of=20, complete=False)) is None


def test_max_skipped_replaces_both_limits():
    assert ask(counted(*[9] * 20), max_skipped=20) is None
    assert "its limit is 19" in ask(counted(*[9] * 20), max_skipped=19)
    assert "its limit is 0" in ask(CRASH, max_skipped=0)


@pytest.mark.parametrize(("records", "is_a_class"), [(3, False), (4, True)])
def test_a_bisect_that_lists_more_than_the_limit_gives_the_models_fix(records, is_a_class):
    fault = Fault(None, CRASH.op, CRASH.rule, "label 9", None, [], [], list(range(records)), False)
    text = str(Bisection("reproduced", "Found.", faults=[fault], report=CRASH, datasets={"train": {"length": 1000}}))
    assert ("the model and the data disagree" in text, "drop this record" not in text) == (is_a_class, is_a_class)
    assert MODEL_FIX in " ".join(text.split())
