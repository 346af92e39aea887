"""Batch 3 puts a label past the last class into a memory bank without using it. The bank is read on
every third step, so the innocent batch 5 fails, and no loss or weight was ever non-finite."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 5,
    "module": "bank",
    "op": ["index_add"],
    "input": "batch[1]",
    "samples": [6],
    "dataset_indices": [30],
    "value": 9,
    "origin_module": None,
    "origin_batch_idx": 3,
}
BAD = 30  # dataset index of the planted fault
CLASSES = 5
SLOTS = 32


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(SLOTS, 4))
        self.register_buffer("labels", torch.zeros(SLOTS, dtype=torch.long))

    @torch.no_grad()
    def push(self, keys, labels):
        self.keys.copy_(torch.cat([self.keys[len(keys) :], keys]))
        self.labels.copy_(torch.cat([self.labels[len(labels) :], labels]))

    def forward(self):
        return F.normalize(self.keys.new_zeros(CLASSES, 4).index_add(0, self.labels, self.keys))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.decoder = nn.Linear(4, 6)
        self.bank = Bank()

    def training_step(self, batch, batch_idx):
        x, y = batch
        z = self.encoder(x)
        loss = F.mse_loss(self.decoder(z), x)
        if batch_idx % 3 == 2:
            loss = loss - (F.normalize(z) @ self.bank().T).amax(1).mean()
        self.bank.push(z.detach(), y)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    labels = torch.randint(0, CLASSES, (64,))
    labels[BAD] = 9
    loader = DataLoader(TensorDataset(torch.randn(64, 6), labels), batch_size=8)
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1}
