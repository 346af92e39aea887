"""A remembered random state is never given once the generator has moved on, however little it has changed."""

import pickle
import random

import numpy as np
import pytest
import torch

from lightning_cudasafe._util import rng

CPU = torch.device("cpu")
ACTIONS = [
    lambda: None,
    random.random,
    random.gauss,  # every other call only uses up the spare normal
    lambda: random.seed(0),
    np.random.rand,
    np.random.randn,
    lambda: np.random.seed(0),
    lambda: (np.random.seed(0), np.random.randn(1)),  # this and the next differ only in the spare normal
    lambda: (np.random.seed(0), np.random.randn(2)),
    lambda: np.random.set_state((*np.random.get_state()[:3], 1, 0.5)),
    lambda: np.random.get_bit_generator().random_raw(),
    lambda: np.random.set_bit_generator(np.random.MT19937(1)),
]


@pytest.fixture(autouse=True)
def keeps_the_generators():
    generator = np.random.get_bit_generator()
    states = rng.StateReader(CPU).read()
    yield
    np.random.set_bit_generator(generator)
    rng.set_states(states, CPU)


def assert_states_follow_every_action():
    choose = random.Random(0)
    readers = [rng.StateReader(CPU), rng.StateReader(CPU)]
    for _ in range(2000):
        choose.choice(ACTIONS)()
        states = choose.choice(readers).read()
        name, key, *others = np.random.get_state()
        assert states["numpy"] == (name, key.tobytes(), *others)
        assert pickle.loads(states["python"]) == random.getstate()


def test_the_states_are_those_that_the_public_calls_give():
    assert_states_follow_every_action()


def test_generators_that_keep_their_states_elsewhere_are_asked_each_time(monkeypatch):
    assert not rng._shows_draws(np.random.RandomState(0).rand)  # that changes only its bit generator
    monkeypatch.setattr(rng, "_STATES_ARE_INLINE", False)
    monkeypatch.setattr(rng._python_state, "_memory", memoryview(b""))
    monkeypatch.setattr(rng._spare_normal, "_memory", memoryview(b""))
    assert_states_follow_every_action()


def test_the_slow_calls_are_not_made_again_until_their_answers_change(monkeypatch):
    reader = rng.StateReader(CPU)
    first = reader.read()
    np.random.rand()
    with monkeypatch.context() as patches:
        patches.setattr(random, "getstate", None)
        patches.setattr(rng, "_NUMPY", None)
        second = reader.read()
    assert second["python"] == first["python"]
    assert second["numpy"] != first["numpy"]
