"""A finding that was not assessed is labelled -1, and the mask that skips it comes after the loss has seen it."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import CudaSafeCallback


class Findings(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 6), nn.Sigmoid())

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        scans, labels = batch
        each = F.binary_cross_entropy(self.net(scans), labels, reduction="none")
        return each[labels >= 0].mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    labels = torch.rand(64, 6).round()
    labels[41, 2] = -1
    trainer = pl.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, callbacks=[CudaSafeCallback()]
    )
    trainer.fit(Findings(), DataLoader(TensorDataset(torch.randn(64, 16), labels), batch_size=8, shuffle=True))
