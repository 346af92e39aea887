"""Two phoneme boundaries of one streamed utterance are swapped, so a duration is negative although
the total is right. The dataset is iterable: it has no indices, and Lightning reads it a batch ahead."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 4,
    "module": "regulator",
    "op": ["repeat_interleave"],
    "input": "batch[1]",
    "samples": [1],
    "dataset_indices": None,
    "value": -4,
    "origin_module": None,
    "origin_batch_idx": None,
}
BAD = 25  # place in the stream of the planted fault
FRAMES = 20


class Utterances(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(1)
        for i in range(48):
            boundaries = torch.tensor([0, 3 + i % 2, 8, 11 + i % 3, 16, FRAMES])
            if i == BAD:
                boundaries = boundaries[[0, 1, 3, 2, 4, 5]]
            phonemes = torch.randint(0, 12, (5,), generator=generator)
            yield phonemes, boundaries, torch.randn(FRAMES, 3, generator=generator)


class LengthRegulator(nn.Module):
    def forward(self, states, boundaries):
        durations = (boundaries[:, 1:] - boundaries[:, :-1]).flatten()
        frames = states.flatten(0, 1).repeat_interleave(durations, dim=0, output_size=len(states) * FRAMES)
        return frames.view(len(states), FRAMES, -1)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.phonemes = nn.Embedding(12, 6)
        self.regulator = LengthRegulator()
        self.mel = nn.Linear(6, 3)

    def training_step(self, batch, batch_idx):
        phonemes, boundaries, mel = batch
        return F.l1_loss(self.mel(self.regulator(self.phonemes(phonemes), boundaries)), mel)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    return Model(), {"train_dataloaders": DataLoader(Utterances(), batch_size=6)}, {"max_epochs": 1}
