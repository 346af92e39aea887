"""The time that the callback adds to a training step, beside the alternatives.

The variants take short turns in random order, so that a machine whose speed drifts slows them all alike. For a large
net they are threads that train the same one, because two processes differ by 2% just in where their memory lies.
A ratio is of total times, and so includes whatever snapshots fell due. A large model's may be further apart than a
round is long, so their number is shown.
"""

import ctypes
import multiprocessing
import os
import random
import statistics
import threading
import time
from collections import defaultdict
from itertools import pairwise

import pytorch_lightning as pl
import torch
from processes import Worker

from lightning_cudasafe import CudaSafeCallback
from lightning_cudasafe._record.snapshots.taking import Snapshots

_PIECES = 5  # of each round, whose ratios show the spread
_SLOW = ("snapshot every step", "detect_anomaly", "launch blocking")  # these sit out most turns


class Naive(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.saved = [part.to("cpu", copy=True) for part in batch if torch.is_tensor(part)]

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        outputs["loss"].item()


VARIANTS = {
    "plain": dict,
    "idle callback": lambda: {"callbacks": [pl.Callback()]},
    "ours": lambda: {"callbacks": [CudaSafeCallback()]},
    "snapshot every step": lambda: {"callbacks": [CudaSafeCallback(anchor_every=1)]},
    "naive recorder": lambda: {"callbacks": [Naive()]},
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "launch blocking": dict,
}


class _Clock(threading.local):
    """Snapshots are spaced by `time.monotonic`, so a variant's must stand still while it waits. It also counts them."""

    waited, snapshots = 0.0, 0

    def __call__(self):
        return time.perf_counter() - self.waited

    def counting(self, commit):
        def counted(*arguments):
            self.snapshots += 1
            commit(*arguments)

        return counted


class _Turns:
    """In a variant's thread: wait for a turn, run its steps, and answer with their time."""

    def __init__(self, line, steps, device, clock):
        self._line, self._steps, self._device, self._clock = line, steps, torch.get_device_module(device), clock
        self._began = 0.0

    def before_step(self, index, batch):
        if index % self._steps == 0:
            self._device.synchronize()
            ended, detects = time.perf_counter(), torch.is_anomaly_enabled()
            torch.set_anomaly_enabled(False)  # it holds for all threads
            self._line.send((ended - self._began, self._clock.snapshots))
            self._clock.snapshots = 0
            self._line.recv()
            torch.set_anomaly_enabled(detects)
            self._began = time.perf_counter()
            self._clock.waited += self._began - ended
        return batch


def _keep_freed_memory():
    """Or glibc unmaps large tensors, and page faults take much of a step."""
    trim_threshold, most_mappings, most_arenas = -1, -4, -8
    for option, value in ((trim_threshold, -1), (most_mappings, 0), (most_arenas, 1)):
        ctypes.CDLL(None).mallopt(option, value)


def _train(_, lines, workload, device, shows_loss):
    if "launch blocking" in lines:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # CUDA has not started yet
    _keep_freed_memory()
    time.monotonic = clock = _Clock()
    Snapshots._hold = clock.counting(Snapshots._hold)
    shared = workload.build(device)

    def train(variant, line):
        with line:
            line.recv()
            turns = _Turns(line, workload.turn, device, clock)
            workload.fit(device, turns.before_step, shared, shows_loss=shows_loss, **VARIANTS[variant]())

    threads = [threading.Thread(target=train, args=item) for item in lines.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _round(workload, device, shows_loss, variants):
    """Returns the seconds and snapshots of each variant's turn in each pass."""
    lines, workers = {}, []
    apart = [variant for variant in variants if workload.apart or variant == "launch blocking"]
    together = [variant for variant in variants if variant not in apart]
    for group in filter(None, [together, *([variant] for variant in apart)]):
        theirs = {}
        for variant in group:
            lines[variant], theirs[variant] = multiprocessing.Pipe()
        workers.append(Worker(_train, theirs, workload, device, shows_loss))
        theirs.clear()

    def turn(variant):
        lines[variant].send("go")
        return lines[variant].recv()

    for variant in variants:
        turn(variant)  # up to its first step
    for variant in variants:
        fills_ring_buffer = variant in ("ours", "snapshot every step")
        for _ in range(workload.warm_up if fills_ring_buffer else min(workload.warm_up, 3)):
            turn(variant)
    passes = []
    while sum(times["plain"][0] for times in passes) < workload.seconds or len(passes) < 4 * _PIECES:
        playing = [variant for variant in variants if variant not in _SLOW or len(passes) % 4 == 0]
        passes.append({variant: turn(variant) for variant in random.sample(playing, len(playing))})
    for worker in workers:
        worker.kill()
    return passes


def _ratio(turns):
    return sum(own for own, _ in turns) / sum(plain for _, plain in turns)


def compare(workload, device, shows_loss, variants):
    """Yields the rows of a table."""
    variants = list(dict.fromkeys(["plain", *variants]))
    turns, pieces, snapshots = defaultdict(list), defaultdict(list), defaultdict(int)
    for _ in range(workload.rounds):
        passes = _round(workload, device, shows_loss, variants)
        for variant in variants:
            own = [(times[variant][0], times["plain"][0]) for times in passes if variant in times]
            edges = [len(own) * piece // _PIECES for piece in range(_PIECES + 1)]
            turns[variant] += own
            snapshots[variant] += sum(times[variant][1] for times in passes if variant in times)
            pieces[variant] += [_ratio(own[start:end]) for start, end in pairwise(edges)]
    step = statistics.mean(own for own, _ in turns["plain"]) / workload.turn
    yield "plain", f"{step * 1e3:.2f} ms a step, {len(turns['plain']) * workload.turn} steps"
    for variant in variants[1:]:
        low, _, high = statistics.quantiles(pieces[variant], method="inclusive")
        yield (
            variant,
            f"{_ratio(turns[variant]):.3f} ({low:.3f} to {high:.3f})"
            + f", {snapshots[variant]} snapshots" * (variant == "ours"),
        )
