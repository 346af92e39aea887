"""Sparse category ids go through a lookup table whose gaps hold -1. The second validation set uses a
retired id: it is inside the table, so the lookup passes and the loss fails."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "validate",
    "epoch": 0,
    "batch_idx": 3,
    "module": "criterion",
    "op": ["nll_loss", "cross_entropy"],
    "input": "batch[1]['category']",
    "samples": [2],
    "dataset_indices": [20],
    "value": -1,
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 20  # dataset index of the planted fault
CATEGORIES = [1, 2, 3, 5, 8, 9, 13]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        table = torch.full((max(CATEGORIES) + 1,), -1)
        table[CATEGORIES] = torch.arange(len(CATEGORIES))
        self.register_buffer("class_of", table, persistent=False)
        self.net = nn.Linear(6, len(CATEGORIES))
        self.criterion = nn.CrossEntropyLoss()

    def loss(self, batch):
        features, meta = batch
        return self.criterion(self.net(features), self.class_of[meta["category"]])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def split(rows):
    return [(torch.randn(6), {"category": CATEGORIES[i * 3 % 7], "crowd": -1 if i % 4 else 1}) for i in range(rows)]


def build():
    torch.manual_seed(0)
    train, seen, shifted = split(32), split(32), split(30)
    shifted[BAD][1]["category"] = 12
    fit = {
        "train_dataloaders": DataLoader(train, batch_size=8),
        "val_dataloaders": [DataLoader(seen, batch_size=8), DataLoader(shifted, batch_size=6)],
    }
    return Model(), fit, {"max_epochs": 1}
