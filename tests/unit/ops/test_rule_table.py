"""The table of rules, without a run."""

import pytest
import torch
from support.rule_cases import CASES

from lightning_cudasafe._ops.rules.checks import RULES, first_violation
from lightning_cudasafe._ops.rules.operands import OPERANDS


def test_grouped_mm_offsets():
    """No CPU kernel checks these, so no run can be made to crash on them here."""
    operands = {"self": torch.zeros(32, 16), "mat2": torch.zeros(2, 16, 8)}
    assert first_violation("grouped_mm", operands | {"offs": torch.tensor([16, 32])}) is None
    assert first_violation("grouped_mm", operands | {"offs": torch.tensor([16, 48])}).value == 48
    assert first_violation("grouped_mm", operands | {"offs": torch.tensor([16, 8])}).value == 8


@pytest.mark.parametrize(
    ("left", "right", "is_uneven"),
    [
        (torch.zeros(32, 16), torch.zeros(2, 16, 8), False),  # groups of rows
        (torch.zeros(16, 32).t(), torch.zeros(2, 16, 8), True),
        (torch.zeros(32, 16).t(), torch.zeros(32, 8), False),  # as in the backward pass
        (torch.zeros(16, 32), torch.zeros(32, 8), True),
        (torch.zeros(2, 8, 16), torch.zeros(32, 16).t(), True),  # the result's columns
    ],
)
def test_grouped_mm_alignment(left, right, is_uneven):
    def check(ends, dtype=torch.bfloat16):
        operands = {"self": left.to(dtype), "mat2": right.to(dtype), "offs": torch.tensor(ends), "capability": 9}
        return first_violation("grouped_mm", operands) is not None

    assert check([5, 32]) == is_uneven
    assert check([8, 32], torch.float8_e4m3fn) == (is_uneven and left.dim() == 2)  # the result is still bfloat16
    assert not (check([8, 29]) or check([5, 32], torch.float32))


def test_segments():
    """The CPU's kernel reads out of bounds here, so no run can be made to crash on them."""
    operands = {"data": torch.zeros(4), "lengths": None, "offsets": None, "axis": 0, "unsafe": True}
    assert first_violation("segment_reduce", operands | {"offsets": torch.tensor([0, 2, 4])}) is None
    assert first_violation("segment_reduce", operands | {"offsets": torch.tensor([0, 2, 5])}).value == 5
    assert first_violation("segment_reduce", operands | {"lengths": torch.tensor([5, -1])}).value == -1


def test_the_live_check_knows_the_operands_of_every_rule_that_a_device_checks():
    assert RULES.keys() - OPERANDS.keys() == {"one_hot", "bincount"}
    assert OPERANDS.keys() <= RULES.keys()


def test_every_rule_is_tried():
    shared = {"index_reduce": "index_add", "max_unpool3d": "max_unpool2d", "scaled_grouped_mm": "grouped_mm"}
    assert {shared.get(op, op) for op in RULES} == {case.op for case in CASES.values()} | {
        "grouped_mm",
        "segment_reduce",
    }
