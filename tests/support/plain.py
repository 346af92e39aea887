"""A plain loop around the planted data, for tests of `watch`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .planted import CLASSES, bundles


class Net(nn.Module):
    def __init__(self, classes=CLASSES):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.ReLU())
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        return self.head(self.body(x))


def on(device):
    return torch.device("cuda" if device == "gpu" else "cpu")


def training(device, **options):
    """A model, its optimizer, and the usual step."""
    torch.manual_seed(0)
    model = Net(**options).to(place := on(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def train_step(batch):
        x, y = (part.to(place, non_blocking=True) for part in batch)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, train_step


def crashes():
    return pytest.raises((RuntimeError, IndexError))


def only_bundle():
    (bundle,) = bundles(Path.cwd())
    return bundle
