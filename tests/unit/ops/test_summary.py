"""Shapes, ranges and counts."""

from dataclasses import astuple

import pytest
import torch
from torch import inf, nan, tensor

from lightning_cudasafe._ops.summary import merged, summarise


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (tensor([[nan, inf, -inf], [2, -1.5, 0]]), ([2, 3], "float32", -1.5, 2, 1, 2)),
        (tensor([nan], dtype=torch.bfloat16), ([1], "bfloat16", None, None, 1, 0)),
        (tensor(2**62 + 1), ([], "int64", 2**62 + 1, 2**62 + 1, 0, 0)),
        (tensor([True, False]), ([2], "bool", 0, 1, 0, 0)),
        (tensor([3 + 4j]), ([1], "complex64", 5, 5, 0, 0)),
        (torch.zeros(0, 2), ([0, 2], "float32", None, None, 0, 0)),
    ],
)
def test_the_range_is_exact_and_of_the_finite_elements(values, expected):
    assert astuple(summarise("x", values)) == ("x", *expected)


def test_merging_widens_the_range_and_adds_the_counts():
    first, second, nans = (summarise("x", tensor(each)) for each in ([1, 2, nan], [-3, inf, nan], [nan]))
    assert astuple(merged(first, second)) == ("x", [3], "float32", -3, 2, 2, 1)
    assert astuple(merged(nans, nans)) == ("x", [1], "float32", None, None, 2, 0)
