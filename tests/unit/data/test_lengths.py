"""A dataset's length is read only if that has no effect."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import Subset

from lightning_cudasafe._data.lengths import known_length


@dataclass
class Config:
    n: int = 7


@dataclass(slots=True)
class SlottedConfig:
    n: int = 7


class Configured:
    def __init__(self, cfg):
        self.cfg = cfg

    def __len__(self):
        return self.cfg.n


class Nested(Configured):
    def __len__(self):
        return min(len(self.cfg.data), self.cfg.data.shape[0], self.cfg.limits.n)


class Calling(Configured):
    def __len__(self):
        return self.cfg.count()


class Wrapping(Configured):
    def __len__(self):
        return len(self.cfg.data)


class Counting:
    """Counts every way of asking it for a length."""

    asked = 0

    def count(self, *name):
        self.asked += 1
        return 7

    n = property(count)
    __len__ = count


class Lazy:
    def __init__(self, counting):
        self.counting = counting

    def __getattr__(self, name):
        return self.counting.count()


@pytest.mark.parametrize(
    "dataset",
    [
        Configured(Config()),
        Configured(SlottedConfig()),
        Configured(SimpleNamespace(n=7)),
        Nested(SimpleNamespace(data=torch.zeros(9), limits=Config())),
        Subset(Configured(Config(20)), range(7)),
    ],
)
def test_a_length_that_is_stored_in_a_configuration_is_known(dataset):
    assert known_length(dataset) == 7


@pytest.mark.parametrize(
    "make",
    [
        lambda counting: counting,
        Configured,
        Calling,
        lambda counting: Configured(Lazy(counting)),
        lambda counting: Calling(SimpleNamespace(count=counting.count)),
        lambda counting: Wrapping(SimpleNamespace(data=counting)),
    ],
)
def test_a_length_that_runs_other_code_is_not_asked_for(make):
    counting = Counting()
    assert known_length(make(counting)) is None
    assert counting.asked == 0
