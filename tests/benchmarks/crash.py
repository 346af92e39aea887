"""The time from a crash to its report, and the size of its bundle."""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path

from processes import Worker

from lightning_cudasafe import CudaSafeCallback


def _crash(line, workload, device, folder):
    planted = []

    def before_step(index, batch):
        if index != workload.steps_to_level_off:
            return batch
        labels = batch[1].clone()
        labels[-1] = 10**6
        planted.append(time.perf_counter())
        return batch[0], labels

    try:
        with redirect_stderr(io.StringIO()):
            workload.fit(device, before_step, callbacks=[CudaSafeCallback(folder, anchor_every=workload.anchor_every)])
    except (IndexError, RuntimeError):
        line.send(time.perf_counter() - planted[0])
    line.recv()  # until it is killed, so that nothing is freed on a dead device


def _time_to_import():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import pytorch_lightning"], check=True)
    return time.perf_counter() - began


def to_report(workload, device):
    """Yields the rows of a table. The bad label comes once the ring buffer is full."""
    waits, imports, sizes = [], [], []
    for _ in range(workload.rounds):
        imports.append(_time_to_import())
        with tempfile.TemporaryDirectory() as folder:
            worker = Worker(_crash, workload, device, folder)
            waits.append(worker.hear())
            worker.kill()
            (bundle,) = Path(folder).iterdir()
            report = json.loads((bundle / "report.json").read_bytes())
            assert (report["value"], report["culprit"] is None) == (10**6, False), report
            sizes.append(sum(file.stat().st_size for file in bundle.iterdir()))
    ratios = [wait / imported for wait, imported in zip(waits, imports, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (workload.rounds > 1)
    yield (
        "crash to report",
        f"{statistics.median(waits):.1f} s, {statistics.median(ratios):.2f}{spread} imports of Lightning",
    )
    yield "bundle", f"{statistics.median(sizes) / 2**20:.1f} MiB"
