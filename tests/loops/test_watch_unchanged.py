"""A watched loop is the same loop: in threads, through `run.batches`, and under `torch.compile`."""

import copy
import json
import pickle
import sys
import threading
from collections.abc import Iterator, Sized
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.frameworks import unwatched
from support.plain import Net, crashes, only_bundle, training
from support.planted import BAD, assert_proves, labelled, loader
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudasafe import watch
from lightning_cudasafe._util.patches import Patches


def test_wrappers_of_threads_come_and_go_in_any_order():
    class Kind:
        def method(self):
            return 1

    def churn(_):
        for _ in range(300):
            with Patches() as patches:
                patches.wrap_all(Kind, "method", lambda call, instance: call())
                patches.wrap(copy, "copy", lambda call, value: call(value))
                assert Kind().method() == copy.copy(1)

    before, interval = (Kind.method, copy.copy), sys.getswitchinterval()
    runs = [Patches(), Patches()]
    for patches in runs:
        patches.wrap(copy, "copy", lambda call, value: call(value))
    for patches in runs:
        patches.close()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(churn, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert (Kind.method, copy.copy) == before


def test_each_threads_record_has_only_its_own_losses_and_loader():
    together, backward = threading.Barrier(3, timeout=60), torch.autograd._engine_run_backward

    def train(number):
        model, seen = nn.Linear(6, 4), []
        data = labelled(48 + number, bad=[43] * (number == 0))

        def step(batch):
            together.wait()
            loss = F.cross_entropy(model(batch[0]), batch[1])
            (loss * torch.nan if number else loss).backward()
            seen.append(len(batch[0]))

        skip = {"test": [0]} if number == 1 else None
        with watch(model, stop_on_nonfinite=number == 0, diagnose=False, skip=skip) as run:
            together.wait()
            for _, (x, y) in zip(range(6), run.batches(DataLoader(data, 8), "test"), strict=False):
                run.step(step, (x.clone(), y))
        return sum(seen)

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(train, number) for number in range(3)]
    assert isinstance(results[0].exception(), IndexError)
    assert [each.result() for each in results[1:]] == [47, 48]
    steps = json.loads((only_bundle() / "manifest.json").read_text())["steps"]
    assert [(feed["length"], feed["indices"][0]) for step in steps for feed in step["feeds"]] == [
        (48, first) for first in range(0, 48, 8)
    ]
    assert torch.autograd._engine_run_backward is backward


class Flaky:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return 2 // (index - 1)


def test_batches_stand_for_the_loader_and_its_iterator():
    data = DataLoader(range(12), 4)
    with watch(Net()) as run:
        run.step(len, [])
        batches = run.batches(data)
        batches.num_workers, batches.note = 0, "set"
        assert (data.note, batches.batch_size, len(batches), len(iter(batches))) == ("set", 4, 3, 3)
        assert isinstance(batches, DataLoader) and not isinstance(batches, Iterator)
        for other in (copy.copy(batches), copy.deepcopy(batches), pickle.loads(pickle.dumps(batches))):
            other.note = "another"
            assert (torch.cat(list(other)).tolist(), data.note) == (list(range(12)), "set")
        started = run.batches(iter(data))
        assert (next(started).tolist(), len(started), len(list(started))) == ([0, 1, 2, 3], 3, 2)
        assert not isinstance(run.batches(each for each in data), Sized)
        assert run.batches([5, 6])[1] == 6
        flaky = iter(run.batches(DataLoader(Flaky())))
        next(flaky)
        with pytest.raises(ZeroDivisionError):
            next(flaky)
        assert next(flaky) == 2


@pytest.mark.parametrize("is_one_graph", [False, True])
def test_a_compiled_loop_compiles_the_same_ops_and_nothing_of_ours(is_one_graph, said):
    def train(watching):
        ops = []

        def backend(graph, inputs):
            ops.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
            return lambda *args: [each * 1.5 for each in graph(*args)]  # so that it shows what ran compiled

        def forward(batch):
            return F.cross_entropy(model(batch[0]), batch[1])

        torch.compiler.reset()
        model, _, _ = training("cpu")
        with watching(model) as run:
            step = torch.compile(lambda batch: run.step(forward, batch), backend=backend, fullgraph=is_one_graph)
            for batch in run.batches(loader()):
                step(batch).backward()
        return ops, [each.grad.tolist() for each in model.parameters()]

    assert train(watch) == train(unwatched)
    assert any("fullgraph" in line for line in said()) == is_one_graph


def test_a_crash_in_a_compiled_loop_is_explained():
    model, optimizer, train_step = training("cpu")
    with crashes(), watch(model, optimizer) as run:
        step = torch.compile(lambda batch: run.step(train_step, batch), backend="eager")
        batches = run.batches(loader(bad=[BAD]))
        for batch in batches:
            step(batch)
    assert_proves(run.report)
