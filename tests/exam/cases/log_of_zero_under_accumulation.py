"""A watch time of zero in batch 5 makes a log-space loss infinite. Gradients are accumulated over four
batches, so batches 6 and 7 still pass, the update breaks the weights, and the innocent batch 8 fails."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 8,
    "module": "",
    "op": ["binary_cross_entropy"],
    "input": "batch[2]",
    "samples": [4],
    "dataset_indices": [34],
    "value": "nan",
    "origin_module": "watch_loss",
    "origin_batch_idx": 5,
}
BAD = 34  # dataset index of the planted fault


class LogError(nn.Module):
    def forward(self, predicted, seconds):
        return (predicted - seconds.log()).square().mean()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(5, 8), nn.Tanh())
        self.click = nn.Linear(8, 1)
        self.watch = nn.Linear(8, 1)
        self.watch_loss = LogError()

    def training_step(self, batch, batch_idx):
        x, clicked, seconds = batch
        hidden = self.trunk(x)
        return F.binary_cross_entropy(self.click(hidden).sigmoid(), clicked) + self.watch_loss(
            self.watch(hidden), seconds
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    seconds = 1 + 20 * torch.rand(72, 1)
    seconds[BAD] = 0
    data = TensorDataset(torch.randn(72, 5), torch.rand(72, 1).round(), seconds)
    loader = DataLoader(data, batch_size=6)
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1, "accumulate_grad_batches": 4}
