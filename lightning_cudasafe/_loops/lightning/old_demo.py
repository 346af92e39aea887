"""The model of the first release's demo. Its bundles name this class, and `_bundle/migrate.py` leads them here."""

import pytorch_lightning as pl
from torch import Tensor, nn


class Segmenter(pl.LightningModule):
    """Five classes, and no `ignore_index`."""

    net: nn.Module
    criterion: nn.Module

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        scores = self.net(batch["image"])
        return self.criterion(scores, batch["mask"])
