"""One utterance has a speaker who is missing from the speaker table. The collate function sorts by
length, so positions in the batch no longer follow the sampler's order."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 4,
    "module": "voices",
    "op": ["embedding", "index_select"],
    "input": "batch['speaker']",
    "samples": [7],
    "dataset_indices": [33],
    "value": 7,
    "origin_module": None,
    "origin_batch_idx": None,
    "also_fair": {"dataset_indices": [None]},
}
BAD = 33  # dataset index of the planted fault
SPEAKERS = 6


def collate(rows):
    rows = sorted(rows, key=lambda row: len(row["frames"]), reverse=True)
    return {
        "frames": pad_sequence([row["frames"] for row in rows], batch_first=True),
        "lengths": torch.tensor([len(row["frames"]) for row in rows]),
        "speaker": torch.tensor([row["speaker"] for row in rows]),
    }


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 5)
        self.voices = nn.Embedding(SPEAKERS, 5)

    def training_step(self, batch, batch_idx):
        pooled = self.encoder(batch["frames"].sum(1) / batch["lengths"][:, None])
        return 1 - F.cosine_similarity(pooled, self.voices(batch["speaker"])).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    data = [{"frames": torch.randn(3 + i * 5 % 11, 4), "speaker": i % SPEAKERS} for i in range(64)]
    data[BAD]["speaker"] = 7
    loader = DataLoader(data, batch_size=8, collate_fn=collate)
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1}
