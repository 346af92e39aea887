"""How long after a crash the batches are on disk, and then the weights: python evidence.py [GIB]"""

import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback


class Large(pl.LightningModule):
    def __init__(self, gib):
        super().__init__()
        self.table = torch.nn.Embedding(4, 1)
        self.register_buffer("bulk", torch.ones(int(gib * 2**28)))

    def training_step(self, batch, batch_idx):
        self.last_step = time.perf_counter()
        return self.table(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def measure(gib):
    def watch():
        while not any(Path(folder).glob("[!.]*/manifest.json")):
            time.sleep(0.002)
        appeared.append(time.perf_counter())

    model, appeared = Large(gib), []
    with tempfile.TemporaryDirectory() as folder:
        (tracer := threading.Thread(target=watch, daemon=True)).start()
        callback = CudaSafeCallback(folder, diagnose=False, memory_budget=8 * 2**30)
        with suppress(IndexError):
            pl.Trainer(accelerator="cpu", barebones=True, callbacks=[callback]).fit(model, DataLoader(range(9)))
        done = time.perf_counter()
        tracer.join()
        size = sum(file.stat().st_size for file in Path(folder).glob("*/anchor-*"))
    return {"anchor_gib": size / 2**30, "batches_s": appeared[0] - model.last_step, "weights_s": done - model.last_step}


if __name__ == "__main__":
    print(measure(float(sys.argv[1]) if sys.argv[1:] else 2))
