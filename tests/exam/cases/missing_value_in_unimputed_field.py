"""Lab results are often NaN and are imputed. Vital signs were assumed complete, but one patient lacks
one. No op made that NaN, and the many others in the batch are harmless."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 7,
    "module": "criterion",
    "op": ["binary_cross_entropy"],
    "input": "batch['vitals']",
    "samples": [1],
    "dataset_indices": [57],
    "value": "nan",
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 57  # dataset index of the planted fault


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.risk = nn.Sequential(nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
        self.criterion = nn.BCELoss()

    def training_step(self, batch, batch_idx):
        features = torch.cat([batch["labs"].nan_to_num(0.0), batch["vitals"]], dim=1)
        return self.criterion(self.risk(features).squeeze(1), batch["readmitted"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    labs = torch.randn(60, 5).masked_fill(torch.rand(60, 5) < 0.3, torch.nan)
    vitals, readmitted = torch.randn(60, 4), torch.rand(60).round()
    vitals[BAD, 2] = torch.nan
    data = [{"labs": a, "vitals": b, "readmitted": c} for a, b, c in zip(labs, vitals, readmitted)]
    return Model(), {"train_dataloaders": DataLoader(data, batch_size=8)}, {"max_epochs": 1}
