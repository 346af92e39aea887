"""Random dataset wrappers, samplers, collate functions and models, with one bad record or a faulty model.

COMPOSED_SEEDS=500 runs that many seeds.
"""

import os
import random
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import crash
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate, random_split

from lightning_cudasafe import replay

SEEDS = range(int(os.environ.get("COMPOSED_SEEDS", 24)))
WORDS, CLASSES, WIDTH = 30, 5, 7


class Records(Dataset):
    def __init__(self, name, size, is_ragged):
        self.rows = [
            {
                "name": f"{name}/{at}",
                "words": torch.randint(1, WORDS, (random.randint(3, WIDTH) if is_ragged else WIDTH,)),
                "x": torch.randn(4),
                "y": random.randrange(CLASSES),
            }
            for at in range(size)
        ]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Augmented(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return (row := self.inner[index]) | {"x": row["x"] + 0.1 * torch.randn(4)}


class Reversed(Augmented):
    def __getitem__(self, index):
        return self.inner[len(self.inner) - 1 - index]


WRAPPERS = [
    lambda data, more: random_split(data, [0.8, 0.2])[0],
    lambda data, more: Subset(data, torch.randperm(len(data))[4:]),
    lambda data, more: ConcatDataset([more(), data]),
    lambda data, more: Augmented(data),
    lambda data, more: Reversed(data),
]


def padded(rows, **how):
    batch = default_collate([{"x": row["x"], "y": row["y"]} for row in rows])
    return batch | {"words": pad_sequence([row["words"] for row in rows], **{"batch_first": True} | how)}


def by_length(rows):
    return padded(sorted(rows, key=lambda row: -len(row["words"])))


def filtered(rows):
    return padded([row for row in rows if row["name"][-1] != "3"] or rows)


def flattened(rows):
    return padded(rows) | {"words": torch.cat([row["words"] for row in rows])}


def packed(rows):
    words = flattened(rows)["words"]
    return padded(rows) | {"words": F.pad(words, (0, -len(words) % len(rows))).view(len(rows), -1)}


def mixed(rows):
    batch, other = padded(rows), torch.randperm(len(rows))
    return batch | {"x": 0.7 * batch["x"] + 0.3 * batch["x"][other], "y2": batch["y"][other]}


def shuffled(rows):
    return padded(random.sample(rows, len(rows)))


COLLATES = [None, None, padded, by_length, filtered, flattened, packed, mixed, shuffled]
COLLATES += [partial(padded, batch_first=False), partial(padded, padding_side="left")]


class Model(pl.LightningModule):
    def __init__(self, norm, fault=None, late=0):
        super().__init__()
        self.fault, self.late = fault, late
        self.words, self.head = nn.Embedding(WORDS, 4), nn.Sequential(nn.Linear(4, 8), norm(), nn.Linear(8, CLASSES))
        self.register_buffer("used", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        fault = self.fault if self.global_step >= self.late else None
        words = batch["words"] + 3 * (fault == "offset")
        scores = self.head(batch["x"] + self.words(words).mean())
        loss = F.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores)) + scores.square().mean()
        if fault == "store":
            kept = (batch["y"] == 0).sum()
            torch.zeros(3)[self.used + torch.arange(kept)] = 1
            self.used += kept
        for labels in (batch[name] for name in ("y", "y2") if name in batch):
            loss = loss + F.cross_entropy(scores[:, : CLASSES - (fault == "small_head")], labels)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=30 if self.fault == "diverges" else 0.01)


def compose(seed):
    pl.seed_everything(seed, verbose=False)
    collate = random.choice(COLLATES)
    made = []

    def more():
        made.append(Records(f"part{len(made)}", random.randint(56, 72), is_ragged=collate is not None))
        return made[-1]

    data = more()
    for wrap in random.choices(WRAPPERS, k=random.randint(0, 3)):
        data = wrap(data, more)
    size = random.choice([3, 4, 7, 8])
    order = torch.randperm(len(data)).tolist()
    sampling = random.choice(
        [
            {"batch_size": size},
            {"batch_size": size, "shuffle": True},
            {"batch_size": size, "sampler": order},
            {"batch_sampler": [order[at : at + size] for at in range(0, len(order), size)]},
        ]
    )
    norm = random.choice([nn.Identity, nn.ReLU, partial(nn.Dropout, 0.1)])
    return DataLoader(data, collate_fn=collate, **sampling), made, norm


def plant(row):
    kind = random.choice(["word", "label", "nan"])
    if kind == "word":
        row["words"][random.randrange(len(row["words"]))] = random.choice([WORDS, 999, -1])
    elif kind == "label":
        row["y"] = random.choice([CLASSES, 255, -1])
    else:
        row["x"][1] = torch.nan


@pytest.mark.parametrize("seed", SEEDS)
def test_the_planted_record_is_named_and_no_other(seed, tmp_path):
    loader, made, norm = compose(seed)
    names = [loader.dataset[at]["name"] for at in range(len(loader.dataset))]
    index = random.choice([at for at, name in enumerate(names) if name[-1] != "3"])
    part, _, inner = names[index].removeprefix("part").partition("/")
    plant(made[int(part)].rows[int(inner)])
    report = replay(crash(tmp_path, "cpu", Model(norm), loader))
    named = report.culprit.dataset_indices if report.culprit else None
    assert (named, report.blame) == ([index], "sample"), str(report)
    for record in report.culprit.records:
        assert eval(record.dataset, {"loader": loader})[record.index]["name"] == record.fields["name"] == names[index]
        assert record.index == int(inner) and report.culprit.confirmed


@pytest.mark.parametrize("seed", sorted({*SEEDS[::2], 54, 56}))  # in those two, no earlier batch has the value
def test_no_record_is_blamed_when_the_model_is_at_fault(seed, tmp_path):
    loader, _, norm = compose(seed)
    model = Model(norm, random.choice(["offset", "small_head", "store", "diverges"]), late=random.randint(3, 6))
    report = replay(crash(tmp_path, "cpu", model, loader, max_epochs=9))
    assert report.verdict == "reproduced"
    if (
        report.culprit and report.culprit.samples
    ):  # no earlier batch had such a value, so the model was never shown to change
        assert (model.fault in ("offset", "small_head"), report.blame) == (True, "mismatch"), str(report)
