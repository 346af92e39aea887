"""What most tests need: a tiny model, data with a planted fault, and ways to crash a real Trainer."""

import json

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import CudaSafeCallback

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
CLASSES = 4
torchscript = torch.jit._script.script  # torch 2.16 no longer exports it


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, CLASSES)
        self.criterion = nn.CrossEntropyLoss()

    def loss(self, batch):
        return self.criterion(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return F.nll_loss(self.net(batch[0]), batch[1], reduction="none")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def labelled(size=64, bad=(), label=CLASSES):
    """A dataset for Classifier, with `label` at the indices in `bad`."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(0, CLASSES, (size,), generator=generator)
    labels[list(bad)] = label
    return TensorDataset(torch.randn(size, 6, generator=generator), labels)


def loader(size=64, bad=(), label=CLASSES, **options):
    return DataLoader(labelled(size, bad, label), **{"batch_size": 8} | options)


def trainer(device, *callbacks, lightning=pl, **options):
    """A quiet one-epoch Trainer on "cpu" or "gpu"."""
    options = QUIET | {"accelerator": device, "devices": 1, "max_epochs": 1} | options
    return lightning.Trainer(**options, callbacks=list(callbacks))


def crash(folder, device, model, *loaders, entry="fit", callbacks=(), capture=None, **options):
    """Run until the expected crash, and return its bundle, not yet diagnosed."""
    callback = CudaSafeCallback(folder / "bundles", diagnose=False, **capture or {})
    with pytest.raises((RuntimeError, IndexError)):
        getattr(trainer(device, *callbacks, callback, **options), entry)(model, *loaders)
    (bundle,) = (folder / "bundles").iterdir()
    return bundle


def unwitnessed(bundle):
    """As if the op had been in compiled code, so that a report says only what the replay finds."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["cause"]["witness_log"] = None
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    return bundle


class Computes(pl.LightningModule):
    """Its training step is `function(self, batch)`, and its submodules are the keywords."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.ones(()))
        for name, module in modules.items():
            self.add_module(name, module)

    def training_step(self, batch, batch_idx):
        return self.function(self, batch).float().mean() * self.scale

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
