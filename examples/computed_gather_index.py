"""Every landmark is a legal pixel, but one is on the last row, and its index into a smaller map rounds up."""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback


class Landmarks(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.heatmap = nn.Conv2d(1, 1, 2, stride=2)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        heat = self.heatmap(batch["image"]).flatten(1)
        cell = (batch["points"] / 2).round().long()  # should round down
        return -heat.gather(1, cell[..., 0] * 16 + cell[..., 1]).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    faces = [
        {"id": f"face-{i}", "image": torch.rand(1, 32, 32), "points": torch.randint(30, (5, 2))} for i in range(64)
    ]
    faces[41]["points"][3, 0] = 31
    trainer = pl.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, callbacks=[CudaSafeCallback()]
    )
    trainer.fit(Landmarks(), DataLoader(faces, batch_size=8, shuffle=True))
