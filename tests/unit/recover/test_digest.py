"""Two starts have equal digests exactly when they have the same objects and code."""

import argparse
import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_cudasafe._recover.digest import Digester
from lightning_cudasafe._recover.identity import Facts, Identity, launches


def digest(value):
    digester = Digester(lambda _: False)
    found = digester.of(value)
    digester.digest_variables()
    return found, digester.code, digester.variables


@dataclass(slots=True)
class Config:
    smoothing: float


class Holder:
    def __init__(self, value):
        self.value, self.itself = value, self


def one_changed(rows, number):
    rows[len(rows) // 3] = number
    return rows


def defined(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["f"]


MAKERS = {
    "a dataclass with slots": lambda n: Config(n / 10),
    "a namespace": lambda n: argparse.Namespace(max_time=n),
    "a path": lambda n: Path(f"/data/fold{n}"),
    "a set": lambda n: {"a", "b", str(n)},
    "an object that holds itself": lambda n: Holder(OrderedDict(a=[n])),
    "one element of a tensor": lambda n: one_changed(torch.zeros(100_000), n),
    "one element of an array": lambda n: Holder({"column": one_changed(np.zeros(100_000), n)}),
    "one row of many": lambda n: one_changed([("a.png", 0)] * 300_000, ("a.png", n)),
    "an array of strings": lambda n: np.array(["a", str(n)], dtype=object),
    "a partial": lambda n: partial(max, default=n),
    "a closure": lambda n: lambda: n,
    "a layer": lambda n: nn.Sequential(nn.Dropout(n / 10)),
    "a split": lambda n: DataLoader(Subset(TensorDataset(torch.zeros(9)), [0, n])),
    "a seeded generator": lambda n: np.random.default_rng(n),
    "a function's code": lambda n: defined(f"def f(x): return x {'+-'[n - 1]} 1"),
    "a helper's code": lambda n: defined(f"def g(): return {n}\ndef f(): return g()"),
    "a global": lambda n: defined(f"RATE = {n}\ndef f(): return RATE"),
    "a global list": lambda n: defined(f"RATES = [{n}]\ndef f(): return RATES"),
    "a class's attribute": lambda n: defined(f"class f:\n rate = {n}")(),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_difference_shows_wherever_it_lies(name):
    make = MAKERS[name]
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


SAME = {
    "comments and other code": lambda n: defined("\n" * n + f"OTHER = {n}\ndef f(): return 1  # {n}"),
    "the number of workers": lambda n: DataLoader([1, 2], num_workers=n - 1),
    "a lock, a thread and a logger": lambda n: Holder(
        [threading.Lock(), threading.Thread(), logging.getLogger(str(n))]
    ),
    "an open file": lambda n: Holder(Path(f"log{n}").open("w")),  # noqa: SIM115
}


@pytest.mark.parametrize("name", SAME)
def test_what_belongs_to_one_process_does_not_count(name):
    assert digest(SAME[name](1)) == digest(SAME[name](2))


def test_no_method_of_the_users_is_called():
    class Lazy(dict):
        def refuse(self, *_):
            calls.append(self)

        __len__ = __iter__ = __getattr__ = __getstate__ = __repr__ = items = refuse

    calls = []
    assert digest(Lazy(a=1)) != digest(Lazy(a=2))
    assert calls == []


def test_a_restart_is_a_later_start_of_the_same_launch_at_the_same_fit(monkeypatch):
    def start(fit=0, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return Identity(Facts(), launches(None), fit)

    crashed = start(TORCHELASTIC_RESTART_COUNT="1")
    assert start(TORCHELASTIC_RESTART_COUNT="2").is_restart_of(crashed)
    assert not start(TORCHELASTIC_RESTART_COUNT="1").is_restart_of(crashed)
    assert not start(fit=1, TORCHELASTIC_RESTART_COUNT="2").is_restart_of(crashed)
    assert not start(TORCHELASTIC_RESTART_COUNT="2", TORCHELASTIC_RUN_ID="another").is_restart_of(crashed)
    assert not start().is_restart_of(start())


def test_a_variable_that_the_code_reads_from_the_environment_counts(monkeypatch):
    function = defined("import os\ndef f():\n    return float(os.environ.get('SMOOTHING', 0))")
    unset = digest(function)
    monkeypatch.setenv("UNREAD", "1")
    assert digest(function) == unset
    monkeypatch.setenv("SMOOTHING", "0.2")
    assert digest(function) != unset
