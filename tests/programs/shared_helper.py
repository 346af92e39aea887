"""Two helpers of the step lead to one variable, which the loop changes. Record 41 fails if that is missed."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import watch

model, labels = torch.nn.Linear(6, 4), torch.zeros(48, dtype=torch.long)
labels[[41, 43]] = torch.tensor([3, 99])


def target(batch):
    return batch[1] + shift


def first_loss(batch):
    return F.cross_entropy(model(batch[0]), target(batch))


def second_loss(batch):
    return F.nll_loss(model(batch[0]), target(batch))


with watch(model, anchor_every=1000, diagnose=False) as run:
    for index, batch in enumerate(run.batches(DataLoader(TensorDataset(torch.randn(48, 6), labels), 8))):
        shift = int(index < 3)
        run.step(lambda batch: (first_loss(batch) + second_loss(batch)).backward(), batch)
