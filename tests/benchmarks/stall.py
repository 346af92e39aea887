"""The training thread's longest stall for a large snapshot after the first: python stall.py [GIB]

The time of the device's own copy is taken out, since the stand-in makes it on the calling thread.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.rig import gpu

gpu.choose()

import pytorch_lightning as pl  # noqa: E402
import torch  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from lightning_cudasafe import CudaSafeCallback  # noqa: E402
from lightning_cudasafe._util.device import Staging  # noqa: E402

STEP = 0.05  # seconds
copying, stalls = [0.0], []


class Large(pl.LightningModule):
    def __init__(self, gib):
        super().__init__()
        self.scale, self.left = torch.nn.Parameter(torch.ones(())), None
        for part in range(32):
            self.register_buffer(f"bulk{part}", torch.ones(int(gib * 2**23)))

    def training_step(self, batch, batch_idx):
        if self.left is not None:
            stalls.append(time.perf_counter() - self.left - sum(copying))
        time.sleep(STEP)
        copying.clear()
        self.left = time.perf_counter()
        return self.scale * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def timed_copy(self, tensors, copy=Staging.copy):
    began = time.perf_counter()
    pieces = copy(self, tensors)
    torch.cuda.synchronize()
    copying.append(time.perf_counter() - began)
    return pieces


if __name__ == "__main__":
    Staging.copy = timed_copy
    with tempfile.TemporaryDirectory() as folder:
        callback = CudaSafeCallback(folder, anchor_every=150, memory_budget=14 * 2**30)
        trainer = pl.Trainer(accelerator="gpu", barebones=True, max_epochs=1, callbacks=[callback])
        trainer.fit(Large(float(sys.argv[1]) if sys.argv[1:] else 2), DataLoader(range(450)))
    print(f"longest stall {max(stalls) * 1000:.0f} ms, median step's {sorted(stalls)[len(stalls) // 2] * 1000:.1f} ms")
