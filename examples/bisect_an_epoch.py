"""List every sample that would crash an epoch, then train without them. Needs no GPU and no download."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_cudasafe import bisect_epoch


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(100, 16)
        self.head = nn.Linear(16, 3)
        self.criterion = nn.CrossEntropyLoss()

    def training_step(self, batch, batch_idx):
        words, labels = batch
        return self.criterion(self.head(self.words(words).mean(1)), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    words, labels = torch.randint(0, 100, (512, 12)), torch.randint(0, 3, (512,))
    words[41, 7] = words[477, 0] = 100  # past the vocabulary
    labels[310] = -1  # "unlabelled"
    dataset, model = TensorDataset(words, labels), Classifier()

    result = bisect_epoch(model, DataLoader(dataset, batch_size=16, shuffle=True), find_all=True)
    print(result)

    bad = set(result.by_loader["train"])
    clean = Subset(dataset, [index for index in range(len(dataset)) if index not in bad])
    trainer = pl.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, DataLoader(clean, batch_size=16, shuffle=True))
    print(f"Trained without {sorted(bad)}.")
