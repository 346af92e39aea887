"""Time and peak memory of a bisect as the epoch grows: python tests/benchmarks/bisect_scaling.py [STEPS ...]

Each length runs in its own process. The dataset makes its samples on demand, and its last one is bad.
"""

import resource
import subprocess
import sys
import tempfile
import time

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_cudasafe import bisect_epoch

BATCH, FEATURES, CLASSES = 8, 16_384, 4


class Noise(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.rand(FEATURES), CLASSES if index == self.size - 1 else index % CLASSES


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(FEATURES, CLASSES)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def measure(steps):
    began = time.monotonic()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        loader = DataLoader(Noise(steps * BATCH), BATCH)
        result = bisect_epoch(Model(), loader, trainer_kwargs={"accelerator": "cpu"}, dirpath=folder)
    assert result.dataset_indices == [steps * BATCH - 1]
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{steps} steps, {steps * BATCH * FEATURES * 4 / 2**20:.0f} MiB of batches: {result.trials} trials, "
        f"{time.monotonic() - began:.1f} s ({used.ru_utime + used.ru_stime:.1f} s of CPU), "
        f"largest process {used.ru_maxrss / 1024:.0f} MiB"
    )


if __name__ == "__main__":
    lengths = sys.argv[1:] or ["512", "5120"]
    if len(lengths) == 1:
        measure(int(lengths[0]))
    else:
        for length in lengths:
            subprocess.run([sys.executable, __file__, length], check=True)
