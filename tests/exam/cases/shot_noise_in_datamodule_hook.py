"""The datamodule adds shot noise once the batch is on the device. Two frames dip below the black level,
which gives negative Poisson rates before the step has begun and outside every module."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 3,
    "module": None,
    "op": ["poisson"],
    "input": "batch['raw']",
    "samples": [1, 5],
    "dataset_indices": [25, 29],
    "value": -0.5,
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 25  # dataset index of the planted fault
ALSO_BAD = 29
BLACK_LEVEL = 64


class Frames(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        raw = torch.randint(BLACK_LEVEL, 1024, (48, 1, 6, 6))
        raw[BAD, 0, 4, 1] = 60
        raw[ALSO_BAD, 0, 0, 3] = 52
        self.data = [{"raw": frame, "exposure": torch.rand(1)} for frame in raw]

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        photons = (batch["raw"] - BLACK_LEVEL) / 8
        return torch.poisson(photons) / 120, photons / 120, batch["exposure"]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.denoise = nn.Conv2d(1, 1, 3, padding=1)

    def training_step(self, batch, batch_idx):
        noisy, clean, exposure = batch
        return F.mse_loss(self.denoise(noisy * exposure[..., None, None]), clean)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    return Model(), {"datamodule": Frames()}, {"max_epochs": 1}
