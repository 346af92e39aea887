"""Where the bad elements lie."""

import pytest
import torch

from lightning_cudasafe._ops.summary import draw


def drawn(shape, *places):
    bad = torch.zeros(shape, dtype=torch.bool)
    for place in places:
        bad[place] = True
    picture = draw("x", bad)
    return picture and (picture.name, picture.shape, picture.rows)


def test_a_small_tensor_has_a_cell_for_each_element():
    assert drawn((4,), 1) == ("x", [4], [".#.."])
    assert drawn((2, 3), (0, 2), (1, 0)) == ("x", [2, 3], ["..#", "#.."])


def test_a_large_tensor_shrinks_and_loses_no_lone_element():
    assert drawn((100, 1000), (0, 0), (99, 999))[2] == ["#" + "." * 47, *["." * 48] * 6, "." * 47 + "#"]


def test_it_zooms_in_only_while_one_slice_holds_them_all():
    assert drawn((4, 2, 2), (3, 0, 1)) == ("x[3]", [2, 2], [".#", ".."])
    assert drawn((2, 2, 2), (0, 0, 1), (1, 1, 1)) == ("x", [2, 2, 2], [".#..", "...#"])


@pytest.mark.parametrize(("shape", "places"), [((3,), []), ((3,), [...]), ((), [()]), ((0,), [])])
def test_none_or_all_of_them_need_no_picture(shape, places):
    assert drawn(shape, *places) is None
