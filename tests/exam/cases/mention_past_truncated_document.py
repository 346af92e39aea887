"""Documents are cut to their real length one at a time, and one mention points just past the end of
its own. The same position is legal in longer documents. The batch is a dataclass that holds a list."""

from dataclasses import dataclass

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 3,
    "module": "pool",
    "op": ["index_select"],
    "input": "batch.mentions[4]",
    "samples": [4],
    "dataset_indices": [22],
    "value": 7,
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 22  # dataset index of the planted fault


@dataclass
class Documents:
    tokens: torch.Tensor
    lengths: list[int]
    mentions: list[torch.Tensor]
    topic: torch.Tensor


def collate(rows):
    tokens, mentions, topics = zip(*rows)
    return Documents(
        pad_sequence(tokens, batch_first=True), [len(t) for t in tokens], list(mentions), torch.tensor(topics)
    )


class MentionPool(nn.Module):
    def forward(self, states, lengths, mentions):
        pooled = []
        for document, length, positions in zip(states, lengths, mentions):
            pooled.append(document[:length].index_select(0, positions).mean(0))
        return torch.stack(pooled)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 6)
        self.pool = MentionPool()
        self.head = nn.Linear(6, 3)

    def training_step(self, batch, batch_idx):
        pooled = self.pool(self.words(batch.tokens), batch.lengths, batch.mentions)
        return F.cross_entropy(self.head(pooled), batch.topic)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    data = []
    for i in range(48):
        length = 6 + i % 7
        data.append((torch.randint(1, 30, (length,)), torch.randint(0, length, (2 + i % 3,)), i % 3))
    tokens, mentions, _ = data[BAD]
    mentions[-1] = len(tokens)
    loader = DataLoader(data, batch_size=6, collate_fn=collate)
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1}
