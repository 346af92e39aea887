"""Each part of a batch has a name, which is a Python expression for it."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_cudasafe._bundle.containers import is_within, replace_parts, walk

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Frozen:
    boxes: object


class Slotted:
    __slots__ = ("never_set", "value")

    def __init__(self, value):
        self.value = value


HOLDERS = {
    "batch[1]": lambda part: [0, part],
    "batch[0]": lambda part: (part, 0),
    "batch['a']": lambda part: {"a": part, "ab": 0},
    'batch["it\'s"]': lambda part: UserDict({"it's": part}),
    "batch[7]": lambda part: {7: part},
    "batch.second": lambda part: Pair(0, part),
    "batch.boxes": Frozen,
    "batch.value": Slotted,
    "batch.x": lambda part: SimpleNamespace(x=part),
    "batch['a'][0].first.boxes": lambda part: {"a": (Pair(Frozen(part), 0),)},
}


@pytest.mark.parametrize("path", HOLDERS)
def test_each_name_evaluates_to_its_part(path):
    batch = HOLDERS[path](tensor := torch.ones(2))
    parts = dict(walk(batch))
    assert parts[path] is tensor
    assert all(eval(name, {"batch": batch}) is part for name, part in parts.items())


@pytest.mark.parametrize("path", HOLDERS)
def test_a_replacement_keeps_the_containers_and_the_other_parts(path):
    def described(batch):
        return {name: part if isinstance(part, (int, str)) else type(part) for name, part in walk(batch)}

    assert described(replace_parts(HOLDERS[path]("old"), {path: "new"})) == described(HOLDERS[path]("new"))


def test_parents_come_first_and_values_are_not_entered():
    batch = [["text", b"raw"], np.ones(2), torch.nn.Linear(1, 1), None]
    names = ["batch", "batch[0]", "batch[0][0]", "batch[0][1]", "batch[1]", "batch[2]", "batch[3]"]
    assert [name for name, _ in walk(batch)] == names


def test_a_cycle_ends():
    (batch := []).append(batch)
    assert 1 < len(list(walk(batch))) < 20


def test_the_whole_batch_can_be_replaced():
    assert replace_parts([1], {"batch": "new"}) == "new"


def test_a_longer_name_is_not_within_a_shorter_one():
    paths = ["batch.x", "batch.x[0]", "batch.x.y", "batch.xy", "batch"]
    assert [is_within(path, "batch.x") for path in paths] == [True, True, True, False, False]
