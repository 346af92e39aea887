"""Dataclasses from parsed JSON."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from lightning_cudasafe._report.from_json import from_plain


@dataclass
class Leaf:
    number: int


class Size(NamedTuple):
    height: int
    width: int


@dataclass
class Tree:
    name: str
    best: Leaf | None = None
    leaves: list[Leaf] = field(default_factory=list)
    value: int | str | None = None
    size: Size | None = None


def test_nested_classes_are_built():
    plain = {"name": "a", "best": {"number": 1}, "leaves": [{"number": 2}], "value": "nan"}
    assert from_plain(Tree, plain) == Tree("a", Leaf(1), [Leaf(2)], "nan")


def test_a_named_tuple_is_built_from_its_list():
    assert from_plain(Tree, {"name": "a", "size": [3, 2]}).size.width == 2


def test_missing_keys_take_their_defaults_and_later_releases_keys_are_skipped():
    assert from_plain(Tree, {"name": "a", "best": None, "added later": 1}) == Tree("a")


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        ({}, "name"),
        ({"name": None}, "expected str, found NoneType"),
        ({"name": "a", "best": []}, "expected dict, found list"),
        ({"name": "a", "leaves": "ab"}, "expected list, found str"),
        ({"name": "a", "leaves": [{"number": "../x"}]}, "expected int, found str"),
    ],
)
def test_what_does_not_fit_is_refused(plain, message):
    with pytest.raises(TypeError, match=message):
        from_plain(Tree, plain)
