"""What a run changes in its objects comes back in a fresh start, through a file that `torch.load` accepts."""

import enum
import io
import itertools
import math
import os
import random
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from lightning_cudasafe._bundle.run_state import MODEL
from lightning_cudasafe._record.run_state.apply_changes import apply_changes
from lightning_cudasafe._record.run_state.changes import Changes
from lightning_cudasafe._record.run_state.owners import Owners, variables_of

STEPS = 0


AVERAGES = [torch.zeros(2)]
SEEN, RATE, LOG = {"a", "b"}, [1.0], []
VARIABLE = "CURRICULUM"


def helper():
    global BEST
    BEST = 0.5
    return SEEN, RATE, LOG, os.environ.get(VARIABLE), os.getenv("WARM_UP")


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Average:
    def __init__(self, model):
        self.model, self.weights = model, list(model.parameters())
        self.shadow = [each.detach().clone() for each in self.weights]


class Noise:
    def __init__(self):
        self.scale, self.size = 1.0, (8, 8)

    def __call__(self, item):
        return item * self.scale


class Noisy(Dataset):
    def __init__(self):
        self.noise, self.shard, self.rows, self.length = 1.0, 0, [0], 8
        self.transforms = [abs, Noise()]


class Model(nn.Module):
    calls = 0

    def __init__(self, rate=0.1):
        super().__init__()
        self.layer, self.value = nn.Linear(2, 2), None
        self.settings = SimpleNamespace(rate=rate, beta=1.0)
        self.shadow = {str(number): torch.zeros(1) for number in range(600)}
        self.data = Noisy()

    def count(self):
        global STEPS
        STEPS += 1
        return AVERAGES, helper


class Collator:
    def __init__(self):
        self.strength, self.earlier = 1.0, []

    def __call__(self, items):
        return items


def owners(model):
    return Owners({MODEL: model}, variables_of([Model]), {})


def changed(change, hook=id, room=math.inf):
    """What is saved after a start hook, a first step, and `change`."""
    model = Model()
    changes = Changes(lambda: owners(model), lambda _: False, lambda _: ())
    hook(model)
    changes.whole(room)
    change(model)
    torch.save(changes.whole(room), file := io.BytesIO())
    return model, torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(saved, model):
    assert saved["lost"] == []
    apply_changes(saved["nodes"], saved["tensors"], owners(model), torch.device("cpu"))
    return model


VALUES = [
    np.float32(0.5),
    np.arange(6).reshape(2, 3).T,
    np.array(["a", "bc"]),
    (1, [2.0, {"a": None}]),
    deque([1, 2], maxlen=2),
    defaultdict(list, a=[1]),
    Counter({np.int64(3).item(): 2}),
    OrderedDict(b=1, a=2),
    {1, 2},
    Phase.MAIN,
    torch.arange(3),
    list(range(1000)),
    SimpleNamespace(a=torch.float16),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_that_the_run_has_set_comes_back(value):
    _, saved = changed(lambda model: setattr(model, "value", deepcopy(value)))
    found = resumed(saved, Model()).value
    assert (type(found), repr(found)) == (type(value), repr(value))


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_goes_on_with_its_draws(make):
    model, saved = changed(lambda model: setattr(model, "value", make(5)) or model.value.random())
    assert resumed(saved, Model()).value.random() == model.value.random()


def test_an_average_that_was_made_during_the_run_refers_to_the_new_model():
    model, saved = changed(lambda model: setattr(model, "value", Average(model)))
    fresh = resumed(saved, Model())
    assert fresh.value.model is fresh
    assert fresh.value.weights[0] is fresh.layer.weight
    assert torch.equal(fresh.value.shadow[0], model.layer.weight)


def test_a_copy_of_the_model_and_an_optimizer_of_its_own_come_back():
    def change(model):
        model.value = [teacher := deepcopy(model.layer), optimizer := torch.optim.Adam(teacher.parameters())]
        teacher(torch.ones(2)).sum().backward()
        optimizer.step()

    model, saved = changed(change)
    teacher, optimizer = resumed(saved, Model()).value
    assert torch.equal(teacher(torch.ones(2)), model.value[0](torch.ones(2)))
    assert optimizer.state[teacher.weight]["step"] == 1


def test_changes_in_place_come_back_and_a_setting_that_the_user_has_edited_stays():
    global STEPS

    def change(model):
        model.shadow["599"].data += 1
        model.settings.beta, model.data.noise, model.data.shard = 0.5, 0.25, 3
        model.data.rows = [3]
        model.layer.requires_grad_(False).eval()
        model.count()
        del model.value

    _, saved = changed(change)
    STEPS = 0
    fresh = resumed(saved, Model(rate=0.7))
    assert (fresh.shadow["599"], vars(fresh.settings), STEPS) == (1, {"rate": 0.7, "beta": 0.5}, 1)
    assert (fresh.layer.weight.requires_grad, fresh.layer.training, hasattr(fresh, "value")) == (False, False, False)
    assert (fresh.data.noise, fresh.data.shard) == (0.25, 0)  # the shard's data is not loaded there


def test_a_datasets_curriculum_and_a_global_list_of_averages_come_back():
    def change(model):
        model.data.length += 8
        AVERAGES[0] += 1

    _, saved = changed(change)
    AVERAGES[0].zero_()
    assert (resumed(saved, Model()).data.length, AVERAGES[0].tolist()) == (16, [1, 1])


def test_a_transforms_setting_and_a_class_attribute_come_back():
    def change(model):
        model.data.transforms[1].scale, model.data.transforms[1].size = 3.0, (16, 16)
        Model.calls += 2

    _, saved = changed(change)
    Model.calls = 0
    first, second = resumed(saved, Model()).data.transforms
    assert (first, second.scale, second.size, Model.calls) == (abs, 3.0, (16, 16), 2)


def test_a_global_set_and_an_edited_list_come_back_and_a_log_stays_with_its_process():
    def change(model):
        SEEN.symmetric_difference_update({"a", "c"})
        RATE[0] /= 2
        LOG.append(1)

    _, saved = changed(change)
    SEEN.symmetric_difference_update({"a", "c"})
    RATE[0], LOG[:] = 1.0, []
    resumed(saved, Model())
    assert (SEEN, RATE, LOG) == ({"b", "c"}, [0.5], [])  # noqa: SIM300 (they are not constants)
    again = Changes(lambda: owners(Model()), lambda _: False, lambda _: (), resumed=saved["nodes"])
    assert (f"{__name__}.RATE",) in again.whole(math.inf)["nodes"]  # for the next crash


def test_a_set_comes_back_in_a_process_that_orders_it_otherwise():
    model = Model()
    model.value = {0, 8}
    changes = Changes(lambda: owners(model), lambda _: False, lambda _: ())
    model.value ^= {8, 1}
    (fresh := Model()).value = set([8, 0])  # noqa: C405 (a literal's order is the compiler's)
    assert resumed(changes.whole(math.inf), fresh).value == {0, 1}


def test_the_environment_variables_that_the_code_names_come_back(monkeypatch):
    def start():
        monkeypatch.setenv("WARM_UP", "1")
        for name in (VARIABLE, "OF_A_LIBRARY"):
            monkeypatch.setenv(name, "")
            monkeypatch.delenv(name)

    start()
    _, saved = changed(lambda _: os.environ.update({VARIABLE: "2", "OF_A_LIBRARY": "3"}) or os.environ.pop("WARM_UP"))
    start()
    resumed(saved, Model())
    assert list(map(os.getenv, [VARIABLE, "WARM_UP", "OF_A_LIBRARY"])) == ["2", None, None]


def test_what_the_run_has_added_to_a_weight_a_function_a_class_or_a_module_comes_back():
    def change(model):
        model.layer.weight.mask, helper.calls, Model.count.calls, Model.added = torch.ones(2), 3, 4, 5
        helper()

    def forget():
        del helper.calls, Model.count.calls, Model.added, globals()["BEST"]

    _, saved = changed(change)
    forget()
    weight = resumed(saved, Model()).layer.weight
    assert (weight.mask.tolist(), helper.calls, Model.count.calls, Model.added, BEST) == ([1, 1], 3, 4, 5, 0.5)
    forget()


def test_a_collate_objects_list_is_lost_since_the_batch_in_hand_would_enter_it_twice():
    model, loader = Model(), {"collate_fn": Collator()}
    found = Owners({MODEL: model}, {"collate": (loader, "collate_fn")}, {}, collating=["collate"])
    changes = Changes(lambda: found, lambda _: False, lambda _: ())
    loader["collate_fn"].strength = 2.0
    assert changes.whole(math.inf)["lost"] == []
    loader["collate_fn"].earlier.append(1)
    assert changes.whole(math.inf)["lost"] == ["collate.earlier, which may already hold the next batch"]


def test_a_counter_that_has_moved_is_listed_as_lost():
    _, saved = changed(lambda model: next(model.value), hook=lambda model: setattr(model, "value", itertools.count()))
    assert saved["lost"] == ["model.value, which cannot be saved"]


def test_a_method_that_a_wrapper_has_put_back_is_no_change():
    assert changed(lambda model: setattr(model, "count", model.count))[1]["lost"] == []


def test_what_a_start_hook_set_and_the_run_set_back_is_set_back():
    def freeze(model):
        model.layer.requires_grad_(False)

    _, saved = changed(lambda model: model.layer.requires_grad_(True), hook=freeze)
    freeze(fresh := Model())
    assert resumed(saved, fresh).layer.weight.requires_grad


def test_what_a_start_hook_makes_again_is_left_to_it():
    def hook(model):
        model.value = [threading.Lock(), re.compile("a"), 0]

    _, saved = changed(lambda model: model.value.__setitem__(2, 5), hook=hook)
    hook(fresh := Model())
    lock = fresh.value[0]
    assert resumed(saved, fresh).value == [lock, re.compile("a"), 5]


@pytest.mark.parametrize(
    ("value", "words"),
    [(torch.relu, "model.value, which cannot be saved"), (np.zeros(100), "model.value, which is too large")],
)
def test_what_cannot_be_carried_over_is_named(value, words):
    _, saved = changed(lambda model: setattr(model, "value", value), room=100)
    assert saved["lost"] == [words]


def test_a_model_that_has_not_changed_saves_nothing():
    assert changed(id)[1] == {"nodes": {}, "tensors": {}, "lost": []}
