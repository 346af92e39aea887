"""draws_throughout.py alone|watched: print a draw from each generator after each point at which we might start."""

import random
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader


def draw():
    print(random.random(), np.random.rand(), torch.rand(1).item())


random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
batches = DataLoader(torch.ones(4, 2), batch_size=2, shuffle=True)
list(batches)
draw()

if sys.argv[1] == "watched":
    from lightning_cudasafe import watch

    with watch(model) as run:
        for batch in run.batches(batches):
            run.step(model, batch)
else:
    list(batches)
draw()

import pytorch_lightning as pl  # noqa: E402 (It imports rich, which draws, unless that has been imported already.)

draw()

if sys.argv[1] == "watched":
    from lightning_cudasafe import CudaSafeCallback

    CudaSafeCallback()
pl.trainer.connectors.callback_connector._load_external_callbacks("pytorch_lightning.callbacks_factory")
draw()
