"""A model with frozen layers, whose process aborts at the bad label."""

import os

import pytorch_lightning as pl
from support import CLASSES, loader, trainer
from support.frozen_cases import FineTuned

from lightning_cudasafe import CudaSafeCallback


class Aborts(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch[1].max() == CLASSES:
            os.abort()


trainer("cpu", Aborts(), CudaSafeCallback(anchor_every=2)).fit(FineTuned(), loader(bad=[43]))
