"""What the overhead benchmark trains. The data is random and held in memory, so that no loader hides a cost."""

from dataclasses import dataclass
from itertools import pairwise

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Workload:
    net: object
    batch: object
    steps: int


class Trains(pl.LightningModule):
    def __init__(self, net, shows_loss):
        super().__init__()
        self.net, self.shows_loss = net, shows_loss

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())
        if self.shows_loss:
            self.log("loss", loss, prog_bar=True)  # this synchronises
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


class Repeats(torch.utils.data.Dataset):
    def __init__(self, batch, steps):
        self.batch, self.steps = batch, steps

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        return self.batch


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


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return Logits(GPT2LMHeadModel(GPT2Config()))


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    return Logits(ResNetForImageClassification(ResNetConfig(num_labels=1000)))


def rows():
    return torch.randn(32, 32), torch.randint(10, (32,))


def images(count):
    return lambda: (torch.randn(count, 3, 224, 224), torch.randint(10, (count,)))


def tokens(count, length):
    return lambda: (torch.randint(50257, (count, length)), torch.randint(50257, (count, length)))


WORKLOADS = {
    "cpu": {
        "mlp": Workload(mlp, rows, 1500),
        "convnet": Workload(convnet, images(32), 20),
        "gpt2": Workload(gpt2, tokens(1, 128), 12),
    },
    "cuda": {
        "mlp": Workload(mlp, rows, 1500),
        "resnet50": Workload(resnet50, images(128), 100),
        "gpt2": Workload(gpt2, tokens(8, 512), 100),
    },
}
