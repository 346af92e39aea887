"""Pitch is turned into piano keys by NumPy in the middle of the step. One frame was tracked far above
the keyboard, and the key that reaches the device has no tensor history."""

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 5,
    "module": "criterion",
    "op": ["gather"],
    "input": "batch['pitch']",
    "samples": [4],
    "dataset_indices": [12],
    "value": 96,
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 12  # dataset index of the planted fault
KEYS = 88


def piano_keys(hertz):
    keys = np.rint(12 * np.log2(hertz.cpu().numpy() / 440) + 48).astype(np.int64)
    return torch.from_numpy(keys).to(hertz.device)


class KeyLoss(nn.Module):
    def forward(self, logits, keys):
        return -logits.log_softmax(-1).gather(-1, keys.unsqueeze(-1)).mean()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, KEYS)
        self.criterion = KeyLoss()

    def training_step(self, batch, batch_idx):
        return self.criterion(self.net(batch["spectrum"]), piano_keys(batch["pitch"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    data = [{"spectrum": torch.randn(10, 6), "pitch": 80 + 900 * torch.rand(10)} for _ in range(64)]
    data[BAD]["pitch"][7] = 7040
    loader = DataLoader(data, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(5))
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1}
