"""Scripts with a callback of their own, which `cudasafe bisect` takes over from. Sample 21 is bad."""

import sys

import torch
from support import Classifier, labelled, trainer
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback


class Fetches(Classifier):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Refuses(Classifier):
    def loss(self, batch):
        if batch[1].max() == 4:
            raise ValueError("unknown class")
        return super().loss(batch)


job = sys.argv[1]
data = labelled(bad=[] if job == "nan_loss" else [21])
if job == "nan_loss":
    data.tensors[0][21] = torch.nan
model = {"fetches": Fetches, "value_error": Refuses}.get(job, Classifier)()
if job == "compiled":
    model = torch.compile(model, backend="aot_eager_decomp_partition")
trainer("cpu", CudaSafeCallback(stop_on_nonfinite=job == "nan_loss")).fit(model, DataLoader(data, 8))
