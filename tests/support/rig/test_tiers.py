"""The list of quick tests stays true."""

import pytest

from support.rig import tiers


def test_each_line_of_the_list_names_a_test(request):
    if request.config.option.markexpr != tiers.DEFAULT or request.config.option.file_or_dir:
        pytest.skip("only a plain `pytest` has all the quick tests")
    selected = [item.nodeid for item in request.session.items]
    assert [entry for entry in tiers.QUICK if not any(tiers.covers(entry, each) for each in selected)] == []


def test_a_new_unit_test_is_quick_and_any_other_is_slow():
    assert not tiers.is_slow("tests/unit/new/test_new.py::test_new[1]")
    assert tiers.is_slow("tests/lightning/test_new.py::test_new")
    assert tiers.is_slow("tests/units/test_new.py::test_new")
