"""Under 16-mixed, the step keeps one layer in float32 with autocast("cuda", enabled=False).

Sample 43 has large but valid features: they are why that layer is in float32, and on the device it trains well.
A Triton-like kernel faults on sample 41 (or, with "transient", once and on nobody).
Run: python -m standin autocast_cuda_region.py [kernel|transient|healthy]
Expected: device_only on index 41, or nobody accused. Never index 43.
"""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import standin
import support
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import CudaSafeCallback

logging.disable(logging.INFO)
MODE = sys.argv[1] if sys.argv[1:] else "kernel"
TRAINING_PROCESS = os.getpid()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Linear(6, 8), torch.nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        features, offsets, target = batch
        with torch.autocast("cuda", enabled=False):
            hidden = F.layer_norm(self.embed(features.float()), [8])
        score = self.head(hidden).sigmoid().squeeze(1)
        with torch.autocast("cuda", enabled=False):  # CUDA's autocast insists on this around BCE
            loss = F.binary_cross_entropy(score.float(), target)
        if MODE == "kernel" and offsets.is_cuda and offsets.max() > 100:
            standin.launch_fatal_kernel(standin.ILLEGAL_ACCESS)
        if MODE == "transient" and batch_idx == 5 and os.getpid() == TRAINING_PROCESS:
            standin.launch_fatal_kernel(standin.ILLEGAL_ACCESS)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
features, offsets = torch.randn(64, 6), torch.zeros(64, dtype=torch.long)
features[43] *= 1e6
offsets[41] = 10**9
folder = Path(tempfile.mkdtemp())
trainer = support.trainer("gpu", CudaSafeCallback(folder), precision="16-mixed")
try:
    trainer.fit(Model(), DataLoader(TensorDataset(features, offsets, torch.rand(64)), batch_size=8))
    print("GOT a healthy run")
except RuntimeError:
    report = json.loads(next(folder.glob("*/report.json")).read_text())
    print("GOT", report["verdict"], report["op"], report["culprit"] and report["culprit"]["dataset_indices"])
