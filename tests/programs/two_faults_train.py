"""two_faults_train.py x|y: train `my_model` on the GPU, with that field of sample 29 bad."""

import sys

import torch
from my_model import Batch, Model, step
from support import trainer

from lightning_cudasafe import CudaSafeCallback

rows = [{"x": torch.ones(1), "y": 0} for _ in range(48)]
rows[29] |= {"x": {"x": torch.ones(1) * 500}, "y": {"y": 2}}[sys.argv[1]]
data = torch.utils.data.DataLoader(rows, 8, collate_fn=lambda rows: Batch(torch.utils.data.default_collate(rows)))
trainer("gpu", CudaSafeCallback()).fit(Model(step), data)
