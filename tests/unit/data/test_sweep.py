"""A pass over a dataset lists a record only for a value that is its own."""

from collections import Counter

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_cudasafe._data.chosen import in_groups
from lightning_cudasafe._data.field_check import FieldCheck, _Part
from lightning_cudasafe._data.sweep import sweep
from lightning_cudasafe._report.model import BatchField, ValidRange

CHECK = FieldCheck("batch", (_Part(BatchField("batch"), (), None),), ValidRange(0, 4), takes_integers=True)


class BadAtTimes(Dataset):
    """`when` gives, by index, the readings in which a record has a bad label."""

    def __init__(self, when):
        self.when = when
        self.readings = Counter()

    def __getitem__(self, index):
        self.readings[index] += 1
        return torch.tensor(9 if self.readings[index] in self.when.get(index, ()) else 0)


def swept(when):
    dataset = BadAtTimes(when)
    return sweep(DataLoader(dataset, 4, sampler=range(1200)), CHECK, in_groups(range(1200), 4)), dataset.readings


def test_a_steady_record_is_read_again_only_once():
    found, readings = swept({3: range(99)})
    assert (found.bad.keys(), readings[3], readings[2]) == ({3}, 3, 1)


def test_a_crop_that_often_misses_is_listed_and_a_partner_that_is_drawn_by_chance_is_not():
    found, _ = swept({3: range(99), 5: [1, 6, 12], 7: [1, 6]})
    assert (found.bad.keys(), found.unexplained) == ({3, 5}, {7})
