"""A model with frozen layers, ways in which they change after all, and what a bundle's snapshots hold."""

import json

import torch
from safetensors.torch import load_file
from torch import nn

from support import CLASSES, Classifier


class FineTuned(Classifier):
    def __init__(self, change=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, CLASSES))
        self.net[1:3].requires_grad_(False)
        self.change = change

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.change:
            self.change(self.net[1].weight, batch_idx)


def snapshots(bundle):
    """Each one's step, its own tensors, and all of its tensors."""
    for snapshot in json.loads((bundle / "manifest.json").read_text())["anchors"]:
        own = load_file(bundle / f"anchor-{snapshot['serial']:08d}.safetensors")
        yield snapshot["step"], own, (load_file(bundle / "frozen.safetensors") if snapshot["frozen"] else {}) | own


CHANGES = {
    "an average through .data": lambda weight, step: weight.data.mul_(0.9).add_(0.01),
    "one element, once, through .data": lambda weight, step: step == 38 and weight.data[3, 5].add_(1),
    "new data in another order": lambda weight, step: setattr(weight, "data", weight.data.roll(1, 0)),
    "in place in another order": lambda weight, step: weight.data.copy_(weight.data.roll(2, 1)),
    "two rows swapped": lambda weight, step: step == 38 and weight.data[:2].copy_(weight.data[:2].flip(0)),
    "new data that is not aligned": lambda weight, step: setattr(
        weight, "data", torch.cat([weight.data[0, :1], weight.data.flatten()])[1:].view_as(weight)
    ),
    "unfrozen": lambda weight, step: weight.requires_grad_(step >= 20),
}
