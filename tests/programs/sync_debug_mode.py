"""A healthy run that forbids synchronisation during its loop. Run: python -m standin sync_debug_mode.py

Expected: the same outcome with and without the callback.
"""

import logging
import warnings

import pytorch_lightning as pl
import support
import torch
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback

logging.disable(logging.INFO)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(6, 4)
        self.frozen = torch.nn.Parameter(torch.ones(2**15), requires_grad=False)

    def on_train_epoch_start(self):
        torch.cuda.set_sync_debug_mode("error")

    def on_train_epoch_end(self):
        torch.cuda.set_sync_debug_mode("default")

    def training_step(self, batch, batch_idx):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters())


for callbacks in ([], [CudaSafeCallback()]):
    trainer = support.trainer("gpu", *callbacks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Model(), DataLoader(torch.randn(64, 6), batch_size=8, pin_memory=True))
    print("GOT", len(callbacks), [str(w.message) for w in caught if "cudasafe" in str(w.message)])
