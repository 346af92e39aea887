"""Models and data whose faults take a search to explain."""

import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, TensorDataset

from support import CLASSES, Classifier

WORDS = 20


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On a busy machine, threads that spin for each other make tiny steps ten times slower."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


class Shifting(Classifier):
    """A sample may move `shift` for good, and another may reach for the table's last row. Together they overrun it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 6)
        self.register_buffer("shift", torch.tensor(0))

    def loss(self, batch):
        x, y, moves, rows = batch
        x = x + self.table(rows + self.shift)
        self.shift += moves.sum()
        return super().loss((x, y))


class Jittered(Shifting):
    """Now and then it looks one row further, by Python's generator."""

    def loss(self, batch):
        x, y, _, rows = batch
        return Classifier.loss(self, (x + self.table(rows + (random.random() < 0.2)), y))


def shifting_data(size, mover, reacher):
    generator = torch.Generator().manual_seed(0)
    moves, rows = torch.zeros(size, dtype=torch.long), torch.randint(0, 3, (size,), generator=generator)
    moves[mover], rows[reacher] = 1, 3
    x, y = torch.randn(size, 6, generator=generator), torch.randint(0, CLASSES, (size,), generator=generator)
    return TensorDataset(x, y, moves, rows)


class Tagger(Classifier):
    """Fails at a bad word or a bad label. BatchNorm rejects a batch of one."""

    def __init__(self, tally=None):
        super().__init__()
        self.words, self.norm, self.tally = nn.Embedding(WORDS, 6), nn.BatchNorm1d(6), tally

    def loss(self, batch):
        if self.tally:
            with open(self.tally, "a") as file:
                file.write(".")
        return super().loss((self.norm(self.words(batch[0]).mean(1)), batch[1]))


def tagged(size, bad_words=(), bad_labels=()):
    generator = torch.Generator().manual_seed(0)
    words = torch.randint(0, WORDS, (size, 5), generator=generator)
    labels = torch.randint(0, CLASSES, (size,), generator=generator)
    words[list(bad_words), 2], labels[list(bad_labels)] = WORDS, CLASSES
    return TensorDataset(words, labels)


class Stream(IterableDataset):
    """Sentences of growing length, so that no two padded batches have one shape."""

    def __init__(self, size, bad):
        self.size, self.bad = size, bad

    def __iter__(self):
        for number in range(self.size):
            words = torch.randint(0, WORDS, (2 + number,))
            words[1] += WORDS * (number == self.bad)
            yield words, number % CLASSES, f"line {number}\x1b[2J"


def padded(items):
    words, labels, names = zip(*items, strict=True)
    return pad_sequence(words, batch_first=True), torch.tensor(labels), list(names)


class Positional(Tagger):
    """Takes sentences of up to WORDS words."""

    def loss(self, batch):
        places = torch.arange(batch[0].shape[1], device=self.device)
        return self.criterion(self.net(self.words(places).mean(0) + self.words(batch[0]).mean(1)), batch[1])


def sentences(size, too_long):
    lengths = [WORDS + 3 if number in too_long else 2 + number % 7 for number in range(size)]
    return [(1 + torch.arange(length) % 9, length % CLASSES, "text") for length in lengths]


class Rooted(Classifier):
    """A sample of zeros gives a finite loss but a NaN gradient, which the next step's BCE meets."""

    def loss(self, batch):
        size = (self.net(batch[0]) - self.net.bias).square().sum(1).sqrt()
        return nn.functional.binary_cross_entropy(size.sigmoid(), (batch[1] > 1).float())


class Fickle(Classifier):
    """Batch 3 fails on two visits out of three, counted across processes."""

    def __init__(self, visits):
        super().__init__()
        self.visits = visits

    def training_step(self, batch, batch_idx):
        if batch_idx == 3:
            with open(self.visits, "a") as file:
                file.write(".")
            if os.path.getsize(self.visits) % 3:
                batch[1][0] = CLASSES
        return self.loss(batch)


def steps_run(tally):
    return Path(tally).stat().st_size
