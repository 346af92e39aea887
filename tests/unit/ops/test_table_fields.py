"""The fields that index one table: which operands count, and when only some columns do."""

import pytest
import torch

from lightning_cudasafe._ops.table_fields import as_fields, operands_with_range
from lightning_cudasafe._report.model import ValidRange


def mask(shape, *where):
    used = torch.zeros(shape, dtype=torch.bool)
    used[where] = True
    return used


ALL = slice(None)


@pytest.mark.parametrize(
    ("masks", "field"),
    [
        ([mask((4, 3), ALL, 0)], "x[..., 0]"),
        ([mask((4, 3), ALL, 2), mask((4, 3), ALL, 0)], "x[..., [0, 2]]"),
        ([mask((4, 16), ALL, slice(2, 6))], "x[..., 2:6]"),
        ([mask((4, 2), ALL, 0), mask((4, 2), ALL, 1)], "x"),
        ([mask((4, 16), ALL, slice(15))], "x"),
        ([mask((2, 30), 0)], "x"),
        ([mask((4, 3), ALL, 0), mask((4, 3), 1, 2)], "x"),
        ([mask((4,), 0)], "x"),
        ([mask(())], "x"),
    ],
    ids=["column", "two columns", "slice", "all columns", "shifted", "row", "part of a column", "one dim", "scalar"],
)
def test_only_whole_columns_narrow_a_field(masks, field):
    assert [str(each) for each in as_fields(("x", each) for each in masks)] == [field]


def test_only_the_index_of_a_dim_of_that_size_counts():
    rows = torch.tensor([0, 1])
    columns = torch.tensor([1, 2])
    arguments = {"self": torch.zeros(5, 9), "indices": [rows, columns]}
    (found,) = operands_with_range("index", arguments, 12, ValidRange(-9, 8))
    assert found is columns
    assert operands_with_range("index", arguments, 12, ValidRange(-7, 6)) == []
