"""The recorder's quick ways must lose nothing: plain batches, unchanged random states, and reused memory."""

import random
import sys
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, is_dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from footprint import buffered
from support import Classifier, Computes, crash, labelled, loader, trainer
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay
from lightning_cudasafe._bundle.step_file import plain_step

Pair = namedtuple("Pair", "first second")
Frozen = make_dataclass("Frozen", ["first", "second"], frozen=True)
Slotted = make_dataclass("Slotted", ["first", "second"], slots=True)
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.uint8, torch.bool]


def marked(tensor):
    tensor.source = "camera"
    return tensor


def any_batch(choose, depth=0):
    """Mostly plain, with now and then a part that is not."""
    if depth < 3 and choose.random() < (0.4 if depth else 0.9):
        parts = [any_batch(choose, depth + 1) for _ in range(choose.randint(0, 3))]
        keys = choose.sample(["a", "1", 1, "it's", '"', "ü\n", "]['a", -2], len(parts))
        named, two = dict(zip(keys, parts, strict=True)), [*parts, None, "id"][:2]
        return choose.choice([parts, tuple(parts), named, UserDict(named), Pair(*two), Frozen(*two), Slotted(*two)])
    tensor = (torch.rand(choose.choice([(), (1,), (3,), (2, 5), (0, 2), (300, 9)])) * 100).to(choose.choice(DTYPES))
    if choose.random() < 0.9:
        return choose.choice([tensor, tensor, tensor, None, "id", 1, True, 1.0, b"raw", ["a", 2]])
    grid = torch.rand(3, 4)
    unusual = [grid.T, grid[1:], [grid, grid], marked(tensor), torch.rand(2).requires_grad_(), torch.rand(2) * 1j]
    unusual.append(torch._efficientzerotensor(3))
    return choose.choice([*unusual, (grid[0, :1] * 1j).conj().imag, Pair(grid, 1), OrderedDict(a=grid), {(1, 2): grid}])


def described(node, seen):
    if isinstance(node, torch.Tensor):
        stride = node.stride() if node.numel() > 1 else None
        tie = seen.setdefault(id(node), len(seen))
        return node.dtype, node.shape, stride, node.clone().tolist(), node.requires_grad, vars(node), tie
    if is_dataclass(node):
        return type(node), described([node.first, node.second], seen)
    if isinstance(node, (dict, UserDict)):
        return type(node), [(repr(key), described(child, seen)) for key, child in node.items()]
    if isinstance(node, (list, tuple)):
        return type(node), [described(child, seen) for child in node]
    return type(node), node


def test_any_batch_comes_back_as_it_was(tmp_path):
    torch.manual_seed(0)
    choose = random.Random(0)
    batches = [[any_batch(choose)] for _ in range(600)]

    class FailsLast(Computes):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    model = FailsLast(lambda self, batch: torch.ones(len(batches) - 1)[self.global_step])
    data = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    saved = load_bundle(crash(tmp_path, "cpu", model, data, capture={"anchor_every": 10**6})).batches
    assert [described(batch, {}) for batch in saved] == [described(batch, {}) for batch in batches]


@pytest.mark.parametrize("kind", ["named tuple", "dataclass", "BatchEncoding"])
def test_real_batch_types_take_the_quick_path_and_keep_their_names(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    wrap, field = {
        "named tuple": (Pair, "batch.second"),
        "dataclass": (make_dataclass("Local", ["first", "second"]), "batch.second"),
        "BatchEncoding": (lambda x, y: transformers.BatchEncoding({"x": x, "y": y}), "batch['y']"),
    }[kind]

    def step(self, batch):
        return F.one_hot(batch["y"] if kind == "BatchEncoding" else batch.second, 4)

    batches = [wrap([f"id {at}" for at in range(8)], labels) for _, labels in loader(bad=[43])]
    assert plain_step(batches[0], ({}, b""), {}) is not None
    model = Computes(step)
    model.transfer_batch_to_device = lambda batch, *where: batch
    report = replay(crash(tmp_path, "cpu", model, DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)))
    assert (report.culprit.inputs, report.culprit.samples, report.batch[0].name) == ([field], [3], field)


@dataclass
class Copies:
    labels: torch.Tensor
    large: torch.Tensor

    def __getstate__(self):
        return {name: tensor.clone() for name, tensor in vars(self).items()}


def test_tensors_that_a_batch_makes_as_it_is_pickled_are_saved(device, tmp_path):
    batches = [Copies(labels, torch.ones(10**7)) for _, labels in loader(16, bad=[11])]
    model = Computes(lambda self, batch: F.one_hot(batch.labels, 4))
    saved = load_bundle(
        crash(tmp_path, device, model, DataLoader(batches, None, collate_fn=lambda batch: batch))
    ).batches
    assert saved[1].labels.equal(labelled(16, [11]).tensors[1][8:])
    assert all(batch.large.eq(1).all() for batch in saved)


DRAWS = {
    "python": lambda: random.random(),
    "python's spare normal": lambda: random.gauss(),
    "numpy": lambda: np.random.rand(),
    "numpy's spare normal": lambda: np.random.randn(),
    "numpy's other generator": lambda: (np.random.rand(), np.random.set_bit_generator(np.random.PCG64()))[0],
    "torch": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_replay_makes_the_draws_that_the_run_made(name, tmp_path, request):
    def step(self, batch):  # only the recorded states can tell a replay of the draws in between
        label = 1000 + int(abs(draw()) * 1e9) if self.global_step == 6 else 0
        return F.cross_entropy(batch[0], torch.full((8,), label))

    class DrawsBetweenSteps(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx in (4, 5):  # the second takes a spare normal, and leaves the generator as it is
                draw()

    draw, before = DRAWS[name], np.random.get_bit_generator()
    request.addfinalizer(lambda: np.random.set_bit_generator(before))
    pl.seed_everything(0)
    bundle = crash(tmp_path, "cpu", Computes(step), loader(), callbacks=[DrawsBetweenSteps()])
    report = replay(bundle)
    assert report.value > 1000 and f"Target {report.value} is out of bounds" in report.error


@pytest.mark.parametrize("wrap", [list, Pair._make])
def test_recorded_tensors_can_still_be_resized(wrap):
    class Resizes(Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))  # as a quantisation observer has

        def loss(self, batch):
            self.seen.resize_(len(self.seen) + 100).zero_()
            return super().loss([batch[0].resize_(100, 6)[:8], batch[1]])

    model = Resizes()
    data = DataLoader([wrap(batch) for batch in loader()], batch_size=None, collate_fn=lambda batch: batch)
    trainer("cpu", CudaSafeCallback(anchor_every=1)).fit(model, data)
    assert len(model.seen) == 801


@pytest.mark.skipif(sys.platform != "linux", reason="it measures the memfd")
def test_batches_of_every_size_stay_within_the_budget_and_whole(tmp_path):
    budget, choose, used = 2**24, random.Random(0), []
    sizes = [int(2 ** choose.uniform(4, 16)) for _ in range(1500)]

    def step(self, batch):
        return torch.ones(len(sizes) - 1)[self.global_step]

    class Measures(pl.Callback):
        def on_train_batch_start(self, *args):
            used.append((buffered(), len(list(Path("/dev/fd").iterdir()))))

    data = DataLoader(range(len(sizes)), batch_size=None, collate_fn=lambda at: torch.full((sizes[at],), float(at)))
    capture = {"memory_budget": budget, "anchor_every": 10**6}
    bundle = load_bundle(crash(tmp_path, "cpu", Computes(step), data, callbacks=[Measures()], capture=capture))
    assert budget // 8 < max(size for size, _ in used) < budget // 3  # batches have a quarter of it
    assert used[-1][1] == used[1][1]
    assert len(bundle.steps) > 10
    for position, batch in zip(bundle.steps, bundle.batches, strict=True):
        assert batch.tolist() == [position.batch_idx] * sizes[position.batch_idx]
