"""The time that the callback adds to a training step, beside the alternatives: python tests/benchmarks/overhead.py

Variants take turns within each round, and each is divided by plain Lightning's time in the same round.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import time
import warnings

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from workloads import WORKLOADS, Repeats, Trains

from lightning_cudasafe import CudaSafeCallback

WARM_UP = 3  # steps; they include the first anchor, which is taken once however long the run


class Stopwatch(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 in (WARM_UP, trainer.num_training_batches):
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.began, self.ended = getattr(self, "ended", None), time.perf_counter()


class Naive(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.saved = [part.to("cpu", copy=True) for part in batch]

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        outputs["loss"].item()


VARIANTS = {
    "plain": dict,
    "idle callback": lambda: {"callbacks": [pl.Callback()]},
    "ours": lambda: {"callbacks": [CudaSafeCallback()]},
    "naive recorder": lambda: {"callbacks": [Naive()]},
    "detect_anomaly": lambda: {"detect_anomaly": True},
}


def seconds_per_step(name, device, shows_loss, variant):
    if variant == "launch blocking":  # CUDA reads the variable once, when it starts
        command = [sys.executable, __file__, name, "--device", device, "--single", str(int(shows_loss))]
        return float(subprocess.check_output(command, env=os.environ | {"CUDA_LAUNCH_BLOCKING": "1"}))
    workload, watch, options = WORKLOADS[device][name], Stopwatch(), VARIANTS[variant]()
    torch.manual_seed(0)
    batch = [part.pin_memory() if device == "cuda" else part for part in workload.batch()]
    options["callbacks"] = [*options.get("callbacks", []), watch]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet, **options)
    trainer.fit(Trains(workload.net(), shows_loss), DataLoader(Repeats(batch, WARM_UP + workload.steps), None))
    return (watch.ended - watch.began) / workload.steps


def compare(name, device, shows_loss, variants, rounds):
    times = {variant: [] for variant in variants}
    for turn in range(rounds):
        shift = turn % len(variants)
        for variant in variants[shift:] + variants[:shift]:
            times[variant].append(seconds_per_step(name, device, shows_loss, variant))
    print(f"{name}{', prog_bar' * shows_loss}: {statistics.median(times['plain']) * 1e3:.2f} ms a step")
    for variant in variants[1:]:
        ratios = [own / plain for own, plain in zip(times[variant], times["plain"], strict=True)]
        print(f"  {variant:16} {statistics.median(ratios):.3f}  ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all of the device's")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--single", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    logging.disable(logging.INFO)
    variants = [*VARIANTS, *["launch blocking"] * (options.device == "cuda")]
    for name in options.workloads or WORKLOADS[options.device]:
        if options.single is not None:
            print(seconds_per_step(name, options.device, bool(options.single), "plain"))
            return
        for shows_loss in (False, True):
            compare(name, options.device, shows_loss, variants, options.rounds)


if __name__ == "__main__":
    main()
