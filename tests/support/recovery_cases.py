"""A small job with everything that makes resuming hard: shuffling, dropout, Adam, schedulers and state of its own."""

import random

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

SIZE, BATCH, CLASSES = 192, 8, 4
BAD = [17, 101, 150]


class Records(Dataset):
    """A `bad` record has a label past the classes. A `silent` one has a finite loss, and a gradient that is not."""

    def __init__(self, size=SIZE, bad=(), silent=(), seed=0, noise=False, log=None, label=CLASSES):
        generator = torch.Generator().manual_seed(seed)
        self.features = torch.randn(size, 6, generator=generator)
        self.labels = torch.randint(0, CLASSES, (size,), generator=generator)
        self.labels[list(bad)], self.features[list(silent)] = label, 0
        self.noise, self.log = noise, log

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                print(index, file=file)
        noise = (torch.rand(()) + random.random() + np.random.rand()) / 100 if self.noise else 0
        return {"x": self.features[index] + noise, "y": self.labels[index], "index": index}


class Model(pl.LightningModule):
    def __init__(self, width=16, lr=0.01, norm=False):
        super().__init__()
        self.save_hyperparameters()
        self.first = nn.Linear(6, width, bias=False)
        self.rest = nn.Sequential(nn.BatchNorm1d(width) if norm else nn.Identity(), nn.Dropout(0.2), nn.ReLU())
        self.head = nn.Linear(width, CLASSES)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.rest(self.first(batch["x"]))), batch["y"])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["y"]))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["y"]))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Poisonable(Model):
    """A silent record makes `first` NaN. That reaches a kernel which checks its input only in every fifth step."""

    def training_step(self, batch, batch_idx):
        loudness = self.first(batch["x"]).square().mean(-1).sqrt()
        loss = self.loss(batch) + loudness.mean() / 100
        if batch_idx % 5 == 4:
            loss = loss + F.binary_cross_entropy(loudness.sigmoid(), torch.ones_like(loudness)) / 100
        return loss


def shuffled(dataset, **options):
    return DataLoader(dataset, **{"batch_size": BATCH, "shuffle": True} | options)


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name].cpu(), other[name].cpu()) for name in one)


class Counting(Model):
    """The job in fixtures/recovery-ff24aaf. It has state that no `state_dict` holds."""

    def __init__(self):
        super().__init__()
        self.seen, self.rest.history = 0, []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += 1
        self.rest.history.append(batch_idx)


def counted_records():
    return shuffled(Records(48, bad=[21, 45], label=99), shuffle=False)
