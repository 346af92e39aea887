"""The model's module calls CUDA when it is imported.

Run: python -m standin import_touches_cuda.py [capability|tensor|bitsandbytes|none]
Expected: reproduced, dataset index 41.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import support
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import CudaSafeCallback

AT_IMPORT = {
    "none": "SCALE = 1",
    "capability": "SCALE = 1\nFAST = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8",
    "bitsandbytes": "import bitsandbytes\nSCALE = 1",
    "tensor": "SCALE = torch.ones(6, device='cuda' if torch.cuda.is_available() else 'cpu')",
}[sys.argv[1] if sys.argv[1:] else "capability"]
folder = Path(tempfile.mkdtemp())
(folder / "my_model.py").write_text(f"""
import pytorch_lightning as pl, torch
{AT_IMPORT}
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(6, 4)
    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0] * SCALE), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
""")
os.chdir(folder)
sys.path.insert(0, str(folder))
from my_model import Model  # noqa: E402

labels = torch.zeros(64, dtype=torch.long)
labels[41] = 4
trainer = support.trainer("gpu", CudaSafeCallback())
try:
    trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(64, 6), labels), batch_size=8))
except RuntimeError:
    report = json.loads(next(folder.glob("cudasafe/*/report.json")).read_text())
    print("GOT", report["verdict"], (report["culprit"] or {}).get("dataset_indices"), report["explanation"])
