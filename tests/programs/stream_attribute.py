"""The module keeps a CUDA event (to time its steps) or a side stream.

Run: python -m standin stream_attribute.py [event|stream]
Expected: reproduced, dataset index 41.
"""

import json
import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import support
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import CudaSafeCallback


class Model(pl.LightningModule):
    def __init__(self, with_stream):
        super().__init__()
        self.net, self.with_stream = torch.nn.Linear(6, 4), with_stream
        self.extra = torch.cuda.Stream() if with_stream else torch.cuda.Event(enable_timing=True)

    def training_step(self, batch, batch_idx):
        self.extra.wait_stream(torch.cuda.current_stream()) if self.with_stream else self.extra.record()
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


folder, labels = Path(tempfile.mkdtemp()), torch.zeros(64, dtype=torch.long)
labels[41] = 4
trainer = support.trainer("gpu", CudaSafeCallback(folder))
try:
    trainer.fit(Model(sys.argv[1:] == ["stream"]), DataLoader(TensorDataset(torch.randn(64, 6), labels), batch_size=8))
except RuntimeError:
    report = json.loads(next(folder.glob("*/report.json")).read_text())
    print("GOT", report["verdict"], report["explanation"])
