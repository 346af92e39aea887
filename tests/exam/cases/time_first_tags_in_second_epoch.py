"""A tagging loss is switched on after one epoch of warm-up, and meets a tag that the head lacks.
Batches are time-first named tuples with as many time steps as samples, drawn from a shuffled subset."""

from typing import NamedTuple

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

EXPECT = {
    "stage": "train",
    "epoch": 1,
    "batch_idx": 4,
    "module": "tagger",
    "op": ["nll_loss", "cross_entropy"],
    "input": "batch.tags",
    "samples": [3],
    "dataset_indices": [21],
    "value": 5,
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 21  # dataset index of the planted fault
TAGS = 5


class Sentences(NamedTuple):
    words: torch.Tensor
    tags: torch.Tensor


def collate(rows):
    return Sentences(*(torch.stack(column, dim=1) for column in zip(*rows)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, TAGS)

    def forward(self, states, tags):
        return F.cross_entropy(self.out(states).flatten(0, 1), tags.flatten())


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 6)
        self.next_word = nn.Linear(6, 20)
        self.tagger = Tagger()

    def training_step(self, batch, batch_idx):
        states = self.words(batch.words).cumsum(0).tanh()
        loss = F.cross_entropy(self.next_word(states[:-1]).flatten(0, 1), batch.words[1:].flatten())
        if self.current_epoch >= 1:
            loss = loss + self.tagger(states, batch.tags)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    words, tags = torch.randint(0, 20, (64, 8)), torch.randint(0, TAGS, (64, 8))
    kept = list(range(16, 64))
    tags[kept[BAD], 1] = TAGS
    data = Subset(TensorDataset(words, tags), kept)
    loader = DataLoader(
        data, batch_size=8, collate_fn=collate, shuffle=True, generator=torch.Generator().manual_seed(3)
    )
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 2}
