"""A sweep keeps a trial's exception in a cycle, as Optuna does. The next trial forks loader workers.

Run: python -m standin kept_exception_kills_workers.py [callback|plain]
Expected: the second trial, which is healthy, finishes.
"""

import gc
import logging
import sys

import pytorch_lightning as pl
import support
import torch
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback

logging.disable(logging.INFO)
WITH_CALLBACK = sys.argv[1:] != ["plain"]


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        if index == 0 and torch.utils.data.get_worker_info():
            gc.collect()  # a worker gets to a full collection sooner or later
        return torch.ones(6)


class Model(pl.LightningModule):
    def __init__(self, diverges):
        super().__init__()
        self.net, self.diverges = torch.nn.Linear(6, 4), diverges

    def training_step(self, batch, batch_idx):
        if self.diverges and batch_idx == 3 and not WITH_CALLBACK:
            raise RuntimeError("the loss is NaN")
        return self.net(batch).mean() * (float("nan") if self.diverges and batch_idx == 3 else 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def trial(diverges):
    callbacks = [CudaSafeCallback(stop_on_nonfinite=True, diagnose=False)] * WITH_CALLBACK
    trainer = support.trainer("gpu", *callbacks)
    failure = None
    try:
        trainer.fit(Model(diverges), DataLoader(Data(), batch_size=8, num_workers=1))
    except RuntimeError as error:
        failure = error
    print("GOT", "diverging" if diverges else "healthy", "trial:", repr(failure)[:150])


trial(diverges=True)
trial(diverges=False)
