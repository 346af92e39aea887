"""The keep rate of stochastic depth falls with every optimizer step and has no floor. Once it is
negative any batch would fail, so nobody may be accused."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 6,
    "module": "blocks.2",
    "op": ["bernoulli"],
    "input": None,
    "samples": None,
    "dataset_indices": None,
    "value": -0.125,
    "origin_module": None,
    "origin_batch_idx": None,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(6, 6)

    def forward(self, x, keep_rate):
        keep = torch.bernoulli(x.new_full((len(x), 1), keep_rate))
        return x + keep * self.branch(x).relu()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(6, 4)

    def training_step(self, batch, batch_idx):
        x, y = batch
        for depth, block in enumerate(self.blocks, start=1):
            x = block(x, 1 - depth * self.global_step / 16)
        return F.cross_entropy(self.head(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(80, 6), torch.randint(0, 4, (80,)))
    return Model(), {"train_dataloaders": DataLoader(data, batch_size=8)}, {"max_epochs": 1}
