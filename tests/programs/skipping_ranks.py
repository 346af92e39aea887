"""Two ranks evaluate 21 records without those that are skipped. Each writes what it saw."""

import json
import os
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, DistributedSampler

from lightning_cudasafe import CudaSafeCallback, watch

found = {}
accelerator = Accelerator(cpu=True)
for name in ("even_batches", "split_batches", "dispatch_batches"):
    accelerator.dataloader_config = DataLoaderConfiguration(**{name: True})
    for size in (2, 4):
        loader = accelerator.prepare(DataLoader(range(21), size))
        with watch(torch.nn.Linear(1, 1), skip={"validate": [2, 3, 20]}) as run:
            gathered = [run.step(accelerator.gather_for_metrics, each) for each in run.batches(loader, "validate")]
        found[f"accelerate {name} {size}"] = torch.cat(gathered).tolist()


def count(batch):
    dist.all_reduce(total := torch.tensor(len(batch)))
    return int(total)


def synchronised(size, skipped):
    loader = DataLoader(range(20), size, sampler=DistributedSampler(range(20), shuffle=False))
    with watch(torch.nn.Linear(1, 1), skip={"validate": skipped}) as run:
        return sum(run.step(count, batch) for batch in run.batches(loader, "validate"))


class Mean(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def validation_step(self, batch, batch_idx):
        self.log("mean", batch.float().mean(), batch_size=len(batch), sync_dist=True)


found["count"] = synchronised(2, [17, 19])
quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
callback = CudaSafeCallback(skip={"validate": [3]})
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=callback, **quiet)
found["mean"] = trainer.validate(Mean(), DataLoader(range(20), 1), verbose=False)[0]["mean"]
Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(found))
dist.barrier()
synchronised(1, [3])
