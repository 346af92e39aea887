"""One mask marks unlabelled pixels with 255. After the crash, confirm the fix from this folder:

cudasafe replay cudasafe/<bundle> --model segmentation_label:fixed
"""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback


class Segmenter(pl.LightningModule):
    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__()
        self.net = nn.Conv2d(3, 5, 3, padding=1)
        self.criterion = nn.CrossEntropyLoss(ignore_index=ignore_index)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        scores = self.net(batch["image"])
        return self.criterion(scores, batch["mask"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def fixed() -> Segmenter:
    return Segmenter(ignore_index=255)


if __name__ == "__main__":
    photos = [{"file": f"{i}.png", "image": torch.rand(3, 8, 24), "mask": torch.randint(5, (8, 24))} for i in range(64)]
    photos[41]["mask"][5:, 18:] = 255
    trainer = pl.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, callbacks=[CudaSafeCallback()]
    )
    trainer.fit(Segmenter(), DataLoader(photos, batch_size=8, shuffle=True))
