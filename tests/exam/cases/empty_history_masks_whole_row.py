"""A new user has no history, so every key of their attention row is masked and its softmax is NaN.
The -inf itself is deliberate, comes from another module, and is in the other rows too."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 6,
    "module": "",
    "op": ["binary_cross_entropy"],
    "input": "batch['history']",
    "samples": [0],
    "dataset_indices": [40],
    "value": "nan",
    "origin_module": "attention",
    "origin_batch_idx": None,
}
BAD = 40  # dataset index of the planted fault


class Scores(nn.Module):
    def forward(self, query, keys, padding):
        return torch.einsum("bd,btd->bt", query, keys).masked_fill(padding, -torch.inf)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = Scores()

    def forward(self, query, keys, padding):
        return torch.einsum("bt,btd->bd", self.scores(query, keys, padding).softmax(-1), keys)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(30, 6)
        self.attention = Attention()
        self.head = nn.Linear(12, 1)

    def training_step(self, batch, batch_idx):
        candidate, history = self.items(batch["candidate"]), self.items(batch["history"])
        taste = self.attention(candidate, history, batch["history"] == 0)
        p = self.head(torch.cat([candidate, taste], dim=1)).sigmoid().squeeze(1)
        return F.binary_cross_entropy(p, batch["clicked"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    data = []
    for i in range(64):
        seen = 0 if i == BAD else 1 + i % 6
        history = F.pad(torch.randint(1, 30, (seen,)), (0, 7 - seen))
        data.append({"candidate": 1 + i % 29, "history": history, "clicked": torch.rand(()).round()})
    loader = DataLoader(data, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(2))
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1}
