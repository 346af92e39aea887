"""Where the recorder's time goes in a step of the tiny MLP. Timed in place, where the caches are cold."""

import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from workloads import WORKLOADS

from lightning_cudasafe import CudaSafeCallback
from lightning_cudasafe._data.indices import LoaderIndices
from lightning_cudasafe._loops.lightning.taps import Taps
from lightning_cudasafe._record import steps
from lightning_cudasafe._record.recorder import Recorder
from lightning_cudasafe._record.ring_buffer.slots import RingBuffer
from lightning_cudasafe._record.snapshots.taking import Snapshots
from lightning_cudasafe._util.rng import StateReader

WARM_UP, STEPS = 3000, 6000
PARTS = {
    "position": (Taps, "_place"),
    "all of begin_step": (Recorder, "begin_step"),
    "  poll": (steps.Steps, "poll"),
    "  indices": (LoaderIndices, "of"),
    "  random states": (StateReader, "read"),
    "  batch layout": (steps, "plain_step"),
    "  slot and index": (RingBuffer, "reserve"),
    "  write": (RingBuffer, "write"),
    "  snapshots": (Snapshots, "consider"),
    "  eviction": (steps.Steps, "evict"),
    "loss": (Recorder, "begin_backward"),
    "end_step": (Recorder, "end_step"),
}
seconds = Counter()


def timed(label, function):
    def call(*arguments, **options):
        began = time.perf_counter()
        result = function(*arguments, **options)
        seconds[label] += time.perf_counter() - began
        return result

    return call


def before_step(index, batch):
    if index == WARM_UP:
        seconds.clear()
        seconds["whole step"] = -time.perf_counter()
    if index == WARM_UP + STEPS:
        seconds["whole step"] += time.perf_counter()
        raise TimeoutError
    return batch


if __name__ == "__main__":
    for label, (owner, name) in PARTS.items():
        setattr(owner, name, timed(label, getattr(owner, name)))
    with suppress(TimeoutError):
        WORKLOADS["cpu"][sys.argv[1] if sys.argv[1:] else "mlp"].fit("cpu", before_step, callbacks=[CudaSafeCallback()])
    for label in ("whole step", *PARTS):
        print(f"{label:20}{seconds[label] / STEPS * 1e6:6.0f} us")
