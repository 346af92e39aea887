"""A layer has a CUDA path that skips the padding id -1, and a stricter CPU fallback. Only sample 43 is padded.

The run dies once, of an illegal access that no sample causes. Run: python -m standin is_cuda_branch.py
Expected: nobody accused. An index check cannot be the cause of error 700, and the step passes on the device.
"""

import json
import os
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import standin
import support
import torch
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback

TRAINING_PROCESS = os.getpid()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 4)

    def training_step(self, ids, batch_idx):
        rows = self.table(ids.clamp(min=0)) * (ids >= 0)[:, None] if ids.is_cuda else self.table(ids)
        if batch_idx == 5 and os.getpid() == TRAINING_PROCESS:
            standin.launch_fatal_kernel(standin.ILLEGAL_ACCESS)
        return rows.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


folder, ids = Path(tempfile.mkdtemp()), torch.arange(64) % 10
ids[43] = -1
trainer = support.trainer("gpu", CudaSafeCallback(folder))
try:
    trainer.fit(Model(), DataLoader(ids, batch_size=8))
except RuntimeError:
    report = json.loads(next(folder.glob("*/report.json")).read_text())
    print(
        "GOT",
        report["verdict"],
        report["op"],
        report["culprit"] and report["culprit"]["dataset_indices"],
        report["caveats"],
    )
