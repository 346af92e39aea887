"""Peak memory. Linux only."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch
from processes import Worker

from lightning_cudasafe import CudaSafeCallback
from lightning_cudasafe._record.crash_writer.link import _active as crash_writer_links
from lightning_cudasafe._record.memory_budget import MemoryBudget


def host_memory():
    """Peak resident bytes of this process and its crash writer, plus their unmapped shared memory."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    children += [link._crash_writer for link in crash_writer_links]
    total = sum(_field(Path(f"/proc/{pid}/status").read_text(), "VmHWM") for pid in ("self", *children))
    mapped = Path("/proc/self/smaps").read_text().split("memfd:cudasafe")[1:]
    return total + buffered() - sum(_field(mapping, "Rss") for mapping in mapped)


def gpu_memory():
    """Peak bytes on the device, and pinned."""
    return torch.cuda.max_memory_allocated(), torch.cuda.host_memory_stats()["allocated_bytes.peak"]


def buffered():
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own descriptor
            if "memfd:cudasafe" in str(link.readlink()):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def _field(text, name):
    return int(re.search(rf"^{name}:\s+(\d+) kB", text, re.MULTILINE)[1]) * 1024


def _train(line, workload, device, marks, is_recorded):
    def before_step(index, batch):
        if index in marks:
            line.send((host_memory(), *(gpu_memory() if device == "cuda" else (0, 0))))
        if index == marks[-1]:
            line.recv()
        return batch

    workload.fit(device, before_step, callbacks=[CudaSafeCallback(anchor_every=workload.anchor_every)] * is_recorded)


def peaks(workload, device, marks):
    """Yields the rows of a table."""
    plain, ours = (Worker(_train, workload, device, marks, is_recorded) for is_recorded in (False, True))
    budget = MemoryBudget(None, local_ranks=1)
    yield "budget", f"{(budget.batches + budget.snapshots) / 2**20:.0f} MiB, {budget.batches / 2**20:.0f} for batches"
    for mark in marks:
        base, recorded = plain.hear(), ours.hear()
        host, on_device, pinned = ((new - old) / 2**20 for new, old in zip(recorded, base, strict=True))
        figure = f"host {host:+.1f} MiB over plain's {base[0] / 2**20:.0f}"
        yield f"peak by step {mark:,}", figure + f", device {on_device:+.2f}, pinned {pinned:+.2f}" * (device != "cpu")
    plain.kill()
    ours.kill()
