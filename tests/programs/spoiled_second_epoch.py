"""spoiled_second_epoch.py --device=DEVICE INDEX...: these labels, and one of validation's, go bad after epoch 0."""

import sys

import pytorch_lightning as pl
from support import Classifier, loader, trainer

from lightning_cudasafe import CudaSafeCallback


class Spoil(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        for index in map(int, sys.argv[2:]):
            trainer.train_dataloader.dataset.tensors[1][index] = 4
            trainer.val_dataloaders.dataset.tensors[1][5] = 4


print("chatter")
device = sys.argv[1].removeprefix("--device=")
run = trainer(device, Spoil(), CudaSafeCallback(), max_epochs=2)
run.fit(Classifier(), loader(128, shuffle=True), loader(16))
