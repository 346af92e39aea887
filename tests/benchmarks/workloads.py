"""What the benchmarks train. The batches are random and ready-made, so that no loader's time hides a cost."""

import random
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import trainer
from support.frameworks import unwatched
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_cudasafe import watch

Sample = namedtuple("Sample", "inputs labels ids")
IDS = [f"record-{number}" for number in range(32)]


@dataclass(frozen=True)
class Workload:
    net: Callable
    batch: Callable
    turn: int  # steps that a variant runs before the next one takes over
    warm_up: int  # turns; enough for the ring buffer to reach its size
    rounds: int
    seconds: float  # of plain Lightning in each round
    precision: str = "32-true"
    threads: int | None = None
    apart: bool = False  # a process for each variant: in one, the interpreter would tune its code to the others
    anchor_every: int | None = None  # for `memory` and `crash`, if they end before a second snapshot is due
    unusual: bool = False  # its batches are named tuples with strings, and it draws from every generator
    own_loop: bool = False  # in place of a Trainer. Given the callback, it is watched

    @property
    def steps_to_level_off(self):
        """The first snapshot, which has no optimizer state, is held until another is 32 steps old."""
        return max(self.warm_up * self.turn, 32 + 3 * (self.anchor_every or 0))

    def build(self, device):
        torch.manual_seed(0)
        net = self.net().to(device)
        batch = [part if device == "cpu" else part.pin_memory() for part in self.batch()]
        return net, torch.optim.Adam(net.parameters(), lr=1e-4), batch

    def fit(self, device, before_step, built=None, *, shows_loss=False, callbacks=(), **options):
        """Train until something raises. `before_step(index, batch)` returns the batch to use."""
        torch.set_num_threads(self.threads or torch.get_num_threads())
        net, optimizer, batch = built or self.build(device)
        loader = DataLoader(Repeats(batch, before_step), len(batch[0]), collate_fn=_unusual if self.unusual else list)
        if self.own_loop:
            return _loop(net, optimizer, loader, device, shows_loss, watch if callbacks else unwatched)
        trainer(device, *callbacks, precision=self.precision, **options).fit(Trains(net, optimizer, shows_loss), loader)


def _loop(net, optimizer, loader, device, shows_loss, watching):
    def train_step(batch):
        inputs, labels = (part.to(device, non_blocking=True) for part in batch)
        optimizer.zero_grad()
        loss = F.cross_entropy(net(inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.item() if shows_loss else None

    with watching(net, optimizer) as run:
        for batch in run.batches(loader):
            run.step(train_step, batch)


class Trains(pl.LightningModule):
    def __init__(self, net, optimizer, shows_loss):
        super().__init__()
        self.net, self.optimizer, self.shows_loss = net, optimizer, shows_loss

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())
        if self.shows_loss:
            self.log("loss", loss, prog_bar=True)  # this synchronises
        return loss

    def configure_optimizers(self):
        return self.optimizer


class Repeats(Dataset):
    """The benchmarks' hook is here because a callback would slow plain Lightning down too."""

    def __init__(self, batch, before_step):
        self.batch, self.before_step = batch, before_step

    def __len__(self):
        return 10**9

    def __getitems__(self, indices):
        return self.before_step(indices[0] // len(indices), self.batch)


def _unusual(batch):
    random.random(), np.random.rand(), torch.rand(())
    return Sample(*batch, IDS)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


def convnet():
    widths = [3, 32, 64, 128, 128]
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise(widths)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def gpt2(**sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    return Logits(GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes)))


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    return Logits(ResNetForImageClassification(ResNetConfig(num_labels=1000)))


def rows():
    return torch.randn(32, 32), torch.randint(10, (32,))


def images(count, side=224):
    return lambda: (torch.randn(count, 3, side, side), torch.randint(10, (count,)))


def tokens(count, length):
    return lambda: (torch.randint(50257, (count, length)), torch.randint(50257, (count, length)))


# One thread: an idle OpenMP thread spins on into the next variant's turn, and would slow plain Lightning down.
MLP = Workload(mlp, rows, turn=50, warm_up=50, rounds=3, seconds=6, threads=1, apart=True)
ON_GPU = {"turn": 10, "rounds": 1, "seconds": 12, "precision": "bf16-mixed"}
BRIEFLY = {"turn": 1, "warm_up": 1, "rounds": 1, "seconds": 0}
WORKLOADS = {
    "cpu": {
        "mlp": MLP,
        "mlp-unusual": replace(MLP, rounds=1, unusual=True),
        "convnet": Workload(convnet, images(32), turn=1, warm_up=80, rounds=1, seconds=30),
        "mlp-loop": replace(MLP, own_loop=True),
        "convnet-loop": Workload(convnet, images(32), turn=1, warm_up=80, rounds=1, seconds=30, own_loop=True),
        "gpt2": Workload(gpt2, tokens(1, 128), turn=1, warm_up=4, rounds=1, seconds=50, anchor_every=2),
    },
    "cuda": {
        "mlp": replace(MLP, rounds=1),  # GPU time is dear, and this has no target there
        "mlp-loop": replace(MLP, rounds=1, own_loop=True),
        "resnet50": Workload(resnet50, images(128), warm_up=4, anchor_every=10, **ON_GPU),
        "gpt2": Workload(gpt2, tokens(8, 512), warm_up=4, anchor_every=10, **ON_GPU),
    },
    "standin": {  # rehearses the GPU's path; its times mean nothing
        "mlp": replace(MLP, **BRIEFLY),
        "resnet50": Workload(resnet50, images(2, side=32), **ON_GPU | BRIEFLY),
        "gpt2": Workload(partial(gpt2, n_layer=1, n_embd=48), tokens(2, 8), **ON_GPU | BRIEFLY),
    },
}
