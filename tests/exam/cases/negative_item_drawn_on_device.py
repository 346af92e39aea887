"""Negative items are drawn on the device as if ids started at 1, so a rare draw is one past the table.
The batch is blameless, and the CPU cannot repeat the draw."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 5,
    "module": "items",
    "op": ["embedding", "index_select"],
    "input": None,
    "samples": None,
    "dataset_indices": None,
    "value": 2000,
    "origin_module": None,
    "origin_batch_idx": None,
    "verdict": "device_only",
    "devices": ["standin"],
}
ITEMS = 2000


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(20, 4)
        self.items = nn.Embedding(ITEMS, 4)

    def training_step(self, batch, batch_idx):
        user, liked = batch
        other = torch.randint(1, ITEMS + 1, liked.shape, device=liked.device)
        margin = (self.users(user) * (self.items(liked) - self.items(other))).sum(1)
        return -F.logsigmoid(margin).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    model = Model()
    data = TensorDataset(torch.randint(0, 20, (64,)), torch.randint(0, ITEMS, (64,)))
    torch.manual_seed(400)
    return model, {"train_dataloaders": DataLoader(data, batch_size=8)}, {"max_epochs": 1}
