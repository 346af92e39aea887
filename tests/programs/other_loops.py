"""train.py LOOP DEVICE, with a bad label at index 21. Under torchrun it has ranks."""

import os
import sys

import torch
import torch.nn.functional as F
from support.frameworks import LOOPS, unwatched
from support.plain import Net
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_cudasafe import watch


def ranks(device, data, watching):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_step(batch):
        optimizer.zero_grad()
        try:
            loss = F.cross_entropy(model(batch[0]), batch[1])
        except IndexError:
            if os.environ.get("ABORTS"):
                os.abort()
            raise
        loss.backward()
        torch.distributed.all_reduce(loss.detach())
        optimizer.step()

    with watching(model, optimizer) as run:
        for batch in run.batches(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))):
            run.step(train_step, batch)


labels = torch.arange(96) % 4
labels[21] = 99
loop, device = sys.argv[1:]
options = {"devices": 2, "strategy": "ddp"} if loop == "fabric" and "RANK" in os.environ else {}
data = TensorDataset(torch.randn(96, 6, generator=torch.Generator().manual_seed(0)), labels)
(LOOPS | {"ranks": ranks})[loop](device, data, unwatched if os.environ.get("UNWATCHED") else watch, **options)
